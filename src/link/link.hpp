// Link: a session's ordered stream of bytes in each direction.
#pragma once

#include <optional>
#include <string>

#include "core/control_loop.hpp"
#include "core/path_report.hpp"
#include "link/byte_stream.hpp"
#include "manyworld/backend.hpp"

namespace manyworld::detail {

inline constexpr std::string_view death_reason = "its process died";

/// No call blocks, and each moves a bounded number of bytes. One thread may be in `read` and one in
/// `write` without the session's lock. Every other call is made with the lock, and never about a
/// direction that another thread is in.
class Link : public ByteStream {
 public:
  /// The most that one `read` or `write` moves.
  static constexpr std::size_t max_step = std::size_t{512} << 10U;
  /// The same for a `write` to a socket, where each call has a high price of its own.
  static constexpr std::size_t max_socket_write = 4 * max_step;
  /// The runs of memory that one system call takes.
  static constexpr std::size_t max_runs = 1024;

  [[nodiscard]] virtual Route route() const = 0;
  /// `on_ready` runs on the control thread, which then calls `acknowledge`.
  virtual void start(ControlLoop& loop, Job on_ready) = 0;

  /// As one `read` into `runs`, of which none is empty. They hold no more than `max_step` bytes,
  /// and are no more than `max_runs`.
  virtual std::size_t read_scattered(std::span<const Bytes> runs) {
    std::size_t total = 0;
    for (Bytes run : runs) {
      while (!run.empty()) {
        const std::size_t count = read(run);
        if (count == 0) return total;
        total += count;
        run = run.subspan(count);
      }
    }
    return total;
  }

  /// The start of what `read` would give, where it lies; empty if the link is dry or has ended. A
  /// peer may still be able to change it, so no byte of it may be relied on twice.
  virtual ConstBytes peek() = 0;
  /// Counts that many of the bytes that `peek` gave as read.
  virtual void skip(std::size_t bytes) = 0;
  /// Memory for the next `bytes` of the stream, which `commit` sends. Null unless the link can take
  /// them whole, now and without a system call.
  virtual std::byte* reserve(std::size_t /*bytes*/) { return nullptr; }
  virtual void commit(std::size_t /*bytes*/) {}

  /// How much of what was written could still be lost if this side closed the link.
  [[nodiscard]] virtual std::size_t unacknowledged_bytes() const { return 0; }

  /// What has come of a record that cannot be read until it is whole. Any thread may ask.
  [[nodiscard]] virtual std::size_t partial_record_bytes() const { return 0; }

  /// The most of a large payload that should go in one frame, since all else waits behind it.
  [[nodiscard]] virtual std::size_t chunk_limit() const { return max_socket_write; }
  /// A watchdog may end the session after this much silence, so a lost packet must be sent again
  /// many times within it.
  virtual void set_patience(Duration /*patience*/) {}
  /// Unset if the link has no packets.
  [[nodiscard]] virtual std::optional<PathReport> report_on_path() const { return {}; }

  /// Nothing but heartbeats has moved for a second or two: gives back the memory that traffic has
  /// made it take. It is called once for each such pause, with no thread in `read` or `write`.
  virtual void trim() {}

  /// Shows the peer that this side lives, without waking it. False if that takes a frame.
  virtual bool pulse(TimePoint /*now*/) { return false; }
  /// The time of the peer's last `pulse` as the peer tells it, if that is new.
  virtual std::optional<TimePoint> take_pulse() { return {}; }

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
  virtual void on_peer_died() = 0;
};

}  // namespace manyworld::detail
