// SessionCore: the whole protocol of one session, as a state machine.
//
// Its inputs are the program's requests, the peer's frames, the time, and the answers to what it
// asked for. Its outputs are bytes to write, and Effects. It has no lock, thread, clock or socket.
// It keeps the session's phases, the goodbye and the deadlines itself, and passes each frame to its
// Sender, Receiver or CollectiveStream.
#pragma once

#include "protocol/collective_stream.hpp"
#include "protocol/leave_progress.hpp"
#include "protocol/receiver.hpp"
#include "protocol/sender.hpp"

namespace manyworld::detail {

class SessionCore {
 public:
  /// It starts out waiting for its peer, and queues requests until then. The three references must
  /// outlive it.
  SessionCore(const SessionOptions& options, int rank, Effects& effects, PeerCounters& counters)
      : state_{options, rank, effects, counters} {}

  // ---- Phases

  /// `whereabouts` says where the peer is, for the text of its loss.
  void attach(const PayloadRoutes& routes, std::string whereabouts);
  /// Takes no more messages, and finishes its sends. The caller posts nothing after this.
  void begin_leaving(const Error& closed);
  /// Says goodbye once all is finished, or at once if `cut_short`.
  void say_goodbye(bool cut_short);
  /// Ends it once, for whatever cause. Later calls do nothing.
  void end(Error reason);
  /// `end`, with `peer_lost`.
  void lose(std::string_view cause);
  /// While there is a hold, an ended session keeps its link, and the requests that still use
  /// memory.
  void hold() noexcept { ++holds_; }
  void release_hold();

  [[nodiscard]] bool live() const noexcept { return state_.phase == SessionState::Phase::live; }
  [[nodiscard]] bool ended() const noexcept { return state_.phase == SessionState::Phase::ended; }
  [[nodiscard]] bool distant() const noexcept { return state_.routes.distant; }
  /// Why it ended, once it has.
  [[nodiscard]] const Error& loss() const { return *state_.loss; }
  /// What new requests are to fail with, once it is leaving.
  [[nodiscard]] const std::optional<Error>& closed() const noexcept { return closed_; }

  // ---- Requests

  void post(SendRequest& send);
  void post(ReceiveRequest& request);
  /// These do nothing to a request that has finished.
  void cancel(SendRequest& send);
  void cancel(ReceiveRequest& request);
  /// Cancels what is overdue, and returns the next deadline.
  TimePoint expire(TimePoint now);
  /// A send has failed, and its Work was dropped with that error unread.
  void on_unread_send_failure(const Error& failure);

  /// As in Sender. False also while an ended session waits to be released.
  bool let_go_of_tensors(SendRequest& send) {
    return send.finished || (!ended() && sender_.let_go_of_tensors(send, writing_));
  }
  void release_held(SendRequest& send, bool on_gpu) { sender_.release_held(send, on_gpu); }
  /// False if the send has finished. Otherwise its tensors may be read until `finish_staging`.
  bool begin_staging(SendRequest& send) noexcept;
  void finish_staging(SendRequest& send, bool on_gpu, const Error* failure);

  /// As in Receiver.
  void withdraw(ReceiveRequest& request) { receiver_.withdraw(request); }
  [[nodiscard]] BufferUse buffer_use(const ReceiveRequest& request) const {
    return reading_ ? BufferUse::busy : receiver_.buffer_use(request);
  }
  void withdraw_into(ReceiveRequest& request, std::vector<Tensor> copies) {
    receiver_.withdraw_into(request, std::move(copies));
  }
  void put_back(Message&& message, const Provenance& provenance) {
    receiver_.put_back(std::move(message), provenance);
  }
  [[nodiscard]] std::vector<TensorSpec> specs_of(const ReceiveRequest& request) const {
    return receiver_.specs_of(request);
  }
  void put_back_copies(Message&& message, const Provenance& provenance,
                       std::vector<TensorSpec> specs) {
    receiver_.put_back_copies(std::move(message), provenance, std::move(specs));
  }
  std::size_t discard(Tag tag) { return receiver_.discard(tag); }
  bool prepare_message_for_inbox() { return receiver_.prepare_message_for_inbox(); }
  void take_for_inbox(Message& message, Provenance& provenance) {
    receiver_.take_for_inbox(message, provenance);
  }
  /// False if the job's message is gone. Otherwise the job may go on, until `on_placed`.
  bool begin_placement(const PlacementJob& job);
  void on_placed(const PlacementJob& job, Result<std::vector<Tensor>> made);
  void on_channel_transfer_finished(bool incoming, std::uint64_t offer);

  /// As in CollectiveStream.
  void take_gate_notes(ByteWriter& notes) noexcept { stream_.take_gate_notes(notes); }
  void open_stream(std::uint64_t epoch) noexcept { stream_.open(epoch); }
  void close_stream();
  void send_on_stream(std::uint64_t epoch, StreamTransfer& transfer) {
    stream_.send(epoch, transfer);
  }
  void receive_on_stream(std::uint64_t epoch, StreamTransfer& transfer) {
    stream_.receive(epoch, transfer);
  }

  /// Queues a frame of the runtime's, whose body `fill(ByteWriter&)` writes, if the session is
  /// live.
  template <class F>
  void queue_frame(FrameType type, F&& fill) {
    if (!live()) return;
    std::forward<F>(fill)(state_.frames.begin(type, 0));
    state_.frames.end();
  }
  /// Any bytes count as one, so it queues a heartbeat only if nothing else is queued.
  void queue_heartbeat();

  // ---- Memory. As in Receiver.

  [[nodiscard]] std::optional<Fetchable> next_to_fetch(const Backlog& leftovers) const {
    return receiver_.next_to_fetch(leftovers);
  }
  void fetch_ahead() { receiver_.fetch_ahead(); }
  [[nodiscard]] bool is_queued(std::uint64_t sequence) const {
    return receiver_.is_queued(sequence);
  }
  void expect_inbox() noexcept { receiver_.expect_inbox(); }
  std::size_t take_window_wish(const Backlog& leftovers) noexcept {
    return receiver_.take_window_wish(leftovers);
  }
  void resize_window(std::size_t extension) { receiver_.resize_window(extension); }
  [[nodiscard]] std::size_t window_extension() const noexcept {
    return receiver_.window_extension();
  }
  [[nodiscard]] std::size_t window_in_use() const noexcept { return receiver_.window_in_use(); }
  [[nodiscard]] std::uint64_t credit_spent() const noexcept { return receiver_.credit_spent(); }
  /// Gives back the memory that it keeps for reuse. No thread may be reading or writing.
  void trim() noexcept;

  // ---- The short cuts. Each does what the long way would have done at once, or else nothing.

  [[nodiscard]] bool can_send_at_once(const PlainFrame& frame) const noexcept {
    return live() && !closed_ && !writing_ && state_.frames.batch_bytes() == 0 &&
           sender_.can_send_at_once(frame);
  }
  void on_sent_at_once(const PlainFrame& frame) noexcept { sender_.on_sent_at_once(frame); }
  bool wait_at_once(ReceiveRequest& request) {
    return live() && !closed_ && request.deadline == never && receiver_.wait_at_once(request);
  }
  /// Whether the link's next byte starts a frame, as far as the protocol knows, and nobody reads
  /// it.
  [[nodiscard]] bool can_receive_at_once() const noexcept {
    return !reading_ && !receiver_.in_payload() && !stream_.in_payload();
  }
  ReceiveRequest* receive_at_once(ConstBytes stream, std::size_t& bytes) {
    return receiver_.receive_at_once(stream, bytes);
  }
  template <class F>
  auto* receive_for_inbox_at_once(ConstBytes stream, std::size_t& bytes, F&& take_pending) {
    return receiver_.receive_for_inbox_at_once(stream, bytes, std::forward<F>(take_pending));
  }
  void prepare_to_receive() noexcept { receiver_.prepare_to_receive(); }
  [[nodiscard]] bool expects_more() const noexcept { return receiver_.expects_more(); }

  // ---- Reading. One thread at a time may read, and may fill `payload_space` without the lock.

  /// False if another thread is reading, or the session is not live.
  bool begin_reading() noexcept { return live() && !std::exchange(reading_, true); }
  /// Keeps others from reading, even in a session that has ended, until `end_reading`.
  void pause_reading() noexcept { reading_ = true; }
  void end_reading();
  [[nodiscard]] bool reading() const noexcept { return reading_; }
  /// Where the link's next bytes go; empty if a frame comes next.
  Bytes payload_space() {
    return stream_.in_payload() ? stream_.payload_space() : receiver_.payload_space();
  }
  /// These two are for a message whose payload goes on in other runs. See Receiver.
  [[nodiscard]] std::size_t payload_left() const noexcept { return receiver_.payload_left(); }
  [[nodiscard]] std::span<Bytes> payload_runs(std::size_t limit, std::span<Bytes> runs) const {
    return receiver_.payload_runs(limit, runs);
  }
  /// The stream transfer that `payload_space` belongs to, if it belongs to one.
  [[nodiscard]] StreamTransfer* filling_transfer() const noexcept { return stream_.filling(); }
  void on_payload(std::size_t bytes) {
    return stream_.in_payload() ? stream_.on_payload(bytes) : receiver_.on_payload(bytes);
  }
  /// `timed_from` is the time if a delivery is to be timed, and otherwise `never`.
  void on_frame(const FrameHeader& header, ConstBytes body, TimePoint timed_from);
  void on_malformed_frame(FrameType type);

  // ---- Writing. One thread at a time may write, and may read `batch` without the lock.

  /// Queues credit and wants. See Receiver::update_flow.
  void update_flow(const Backlog& leftovers) { receiver_.update_flow(leftovers); }
  [[nodiscard]] bool flow_idle() const noexcept { return receiver_.idle(); }
  [[nodiscard]] bool nothing_to_write() const noexcept {
    return state_.frames.batch_bytes() == 0 && state_.frames.queued_bytes() == 0 &&
           sender_.idle() && stream_.idle() && farewell_ == Farewell::none;
  }
  /// False if another thread is writing, or the session is not live.
  bool begin_writing() noexcept { return live() && !std::exchange(writing_, true); }
  void end_writing();
  [[nodiscard]] bool writing() const noexcept { return writing_; }
  /// The sizes of write that a chunk of a message, and one of the collective stream, must fit in.
  struct Steps {
    std::size_t message;
    std::size_t stream;
  };
  /// Starts the next batch, once the last one is written. False if there is nothing to write.
  bool load_batch(Steps steps);
  [[nodiscard]] std::span<const ConstBytes> batch() const noexcept { return state_.frames.batch(); }
  [[nodiscard]] std::size_t batch_bytes() const noexcept { return state_.frames.batch_bytes(); }
  [[nodiscard]] bool batch_has_messages() const noexcept { return batch_has_messages_; }
  /// It counts even if the session has ended during the write, since the peer may have read it all.
  void on_written(std::size_t bytes);

  // ---- Leaving

  /// Whether the peer has taken nothing for too long. `elapsed` is the time since the last call,
  /// and `unacknowledged` is what the link's kernel still holds.
  bool has_stalled(Duration elapsed, std::size_t unacknowledged, bool channel_busy);
  /// For a session that has ended while leaving: what was cut off besides its sends, if anything.
  [[nodiscard]] std::string rest_cut_off(std::size_t unacknowledged) const;

  // ---- Facts

  /// The bytes of messages that have been written, but have not reached the peer's machine.
  [[nodiscard]] std::size_t undelivered_bytes(std::size_t unacknowledged) const noexcept;
  [[nodiscard]] std::size_t unfinished_sends() const noexcept { return sender_.unfinished(); }
  [[nodiscard]] bool has_room_for_sends() const noexcept { return sender_.has_room(); }
  [[nodiscard]] bool waits_for_credit() const noexcept { return sender_.waits_for_credit(); }
  [[nodiscard]] const MessageSize& peer_limits() const noexcept { return sender_.peer_limits(); }
  [[nodiscard]] std::size_t pending_receives() const noexcept { return receiver_.pending(); }
  [[nodiscard]] std::size_t queued_messages() const noexcept { return receiver_.queued(); }
  [[nodiscard]] Backlog backlog() const noexcept { return receiver_.backlog(); }
  [[nodiscard]] bool has_queued(const std::optional<Tag>& filter) const {
    return receiver_.has_queued(filter);
  }
  /// Whether an accepted offer is on its way here, and whether one is to go out on the link.
  [[nodiscard]] bool receiving_large() const noexcept { return receiver_.transferring(); }
  [[nodiscard]] bool sending_large() const noexcept { return sender_.transferring(); }
  /// Each side has offered a message that the other has no receive for.
  [[nodiscard]] bool offers_crossed() const {
    return receiver_.has_unanswered_offer() && sender_.has_unanswered_offer();
  }

 private:
  enum class Farewell {
    none,
    leaving,  ///< The peer has been told, and the sends are being finished.
    due,      ///< The goodbye is to be queued once they are.
    queued,
    said,
  };

  /// False if the frame breaks the protocol.
  bool dispatch(const FrameHeader& header, ByteReader& body, TimePoint timed_from);
  void on_peer_leaving();
  /// A part never ends the session in the middle of its work. It asks, and the input calls this.
  void end_if_requested() {
    if (state_.end_request) end_as_requested();
  }
  void end_as_requested();
  void release_if_unused();

  SessionState state_;
  Sender sender_{state_};
  Receiver receiver_{state_};
  CollectiveStream stream_{state_};

  bool reading_ = false;
  bool writing_ = false;
  int holds_ = 0;
  bool released_ = false;
  /// Messages and the collective stream take turns on the link.
  bool stream_next_ = false;
  bool batch_has_messages_ = false;
  /// What has been written since the last byte of a message.
  std::size_t bytes_since_message_ = SIZE_MAX / 2;
  std::string whereabouts_;

  Farewell farewell_ = Farewell::none;
  std::optional<Error> closed_;
  bool peer_leaving_ = false;
  bool receives_cut_off_ = false;
  LeaveProgress leave_progress_;
};

}  // namespace manyworld::detail
