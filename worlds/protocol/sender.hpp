// Sender: the sending half of a session. It turns sends into frames, and finishes them.
//
// A small payload is inlined: it follows its header, and its send finishes once both are written. A
// large one is offered, moves when the receiver has accepted it, and finishes on the receiver's
// `done`. A distant receiver saves it those round trips: its payloads on the link need no `done`,
// and are pushed, with no accept, while it has given credit for them.
#pragma once

#include <map>

#include "link/plain_frame.hpp"
#include "protocol/link_turns.hpp"
#include "protocol/session_state.hpp"

namespace manyworld::detail {

class Sender {
 public:
  /// Payloads up to this size are copied into the batch, so that many can share one write.
  static constexpr std::size_t max_batched_payload = 2048;

  explicit Sender(SessionState& state) : state_(state) {}

  void post(SendRequest& send);

  /// The short cut for a small message: whether `post` would have it written at once.
  [[nodiscard]] bool can_send_at_once(const PlainFrame& frame) const noexcept {
    const MessageSize size = frame.size();
    return queue_.clear() && has_room() && inlines(size.bytes) &&
           size.within(state_.options.limits) && size.within(peer_limits_);
  }
  /// The caller has written that frame to the link.
  void on_sent_at_once(const PlainFrame& frame) noexcept {
    queue_.charge(message_overhead + frame.content_bytes());
    count_sent(state_.routes.link, frame.size().bytes);
  }

  /// `why` is `cancelled` or `timeout`.
  void cancel(SendRequest& send, Errc why);
  /// Cancels what is overdue, and returns the next deadline.
  TimePoint expire(TimePoint now);
  /// False if the frame breaks the protocol.
  bool on_frame(FrameType type, ByteReader& body);
  void on_transfer_finished(std::uint64_t offer);

  /// The routes are known now, so the held sends can be staged.
  void on_attached();
  /// A held send can go as it is, from the GPU or from host memory.
  void release_held(SendRequest& send, bool on_gpu);
  void begin_staging(SendRequest& send) noexcept;
  /// `failure` is null if its payload is ready.
  void finish_staging(SendRequest& send, bool on_gpu, const Error* failure);

  /// Starts a batch with the queued frames and the next messages, or a chunk that fits in a write
  /// of `step` bytes. False if there is no message or chunk.
  bool load_batch(std::size_t step);
  void on_batch_written();
  /// A send in the batch has timed out or was cancelled. A part of its frame may be on the link, so
  /// it cannot be taken back. It is to succeed without waiting for the link.
  [[nodiscard]] bool must_let_go_of_batch() const noexcept { return must_let_go_of_batch_; }
  /// Copies the rest of the batch, and finishes its sends. No thread may be writing it.
  void let_go_of_batch();
  /// Makes sure that nothing holds a pointer into the send's tensors, so that the caller can
  /// replace them. False if a worker, a channel or the thread that is `writing` is reading them
  /// just now.
  bool let_go_of_tensors(SendRequest& send, bool writing);

  /// Both sides are leaving, so the peer would throw away what is still queued.
  void fail_queued_for_leaving_peer();
  /// The session has ended: fails the sends whose tensors nothing is reading.
  void end();
  /// Nothing reads any tensor now: finishes the rest.
  void release();

  /// It has nothing to put in a batch.
  [[nodiscard]] bool idle() const noexcept { return queue_.queued().empty() && on_link_.empty(); }
  [[nodiscard]] std::size_t unfinished() const noexcept {
    return queue_.queued().size() + offers_.size() + in_batch_.size();
  }
  [[nodiscard]] bool has_room() const noexcept {
    return unfinished() < state_.options.max_pending_sends;
  }
  [[nodiscard]] bool waits_for_credit() const noexcept {
    return queue_.blocked() && !queue_.queued().empty();
  }
  [[nodiscard]] bool has_unanswered_offer() const;
  [[nodiscard]] bool transferring() const noexcept { return !on_link_.empty(); }
  /// Grows whenever the peer takes a message, or a part of one.
  [[nodiscard]] std::uint64_t progress() const noexcept { return progress_; }
  /// The wire's own, until the peer has said.
  [[nodiscard]] const MessageSize& peer_limits() const noexcept { return peer_limits_; }

 private:
  [[nodiscard]] bool inlines(std::size_t payload_bytes) const noexcept {
    return payload_bytes <= state_.options.inline_limit;
  }
  void count_sent(Route route, std::size_t bytes) noexcept {
    ++state_.counters.messages_sent;
    state_.counters.on(route).sent += bytes;
  }
  [[nodiscard]] Route route_of(const SendRequest& send) const;
  /// Decides whether it is inlined, and so what it costs of the receiver's window.
  void price(SendRequest& send) const;
  void ask_for_staging(SendRequest& send);

  bool load_headers();
  /// True if its payload is still to be added to the batch.
  bool queue_header(SendRequest& send);
  /// Pays for the payload of a large send, if there is credit for that.
  bool pay_for_push(const SendRequest& send);
  void start_on_link(SendRequest& send);
  bool load_chunk(std::size_t step);
  void add_payload(SendRequest& send, std::size_t bytes);

  void on_limits(const MessageSize& limits);
  bool on_answer(FrameType type, SendRequest& send);
  void finish_if_complete(SendRequest& send);
  void succeed(SendRequest& send, Route route, std::size_t bytes_moved);

  /// Fails a send that never left and is in no list. If nobody waits for it, the session ends too.
  void fail_unsent(SendRequest& send, const Error& error);
  void fail_as_too_large(SendRequest& send);
  void fail_for_leaving_peer(SendRequest& send);
  [[nodiscard]] Error unmatched_error(const SendRequest& send, Errc why) const;

  SessionState& state_;
  SendQueue queue_;
  MessageSize peer_limits_ = wire_limits;
  /// The sends that are `offered` or `accepted`.
  std::map<std::uint64_t, SendRequest*> offers_;
  std::uint64_t last_offer_ = 0;
  /// The accepted and pushed sends whose payload is still to be put on the link.
  LinkTurns on_link_;
  /// Set if the receiver is distant: the credit that pushes must leave for small messages.
  std::optional<std::size_t> base_window_;
  /// The receiver has been told since its last credit that a send waits for more.
  bool said_starved_ = false;
  /// The inlined sends in the current batch, or else the offer whose last chunk is in it.
  List<Send> in_batch_;
  SendRequest* last_chunk_of_ = nullptr;
  SendRequest* staging_ = nullptr;
  std::uint64_t progress_ = 0;
  /// Chunks and headers take turns.
  bool chunk_next_ = false;
  bool must_let_go_of_batch_ = false;
};

}  // namespace manyworld::detail
