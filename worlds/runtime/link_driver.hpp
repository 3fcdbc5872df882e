// LinkDriver: moves bytes between a session's link and its SessionCore, in bounded steps that any
// thread may take.
#pragma once

#include <memory>
#include <optional>

#include "collective/entry_frame.hpp"
#include "core/lock.hpp"
#include "link/link.hpp"
#include "protocol/session_core.hpp"
#include "watchdog/liveness.hpp"
#include "worlds/runtime/latency_recorder.hpp"
#include "worlds/runtime/slot_lock.hpp"

namespace manyworld::detail {

/// What came of trying to read something where it lies in the link.
enum class ShortCut { link_empty, received, not_possible };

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

  /// The same for a rank's entry into a collective.
  [[gnu::always_inline]] bool send_at_once(const EntryFrame& frame, ConstBytes payload) {
    if (!core_.live() || core_.writing() || !core_.nothing_to_write()) return false;
    const std::size_t bytes = EntryFrame::header_bytes + payload.size();
    std::byte* place = link_->reserve(bytes);
    if (place == nullptr) return false;
    frame.write(place, payload);
    link_->commit(bytes);
    return true;
  }

  /// The short cut for the peer's entry into a collective, if it is the same as `frame`.
  [[gnu::always_inline]] ShortCut receive_at_once(const EntryFrame& frame, Bytes payload) {
    if (!can_receive_at_once()) return ShortCut::not_possible;
    const ConstBytes stream = link_->peek();
    if (stream.empty()) return ShortCut::link_empty;
    if (!frame.read(stream, payload)) return ShortCut::not_possible;
    link_->skip(EntryFrame::header_bytes + payload.size());
    ++traffic_;
    return ShortCut::received;
  }

  /// The short cut for small messages that receives wait for: copies them straight out of the link,
  /// and calls `on_received(ReceiveRequest&)` for each. One that no receive waits for may go to the
  /// inbox, through `take_pending`: see Receiver.
  template <class F, class G>
  [[gnu::always_inline]] ShortCut receive_at_once(F&& on_received,
                                                  G&& take_pending) MW_UNDER_SLOT_LOCK {
    constexpr int max_messages = 256;
    if (!can_receive_at_once()) return ShortCut::not_possible;
    ConstBytes stream = link_->peek();
    if (stream.empty()) {
      core_.prepare_to_receive();
      return ShortCut::link_empty;
    }
    if (std::size_t bytes = 0; !core_.expects_more()) {
      if (core_.receive_for_inbox_at_once(stream, bytes, take_pending) == nullptr) {
        return ShortCut::not_possible;
      }
      link_->skip(bytes);
      ++traffic_;
      return ShortCut::received;
    }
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
  /// Changes also when such bytes leave the kernel's queue, or come but cannot be used yet. It
  /// takes a system call.
  [[nodiscard]] Liveness::LinkProgress progress() const {
    return {traffic_, core_.undelivered_bytes(unacknowledged_bytes()),
            link_->partial_record_bytes() + reader_.partial_frame_bytes()};
  }
  [[nodiscard]] std::optional<PathReport> report_on_path() const { return link_->report_on_path(); }
  /// Gives back the memory that traffic has taken. No thread may be reading or writing.
  void trim() {
    core_.trim();
    reader_.trim();
    link_->trim();
  }

 private:
  [[nodiscard]] bool can_receive_at_once() const noexcept {
    return core_.can_receive_at_once() && reader_.between_frames() && core_.nothing_to_write();
  }
  std::size_t read_payload(BareLock& lock, Bytes space);

  SessionCore& core_;
  LatencyRecorder& latencies_;
  std::unique_ptr<Link> link_;
  FrameReader reader_;
  std::uint64_t traffic_ = 0;
};

}  // namespace manyworld::detail
