// Receiver: the receiving half of a session. It turns frames into messages, brings each payload to
// the memory where it is wanted, and finishes receives.
//
// A payload arrives on one side: in host memory, or on the world's GPU. There it lands straight in
// the buffers of a `recv_into` if it can. Otherwise it lands in tensors of its own, and is copied
// on if need be. Whatever can block is left to the runtime, as a PlacementJob.
#pragma once

#include <map>
#include <set>
#include <vector>

#include "link/plain_frame.hpp"
#include "manyworld/result.hpp"
#include "protocol/distant_window.hpp"
#include "protocol/incoming_message.hpp"
#include "protocol/session_state.hpp"
#include "protocol/spare_tensor.hpp"

namespace manyworld::detail {

/// The memory that unread messages hold.
struct Backlog {
  /// Against the window.
  std::size_t cost = 0;
  /// Against the limit on fetching ahead.
  std::size_t prefetched = 0;
};

/// An offer that an inbox could fetch now, as far as `prefetch_limit` goes.
struct Fetchable {
  std::uint64_t sequence = 0;
  std::size_t bytes = 0;
  /// The inbox can take nothing from this rank until it has this one.
  bool next_for_inbox = false;
};

/// What keeps a matched `recv_into` from being dropped.
enum class BufferUse {
  none,     ///< Its message is not in the buffers.
  movable,  ///< Its message is in the buffers, but a copy of them can stand in.
  busy,     ///< A worker or a channel is writing them, so the caller must wait.
};

class Receiver {
 public:
  explicit Receiver(SessionState& state) : state_(state), matcher_(state.options.window) {}
  Receiver(const Receiver&) = delete;
  Receiver& operator=(const Receiver&) = delete;
  ~Receiver();

  /// The routes are known now.
  void on_attached() { window_.on_attached(); }
  void post(ReceiveRequest& request);
  /// The short cut for `post`, if the receive only has to wait and calls for no frame.
  bool wait_at_once(ReceiveRequest& request) {
    if (!matcher_.queued().empty() || !matcher_.has_credit() || !has_room()) return false;
    if (window_.announce(request)) return false;
    matcher_.wait(request);
    return true;
  }

  /// False if the frame breaks the protocol. `timed_from` is `never` unless it is to be timed.
  bool on_frame(const FrameHeader& header, ByteReader& body, TimePoint timed_from);
  /// Where the link's next bytes go; empty if a frame comes next.
  Bytes payload_space() noexcept {
    return payload_left_ == 0 ? Bytes()
                              : filling_->cursor.peek(filling_->destination(), payload_left_);
  }
  /// How much of this frame's payload is still to come.
  [[nodiscard]] std::size_t payload_left() const noexcept { return payload_left_; }
  /// `payload_space` and the runs that follow it, as many as hold `limit` bytes and fit in `runs`.
  [[nodiscard]] std::span<Bytes> payload_runs(std::size_t limit,
                                              std::span<Bytes> runs) const noexcept {
    return filling_->cursor.peek_many(filling_->destination(), std::min(limit, payload_left_),
                                      runs);
  }
  void on_payload(std::size_t bytes);

  // The short cuts for all those, if `stream` starts with a whole small message of the shape that
  // is expected. Each sets `bytes` to what it took, or else returns null and changes nothing.

  /// For the next receive. Returns it, and it has finished.
  ReceiveRequest* receive_at_once(ConstBytes stream, std::size_t& bytes) {
    auto* request = static_cast<ReceiveRequest*>(matcher_.next_in_line());
    if (request == nullptr || next_uses_want_ != 0) return nullptr;
    std::vector<Tensor>* tensors = &request->message.tensors;
    if (!request->into) tensors = request->allocator ? nullptr : spare_tensor_.prepare();
    if (tensors == nullptr || !PlainFrame::fits({}, *tensors)) return nullptr;
    const PlainFrame frame({}, tensors->front());
    Tag tag = 0;
    if (!frame.recognise(stream, tag) || !takes(request->tag, tag)) return nullptr;

    matcher_.stop_waiting(*request);
    bytes = pass(frame, stream, request->provenance);
    if (!request->into) request->message.tensors.swap(*tensors);
    request->message.tag = tag;
    request->finished = true;
    return request;
  }
  /// For the inbox. `take_pending(fill)` calls `fill(Message&, Provenance&)` if a call waits there,
  /// and this returns what it does.
  template <class F>
  auto* receive_for_inbox_at_once(ConstBytes stream, std::size_t& bytes, F&& take_pending) {
    std::vector<Tensor>* tensors = next_is_for_inbox() ? spare_tensor_.prepare() : nullptr;
    Tag tag = 0;
    const auto fill = [&](Message& message, Provenance& provenance) {
      bytes = pass(PlainFrame({}, tensors->front()), stream, provenance);
      message.tensors.swap(*tensors);
      message.tag = tag;
    };
    const bool found =
        tensors != nullptr && PlainFrame({}, tensors->front()).recognise(stream, tag);
    return found ? take_pending(fill) : nullptr;
  }
  /// The link is empty, so there is time to make the memory that a short cut is likely to need.
  void prepare_to_receive() noexcept { spare_tensor_.prepare(); }

  void on_transfer_finished(std::uint64_t offer);
  /// Whether the message of a PlacementJob is still here.
  [[nodiscard]] bool has_message(std::uint64_t sequence) const { return find(sequence) != nullptr; }
  void on_placed(const PlacementJob& job, Result<std::vector<Tensor>> made);

  /// `why` is `cancelled` or `timeout`. It does nothing once the receive is matched.
  void cancel(ReceiveRequest& request, Errc why);
  /// Cancels what is overdue, and returns the next deadline.
  TimePoint expire(TimePoint now);
  /// The Work of an unfinished receive is gone. Unlike `cancel`, this also undoes a match, and the
  /// message goes to the next receive. A matched `recv_into` needs `withdraw_into` instead.
  void withdraw(ReceiveRequest& request);
  [[nodiscard]] BufferUse buffer_use(const ReceiveRequest& request) const;
  /// `copies` stand in for the buffers if those were `movable`.
  void withdraw_into(ReceiveRequest& request, std::vector<Tensor> copies);
  /// Returns a message that was delivered but never taken to its place in the queue.
  void put_back(Message&& message, const Provenance& provenance);
  /// What the message of a matched receive consists of. Empty if it has been lost.
  [[nodiscard]] std::vector<TensorSpec> specs_of(const ReceiveRequest& request) const;
  /// `put_back` for copies of a `recv_into`'s buffers, which may be on other devices than `specs`.
  void put_back_copies(Message&& message, Provenance provenance, std::vector<TensorSpec> specs);
  std::size_t discard(Tag tag);

  /// Whether the oldest unmatched message may go to the inbox. If it first needs a copy, this asks
  /// for that.
  bool prepare_message_for_inbox();
  void take_for_inbox(Message& message, Provenance& provenance);

  /// Queues credit and wants. `leftovers` are held by this rank's earlier sessions.
  void update_flow(const Backlog& leftovers);
  /// True if there is surely nothing to do for `update_flow`, `next_to_fetch` or the window.
  [[nodiscard]] bool idle() const noexcept {
    return unanswered_.empty() && !matcher_.has_plans() && !window_.has_wish();
  }

  // The runtime decides what the manager's budget allows.

  [[nodiscard]] std::optional<Fetchable> next_to_fetch(const Backlog& leftovers) const;
  /// Accepts that offer, for the inbox.
  void fetch_ahead();
  /// Whether that message is here, and has been neither matched nor taken.
  [[nodiscard]] bool is_queued(std::uint64_t sequence) const {
    const IncomingMessage* message = find(sequence);
    return message != nullptr && message->request() == nullptr;
  }
  /// As in DistantWindow.
  void expect_inbox() noexcept { window_.expect_inbox(); }
  std::size_t take_window_wish(const Backlog& leftovers) noexcept {
    const std::size_t wish = window_.take_wish(prefetched_ + leftovers.prefetched);
    return refusing_ ? 0 : wish;
  }
  void resize_window(std::size_t extension) { window_.resize(extension); }
  [[nodiscard]] std::size_t window_extension() const noexcept { return window_.extension(); }
  [[nodiscard]] std::size_t window_in_use() const noexcept { return window_.in_use(); }
  [[nodiscard]] std::uint64_t credit_spent() const noexcept { return matcher_.spent(); }
  /// Frees the records that it keeps for reuse.
  void trim() noexcept;

  /// The sender is leaving, and gives up unless it sees that its messages are being taken.
  void credit_every_message() noexcept { matcher_.credit_every_message(); }
  /// This member is leaving: fails waiting receives with `error`, and turns all messages away.
  void refuse_all(const Error& error);
  /// The session has ended: fails the receives whose buffers nothing is writing. Whole messages
  /// stay and can still be received, up to the first gap in each tag.
  void end();
  /// Nothing writes to any buffer now: fails the rest.
  void release();

  [[nodiscard]] bool in_payload() const noexcept { return payload_left_ != 0; }
  [[nodiscard]] bool expects_more() const noexcept { return matcher_.next_in_line() != nullptr; }
  [[nodiscard]] bool has_queued(const std::optional<Tag>& filter) const {
    return matcher_.first_queued_for(filter) != nullptr;
  }
  [[nodiscard]] std::size_t queued() const noexcept { return matcher_.queued().size(); }
  [[nodiscard]] std::size_t pending() const noexcept {
    return matcher_.waiting().size() + matcher_.matched().size();
  }
  [[nodiscard]] Backlog backlog() const noexcept { return {matcher_.queued_cost(), prefetched_}; }
  [[nodiscard]] bool transferring() const noexcept { return !accepted_.empty(); }
  [[nodiscard]] bool has_unanswered_offer() const noexcept { return !unanswered_.empty(); }

 private:
  [[nodiscard]] bool has_room() const noexcept {
    return pending() < state_.options.max_pending_receives;
  }
  void count_received(Route route, std::size_t bytes) noexcept {
    ++state_.counters.messages_received;
    state_.counters.on(route).received += bytes;
  }

  [[nodiscard]] bool next_is_for_inbox() const noexcept {
    return matcher_.next_is_for_inbox() && next_uses_want_ == 0 && !refusing_ &&
           !state_.options.allocator;
  }
  /// Takes in a recognised frame, and returns its length.
  std::size_t pass(const PlainFrame& frame, ConstBytes stream, Provenance& provenance) noexcept {
    provenance.cost = message_overhead + frame.content_bytes();
    provenance.sequence = matcher_.pass(provenance.cost);
    count_received(state_.routes.link, frame.size().bytes);
    frame.read(stream);
    return frame.bytes();
  }

  bool on_header(const FrameHeader& header, ByteReader& body, TimePoint timed_from);
  /// False if the header is malformed.
  bool decode_header(IncomingMessage& message, const FrameHeader& header, ByteReader& body);
  void on_offer(IncomingMessage& message);
  void on_inlined(IncomingMessage& message);
  void on_pushed(IncomingMessage& message);
  bool on_data(std::uint64_t offer, std::size_t bytes);
  /// Finds memory for a payload that comes now, whether or not a receive has asked for it.
  void place_at_once(IncomingMessage& message);
  void count_as_prefetched(IncomingMessage& message, bool prefetched) noexcept;
  void on_withdraw(std::uint64_t offer);
  void on_whole(IncomingMessage& message);

  /// False if `request` does not fit, in which case it has failed.
  bool try_match(IncomingMessage& message, ReceiveRequest& request);
  void match_waiting(IncomingMessage& message);
  /// Fails its receive, and returns it to the queue.
  void unmatch(IncomingMessage& message, const Error& error);
  /// The message is about to leave the queue.
  void unqueue(IncomingMessage& message);
  void throw_away(IncomingMessage& message, FrameType answer);

  /// Takes the next step that the message's stage and receive allow.
  void advance(IncomingMessage& message);
  /// Gets memory for an offer, after which it is accepted.
  void fetch(IncomingMessage& message);
  void accept(IncomingMessage& message);
  void begin_transfer(IncomingMessage& message);
  /// False if the payload is where it is wanted by the time that this returns.
  bool start_copy_if_needed(IncomingMessage& message,
                            const std::shared_ptr<const Allocator>& allocator);
  PlacementJob& ask_for_placement(IncomingMessage& message, PlacementJob::Task task);
  /// There is no memory or no thread for the message.
  void on_shortage(IncomingMessage& message, const Error& cause);
  /// Finishes the receive of `first` if it is its turn, and of those that waited behind it.
  void deliver(IncomingMessage& first);

  void requeue(Message&& message, const Provenance& provenance);
  /// For a message that went back to the queue or got another receive. It only writes down its
  /// number, so it is safe in the middle of a walk over the messages.
  void revisit_later(IncomingMessage& message);
  /// Matches and advances those messages, oldest first, until none is left.
  void revisit();

  [[nodiscard]] Device side_of(const IncomingMessage& message) const;
  [[nodiscard]] IncomingMessage* find(std::uint64_t sequence) const;
  [[nodiscard]] IncomingMessage* successor_of(const IncomingMessage& message) const;
  [[nodiscard]] IncomingMessage* matched_with(const ReceiveRequest& request) const;
  IncomingMessage& new_message();
  void recycle(IncomingMessage& message) noexcept;

  SessionState& state_;
  Matcher matcher_;
  std::vector<FlowAction> flow_;
  std::uint64_t next_uses_want_ = 0;
  DistantWindow window_{state_, matcher_};
  std::uint64_t last_offer_ = 0;
  /// Queued offers that have had no answer, by offer.
  std::map<std::uint64_t, IncomingMessage*> unanswered_;
  /// Accepted and pushed messages whose payload is not whole yet, by offer.
  std::map<std::uint64_t, IncomingMessage*> accepted_;
  /// The message whose payload is coming on the link, and how much more of this frame is.
  IncomingMessage* filling_ = nullptr;
  std::size_t payload_left_ = 0;
  std::size_t prefetched_ = 0;
  bool refusing_ = false;
  /// By sequence number.
  std::set<std::uint64_t> to_revisit_;
  /// Messages that will never be delivered, but whose memory the link or a channel may still write.
  List<Arrival> undeliverable_;
  List<Arrival> spares_;
  SpareTensor spare_tensor_;
};

}  // namespace manyworld::detail
