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
#include "link/frame.hpp"
#include "link/rendezvous.hpp"

namespace manyworld::detail {

class Beacon;
class DeathWatcher;

/// Under the session's lock. No call blocks.
class DeathWatch {
 public:
  /// `on_death` is called as DeathWatcher calls it.
  DeathWatch(std::string socket_directory, Job on_death);
  DeathWatch(const DeathWatch&) = delete;
  DeathWatch& operator=(const DeathWatch&) = delete;
  /// It may have to join threads, if `has_threads`.
  ~DeathWatch();

  void begin(FrameWriter& writer);
  /// False if the frame breaks the protocol.
  bool on_frame(ByteReader& body, FrameWriter& writer);

  [[nodiscard]] bool watching() const noexcept;
  [[nodiscard]] bool has_threads() const noexcept { return beacon_ || watcher_; }

 private:
  /// The first field of each frame. Each is followed by its other fields.
  enum class Step : std::uint8_t {
    here,       ///< machine, process
    ask,        ///< ticket
    delivered,  ///< whether it was
  };

  void on_here(ByteReader& body, FrameWriter& writer);
  void on_ask(ByteReader& body, FrameWriter& writer);
  void on_delivered(ByteReader& body);

  std::string socket_directory_;
  Job on_death_;
  /// Each step is taken at most once, and in order.
  std::optional<Step> last_step_;
  std::optional<Rendezvous> rendezvous_;
  std::shared_ptr<const Beacon> beacon_;
  std::unique_ptr<DeathWatcher> watcher_;
};

}  // namespace manyworld::detail
