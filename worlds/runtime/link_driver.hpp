// LinkDriver: moves bytes between a session's link and its SessionCore, in bounded steps that any
// thread may take.
#pragma once

#include <memory>
#include <optional>

#include "core/lock.hpp"
#include "link/link.hpp"
#include "protocol/session_core.hpp"
#include "watchdog/liveness.hpp"
#include "worlds/runtime/latency_recorder.hpp"
#include "worlds/runtime/slot_lock.hpp"

namespace manyworld::detail {

/// Its calls need the slot's lock. Those that take a BareLock release it for large copies.
class LinkDriver {
 public:
  /// What a small step counts for against Link::max_step.
  static constexpr std::size_t least_step_cost = 512;

  LinkDriver(SessionCore& core, LatencyRecorder& latencies) : core_(core), latencies_(latencies) {}

  /// `on_ready` runs on the control thread, which then calls `acknowledge`.
  void start(std::unique_ptr<Link> link, const MessageSize& limits, ControlLoop& loop,
             Job on_ready);
  void close() noexcept;
  [[nodiscard]] bool open() const noexcept { return link_ != nullptr; }

  /// Between the core's `begin_reading` and `end_reading`. Returns the payload bytes that it read,
  /// at least 1 for anything else, and 0 if the link is empty.
  std::size_t read_step(BareLock& lock);
  /// After the last step. Ends the session if nothing more will ever come.
  void check_for_end();
  /// Writes a bounded amount, unless another thread is writing. A thread that is `waiting` for its
  /// own operation may take longer steps than the control thread.
  void write(BareLock& lock, bool waiting);
  /// Has the link wake the control thread for whatever no thread is doing now.
  void arm() { link_->arm(!core_.reading(), core_.batch_bytes() != 0 && !core_.writing()); }
  /// Until the next `arm`, the link wakes nobody.
  void disarm() { link_->park(); }
  void acknowledge() { link_->acknowledge(); }
  void on_peer_died() { link_->on_peer_died(); }
  void shut_down_writing() { link_->shut_down_writing(); }

  /// The short cut for a small send: encodes it straight into the link. False if it must be posted.
  [[gnu::always_inline]] bool send_at_once(const PlainFrame& frame, Tag tag) {
    if (!core_.can_send_at_once(frame)) return false;
    std::byte* place = link_->reserve(frame.bytes());
    if (place == nullptr) return false;
    const TimePoint started = latencies_.start_small_send();
    frame.write(place, tag);
    link_->commit(frame.bytes());
    core_.on_sent_at_once(frame);
    latencies_.record(&Latencies::small_send, started);
    ++traffic_;
    return true;
  }

  enum class ShortCut { link_empty, received, not_possible };
  /// The short cut for small messages that `recv_into`s wait for: copies them straight out of the
  /// link, and calls `on_received(ReceiveRequest&)` for each.
  template <class F>
  [[gnu::always_inline]] ShortCut receive_at_once(F&& on_received) MW_UNDER_SLOT_LOCK {
    constexpr int max_messages = 256;
    if (!core_.can_receive_at_once() || !reader_.between_frames() || !core_.nothing_to_write()) {
      return ShortCut::not_possible;
    }
    ConstBytes stream = link_->peek();
    if (stream.empty()) return ShortCut::link_empty;
    int count = 0;
    for (std::size_t bytes = 0; ReceiveRequest* request = core_.receive_at_once(stream, bytes);) {
      const TimePoint timed_from = latencies_.start_delivery();
      link_->skip(bytes);
      on_received(*request);
      latencies_.record(&Latencies::delivery, timed_from);
      // A look at an empty link costs a cache miss or a system call, so it needs a receive to be
      // for.
      if (++count == max_messages || !core_.expects_more()) break;
      stream = link_->peek();
    }
    if (count == 0) return ShortCut::not_possible;
    ++traffic_;
    return ShortCut::received;
  }

  /// Shows the peer that this side lives.
  void send_heartbeat(TimePoint now) {
    if (!link_->pulse(now)) core_.queue_heartbeat();
  }
  [[nodiscard]] std::optional<TimePoint> take_pulse() { return link_->take_pulse(); }
  [[nodiscard]] std::size_t unacknowledged_bytes() const {
    return link_ ? link_->unacknowledged_bytes() : 0;
  }
  /// Grows whenever bytes other than heartbeats move.
  [[nodiscard]] std::uint64_t traffic() const noexcept { return traffic_; }
  /// Changes also when such bytes leave the kernel's queue. It takes a system call.
  [[nodiscard]] Liveness::LinkProgress progress() const {
    return {traffic_, core_.undelivered_bytes(unacknowledged_bytes())};
  }
  [[nodiscard]] std::optional<PathReport> report_on_path() const { return link_->report_on_path(); }
  /// Gives back the memory that traffic has taken. No thread may be reading or writing.
  void trim() {
    core_.trim();
    reader_.trim();
    link_->trim();
  }

 private:
  std::size_t read_payload(BareLock& lock, Bytes space);

  SessionCore& core_;
  LatencyRecorder& latencies_;
  std::unique_ptr<Link> link_;
  FrameReader reader_;
  std::uint64_t traffic_ = 0;
};

}  // namespace manyworld::detail
