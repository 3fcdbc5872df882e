// DeathWatch: how the two ends of a session, if they are on one machine, swap their beacons.
//
// It runs beside the session's first messages, on either link. Each side says where it is. The
// other then opens a rendezvous, and is given the beacon through it. If any step fails, the link
// still tells of a death, only later.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/workers.hpp"
#include "link/descriptor_budget.hpp"
#include "link/rendezvous.hpp"
#include "link/wire.hpp"

namespace manyworld::detail {

class Beacon;
class DeathWatcher;

/// For one thread at a time. No call blocks, but `on_step` can start a thread.
class DeathWatch {
 public:
  /// `on_death` is called as DeathWatcher calls it.
  DeathWatch(std::string socket_directory, Job on_death);
  DeathWatch(const DeathWatch&) = delete;
  DeathWatch& operator=(const DeathWatch&) = delete;
  /// It may have to join threads, if `has_threads`.
  ~DeathWatch();

  /// The body of the first `death_watch` frame.
  static void write_first_step(ByteWriter& body);
  /// Handles the body of the peer's frame, and writes that of the `answer` if there is one. False
  /// if it breaks the protocol.
  bool on_step(ByteReader& body, ByteWriter& answer);

  [[nodiscard]] bool watching() const noexcept;
  [[nodiscard]] bool has_threads() const noexcept { return beacon_ || watcher_; }

 private:
  /// The first field of each frame. Each is followed by its other fields.
  enum class Step : std::uint8_t {
    here,       ///< machine, process
    ask,        ///< ticket
    delivered,  ///< whether it was
  };

  void on_here(ByteReader& body, ByteWriter& answer);
  void on_ask(ByteReader& body, ByteWriter& answer);
  void on_delivered(ByteReader& body);

  std::string socket_directory_;
  Job on_death_;
  /// Each step is taken at most once, and in order.
  std::optional<Step> last_step_;
  /// For the rendezvous, until the peer's first step.
  DescriptorClaim claim_{1};
  std::optional<Rendezvous> rendezvous_;
  std::shared_ptr<const Beacon> beacon_;
  std::unique_ptr<DeathWatcher> watcher_;
};

}  // namespace manyworld::detail
