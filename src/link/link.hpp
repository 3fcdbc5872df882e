// Link: a session's ordered stream of bytes in each direction.
#pragma once

#include <optional>
#include <string>

#include "core/control_loop.hpp"
#include "link/wire.hpp"
#include "manyworld/backend.hpp"

namespace manyworld::detail {

inline constexpr std::string_view death_reason = "its process died";

/// No call blocks, and each moves a bounded number of bytes. One thread may be in `read` and one in
/// `write` without the session's lock. Every other call is made with the lock, and never about a
/// direction that another thread is in.
class Link {
 public:
  /// The most that one `read` or `write` moves.
  static constexpr std::size_t max_step = std::size_t{512} << 10U;

  virtual ~Link() = default;

  [[nodiscard]] virtual Route route() const = 0;
  /// `on_ready` runs on the control thread, which then calls `acknowledge`.
  virtual void start(ControlLoop& loop, Job on_ready) = 0;

  /// Returns the bytes moved, which is 0 if the link is dry, full or broken.
  virtual std::size_t read(Bytes into) = 0;
  virtual std::size_t write(std::span<const ConstBytes> parts) = 0;
  /// Ends a round of reads. Says why nothing more will ever be read, once all that came before the
  /// end has been.
  [[nodiscard]] virtual std::optional<std::string> end_reason() = 0;

  /// Asks for one `on_ready` once there is something to read, or room to write. If there already
  /// is, it comes at once.
  virtual void arm(bool readable, bool writable) = 0;
  /// A waiting thread polls the link: traffic need not wake the control thread until the next
  /// `arm`.
  virtual void park() = 0;
  virtual void acknowledge() = 0;
  virtual void shut_down_writing() = 0;
  /// The peer's process has died, though its sockets may stay open for long. The link ends once
  /// what the peer wrote has been read.
  virtual void note_death() = 0;
};

}  // namespace manyworld::detail
