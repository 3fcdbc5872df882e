// The sending half of a session: turns sends into frames, and ends them. Under the session's lock.
// outbound.cpp has the frames; departure.cpp gets GPU tensors ready to go.
#pragma once

#include <deque>
#include <unordered_map>
#include <vector>

#include "link/description.hpp"
#include "link/frame.hpp"
#include "link/plain_frame.hpp"
#include "worlds/runtime/operations.hpp"

namespace manyworld::detail {

class Outbound {
 public:
  /// Payloads up to this size are copied, so that many messages can share one write.
  static constexpr std::size_t max_batched_payload = 2048;

  explicit Outbound(Session& session) : session_(session) {}

  void post(SendOp& op);
  /// The short cut for a small message, when nothing else is being written. False if it must go the
  /// long way.
  bool send_at_once(const PlainFrame& frame, Tag tag, Link& link);
  /// `why` is `cancelled` or `timeout`.
  void cancel(SendOp& op, Errc why);
  /// Cancels what is overdue, and returns the next deadline.
  TimePoint expire(TimePoint now);

  /// Lets held sends go, or has a worker prepare them, now that the routes are known.
  void settle() {
    if (!newly_held_.empty()) look_at_held_sends();
  }
  /// It has nothing to prepare or to load.
  [[nodiscard]] bool settled() const noexcept {
    return queue_.queued().empty() && moving_.empty() && newly_held_.empty();
  }
  /// Loads `writer` with its queued frames and the next messages or chunk. False if there is none.
  /// A chunk fits in a write of `step` bytes.
  bool load(FrameWriter& writer, std::size_t step);
  /// The batch of the last `load` has been written.
  void on_written();
  /// A send in the batch has timed out or was cancelled. Its frame cannot be taken back, since a
  /// part of it may be on the link, so it is to succeed without waiting for the link.
  [[nodiscard]] bool batch_must_let_go() const noexcept { return batch_must_let_go_; }
  /// Copies the rest of the batch, and ends its sends. No thread may be writing it.
  void let_go_of_batch();
  /// Has a send read `copies` in place of its tensors, or ends it if the batch holds all that is
  /// left. False if a worker, a channel or a busy writer is reading the tensors just now.
  bool switch_to_copies(SendOp& op, std::vector<Tensor>& copies, bool writer_busy);
  /// Both sides are leaving, so the peer would throw these away.
  void fail_queued_for_leaving_peer();
  /// False if the frame breaks the protocol.
  bool on_frame(FrameType type, ByteReader& body);
  void on_transfer_finished(std::uint64_t offer);

  /// The session has ended: fails the sends whose tensors nothing is reading.
  void end();
  /// Nothing reads any tensor now: ends the rest.
  void release();

  [[nodiscard]] std::size_t unfinished() const noexcept {
    return queue_.queued().size() + offers_.size() + writing_.size();
  }
  [[nodiscard]] bool waits_for_credit() const noexcept {
    return queue_.blocked() && !queue_.queued().empty();
  }
  [[nodiscard]] bool has_unanswered_offer() const;
  [[nodiscard]] bool transferring() const noexcept { return !moving_.empty(); }
  /// Grows whenever the peer takes a message, or a part of one.
  [[nodiscard]] std::uint64_t steps() const noexcept { return steps_; }
  /// The wire's own, until the peer has said.
  [[nodiscard]] const MessageSize& peer_limits() const noexcept { return peer_limits_; }

 private:
  bool load_headers(FrameWriter& writer);
  /// True if its payload is still to be added to the batch.
  bool queue_header(FrameWriter& writer, SendOp& op);
  bool load_chunk(FrameWriter& writer, std::size_t step);
  bool on_answer(FrameType type, SendOp& op);
  void on_limits(const MessageSize& limits);
  /// Fails a send that is beyond the peer's limits, and is not in the queue.
  void refuse(SendOp& op);
  void succeed(SendOp& op, std::optional<Route> route);
  [[nodiscard]] Error unmatched_error(const SendOp& op, Errc why);
  void give_up(SendOp& op, Errc why);
  /// Fails a send that never left, while the session goes on if the program will know.
  void fail_alone(SendOp& op, const Error& error);
  void fail_for_leaving_peer(SendOp& op);
  void end_if_complete(SendOp& op);
  [[nodiscard]] Route route_of(const SendOp& op) const;

  void look_at_held_sends();
  void let_depart(SendOp& op, Device side);
  void fail_unprepared(SendOp& op, const Error& cause);
  /// These run without the lock: on a worker, or in its place if there is no thread.
  void prepare_held_sends();
  void fail_held_sends();
  /// False if its stream has not reached it yet.
  bool try_to_prepare(SendOp& op);

  Session& session_;
  SendQueue queue_;
  MessageSize peer_limits_ = wire_limits;
  std::unordered_map<std::uint64_t, SendOp*> offers_;
  std::uint64_t last_offer_ = 0;
  /// Accepted offers whose payload is still to be put on the link, in the order of their accepts.
  std::deque<SendOp*> moving_;
  /// The inline messages in the current batch, or the offer whose last chunk is.
  List<Send> writing_;
  SendOp* finishing_ = nullptr;
  std::uint64_t steps_ = 0;
  bool chunk_next_ = false;
  bool batch_must_let_go_ = false;

  std::vector<Ref<SendOp>> newly_held_;
  /// Those that the worker has to prepare, and the one whose tensors it is reading.
  std::vector<Ref<SendOp>> held_;
  SendOp* copying_ = nullptr;
  bool preparing_ = false;
};

}  // namespace manyworld::detail
