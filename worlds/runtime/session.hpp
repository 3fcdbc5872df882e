// Session: one life of the connection between two members, and the unit of failure.
//
// It is guarded by its slot's mutex. session.cpp has its life and its operations; progress.cpp has
// the I/O, which any thread may do, and parking.cpp the choice of which does; short_cut.cpp has the
// quick way for small messages, and dropped_work.cpp what happens when a Work is dropped.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "core/user_code.hpp"
#include "link/death_watch.hpp"
#include "link/exchange.hpp"
#include "watchdog/liveness.hpp"
#include "watchdog/watchdog.hpp"
#include "worlds/runtime/burst.hpp"
#include "worlds/runtime/channels.hpp"
#include "worlds/runtime/context.hpp"
#include "worlds/runtime/inbound.hpp"
#include "worlds/runtime/lane.hpp"
#include "worlds/runtime/leave_progress.hpp"
#include "worlds/runtime/outbound.hpp"
#include "worlds/runtime/tally.hpp"

namespace manyworld::detail {

class Slot;

/// Who is at the other end. It is fixed before any Peer exists.
struct PeerIdentity {
  std::uint64_t incarnation = 0;
  int pid = 0;
  std::string address;
  std::string local_host;
  Routes routes;
  /// Why the link and the host route are what they are.
  std::string route_reason;
};

/// How far the news of a session's end has got.
struct Notice {
  /// Errors that the program has taken, or still can.
  int reports = 0;
  bool inbox_told = false;
  /// A later loss stands for this one too.
  bool merged = false;

  [[nodiscard]] bool reported() const noexcept { return reports > 0 || merged; }
  [[nodiscard]] bool owed_to_inbox() const noexcept { return !inbox_told && !merged; }
};

class Session final : public std::enable_shared_from_this<Session>, public Watched {
 public:
  /// A new session waits, and queues operations, until it is attached.
  static std::shared_ptr<Session> make(std::shared_ptr<Slot> slot, std::uint64_t ordinal);
  Session(std::shared_ptr<Slot> slot, std::uint64_t ordinal);

  // These need no lock.

  [[nodiscard]] const Context& context() const noexcept { return context_; }
  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] std::uint64_t ordinal() const noexcept { return ordinal_; }
  [[nodiscard]] const PeerIdentity& identity() const noexcept { return identity_; }
  [[nodiscard]] const Routes& routes() const noexcept { return identity_.routes; }
  [[nodiscard]] bool live() const noexcept { return state_ == State::live; }
  [[nodiscard]] bool ended() const noexcept { return state_ == State::ended; }
  /// Why it ended, once it has.
  [[nodiscard]] Error loss();

  // These take the lock.

  Work<void> send(std::span<const Tensor> tensors, const SendOptions& options);
  Work<Message> receive(std::unique_ptr<RecvOp> owned);
  std::size_t discard(Tag tag);
  void evict(std::string_view reason);
  /// Ends it with `peer_lost`, unless it has ended.
  void end_as_lost(std::string_view cause) {
    with_lock([&] { lose(cause); });
  }
  void send_roster(const Roster& roster);

  /// `on_notes` is called, with the lock held, when a gate note has come.
  void listen_for_gate_notes(Job on_notes) {
    with_lock([&] { lane_.listen(std::move(on_notes)); });
  }
  [[nodiscard]] bool has_gate_notes() const noexcept { return lane_.has_notes(); }
  void take_gate_notes(ByteWriter& notes) {
    with_lock([&] { lane_.take_notes(notes); });
  }
  void send_gate_note(const GateNote& note) {
    with_lock([&] { lane_.tell(note); });
  }
  void open_stream(std::uint64_t epoch) {
    with_lock([&] { lane_.open(epoch); });
  }
  void close_stream() {
    with_lock([&] { lane_.close(); });
  }
  void send_on_stream(std::uint64_t epoch, StreamOp& op) {
    with_lock([&] { lane_.send(epoch, op); });
  }
  void receive_on_stream(std::uint64_t epoch, StreamOp& op) {
    with_lock([&] { lane_.receive(epoch, op); });
  }
  /// A collective has failed with this session's loss, of which another rank may have told it
  /// first.
  void report_loss() {
    with_lock([&] { ++notice.reports; });
  }
  void withdraw_loss_report() {
    with_lock([&] { --notice.reports; });
  }
  void count_collective_bytes(Route route, RouteBytes bytes) {
    with_lock([&] {
      tally_.on(route).sent += bytes.sent;
      tally_.on(route).received += bytes.received;
    });
  }
  [[nodiscard]] MessageSize peer_limits();

  /// For the operations' Works.
  Poll poll(const Operation& awaited);
  /// For an operation that does not wait for the session's channels.
  Poll poll_link(const Operation& awaited);
  void mark_sleeping(Operation& op, Pending& pending);
  void cancel(SendOp& op);
  void cancel(RecvOp& op);
  void abandon(SendOp& op);
  void abandon(RecvOp& op, bool detached);
  /// For a `recv_any` whose result was never taken. False if the world closes by itself for having
  /// nothing left, in which case the inbox must keep the result.
  bool return_message(Message& message, const Provenance& provenance);
  bool return_loss();
  void on_channel_failed(Errc code, const std::string& cause);
  /// Hands the link back to the control thread.
  void unpark();

  std::optional<TimePoint> inspect(TimePoint now, Duration late) override;

  /// Runs `change`, and then does whatever I/O and delivery it made possible.
  template <class F>
  void with_lock(F&& change) {
    Lock lock(mutex_);
    release_burst(lock);
    std::forward<F>(change)();
    settle_slot(lock);
  }

  // The rest need the lock held.

  void attach(Connection connection);
  /// These are false if it must be posted.
  bool send_at_once(const PlainFrame& frame, Tag tag);
  bool wait_at_once(RecvOp& op);
  /// The operation has its `session` set to this one. Its Work must outlive `lock`, since dropping
  /// a Work takes the lock.
  void post(SendOp& op, Lock& lock);
  void post(RecvOp& op, Lock& lock);
  /// Queues a send that has no Work. The caller settles the slot.
  void adopt_dropped(SendOp& op);
  /// Queues credit, writes what can be written, and has the control thread watch for the rest.
  void flush(Lock& lock, const Backlog& leftovers);
  /// True if `flush` would surely do nothing.
  [[nodiscard]] bool settled() const noexcept {
    return parked_ && nothing_to_write() && inbound_.settled();
  }

  /// Takes no new operation and no more messages.
  void begin_leaving(const Error& closed);
  /// Says goodbye once all is finished, or at once if `cut_short`.
  void say_goodbye(bool cut_short);
  /// While this member leaves: whether the peer has taken nothing for too long. `elapsed` is the
  /// time since the last call.
  bool has_stalled(Duration elapsed);
  /// Ends it once, for whatever cause. Later calls do nothing.
  void end(Error error);
  /// `end`, with `peer_lost`.
  void lose(std::string_view cause);
  void end_for_gap(const Error& failure);

  /// An ended session's link and buffers stay as they are while anything holds it.
  void hold() noexcept { ++holds_; }
  void let_go();
  /// Drops `resource` on a worker, before the world counts as left.
  void retire(std::shared_ptr<void> resource);
  void release_if_idle();

  template <class Op>
  void succeed(Op& op) {
    unattend(op);
    op.succeed();
    op.drop_reference();
  }
  void fail(SendOp& op, Error error);
  void fail(RecvOp& op, Error error) { end_with(op, std::move(error)); }
  template <class Op>
  void fail_with_loss(Op& op) {
    op.reports_loss = !op.abandoned;
    notice.reports += op.reports_loss ? 1 : 0;
    fail(op, loss());
  }

  template <class... Parts>
  [[nodiscard]] Error error(Errc code, const Parts&... parts) {
    Error made = context_.error(code, rank_, parts...);
    made.peer = peer();
    return made;
  }
  /// For an operation that was cancelled or timed out before its match.
  [[nodiscard]] Error unmatched_error(Errc why, const std::string& what, std::optional<Tag> tag);

  /// Empty if the session was never attached.
  [[nodiscard]] Peer peer();
  [[nodiscard]] bool inbox_active() const noexcept;
  [[nodiscard]] bool death_watched() const noexcept { return live() && death_watch_->watching(); }
  FrameWriter& writer() noexcept { return writer_; }
  Tally& tally() noexcept { return tally_; }
  Inbound& inbound() noexcept { return inbound_; }
  Outbound& outbound() noexcept { return outbound_; }
  Lane& lane() noexcept { return lane_; }

  Channels& channels() noexcept { return channels_; }
  Liveness& liveness() noexcept { return liveness_; }
  void note_transfer() noexcept { liveness_.transferred(coarse_now()); }

  Notice notice;

 private:
  enum class State { waiting, live, ended };
  enum class Farewell { none, leaving, due, queued, said };

  template <class Op>
  bool admit(Op& op);
  /// Queues a send without writing anything. False if it was refused.
  bool enqueue(SendOp& op);
  void unattend(Pending& pending) noexcept {
    if (!std::exchange(pending.attended, false)) return;
    --attended_ops_;
    if (last_attended_.pending == &pending) last_attended_ = {};
  }
  template <class Op>
  void end_with(Op& op, Error error) {
    unattend(op);
    op.fail(std::move(error));
    op.drop_reference();
  }
  void unreport(Pending& pending) noexcept;
  void mark_dropped(SendOp& op);
  /// These return once the dropped operation no longer uses the program's memory.
  void stop_reading_tensors(SendOp& op, Lock& lock);
  void stop_writing_buffers(RecvOp& op, Lock& lock);
  void on_peer_leaving();
  /// The bytes of messages whose sends have succeeded, but that have not reached the peer's
  /// machine.
  [[nodiscard]] std::size_t undelivered_bytes() const;
  void settle_slot(Lock& lock);
  void wake_for_deadline(TimePoint deadline);
  void warn_of_crossed_offers(TimePoint now);

  /// Whether `op`, which has just been queued, waits for more sends to share its write.
  bool gather(const SendOp& op);
  void on_burst_over();
  /// Writes the gathered sends, so that nothing that the program does after them can overtake them.
  void release_burst(Lock& lock) {
    if (burst_.gathered() != 0) write(lock);
  }
  [[nodiscard]] bool nothing_to_write() const noexcept {
    return !more_to_write_ && writer_.queued_bytes() == 0 && outbound_.settled() &&
           lane_.settled() && farewell_ == Farewell::none;
  }

  Poll poll(Lock& lock, const Operation& awaited);
  /// Empty if the link must be read the long way.
  std::optional<Poll> poll_at_once();
  void on_ready();
  void on_timer();
  void on_look_in();
  void on_death();
  /// Reads a bounded amount, and stops early once `awaited` has ended.
  void read(Lock& lock, const Operation* awaited);
  std::size_t read_step(Lock& lock);
  bool on_frame(const FrameHeader& header, ByteReader& body);
  bool load_batch();
  void write(Lock& lock);
  void try_to_park();
  /// If a large payload is on the link and one thread sleeps for it, has that thread move it.
  void rouse_for_transfer();
  void leave_park();
  bool inbox_polled() noexcept;

  const std::shared_ptr<Slot> slot_;
  Mutex& mutex_;
  const Context& context_;
  Tally& tally_;
  const int rank_;
  const std::uint64_t ordinal_;
  std::atomic<State> state_{State::waiting};
  PeerIdentity identity_;
  /// Without its Peer, which would keep the session alive.
  std::optional<Error> loss_;

  std::unique_ptr<Link> link_;
  std::unique_ptr<DeathWatch> death_watch_;
  Channels channels_{*this};
  FrameReader reader_;
  FrameWriter writer_;
  Inbound inbound_;
  Outbound outbound_;
  Lane lane_{*this};
  Liveness liveness_;
  std::optional<Timer> timer_;
  TimePoint next_deadline_ = never;
  Burst burst_;
  /// Made at first use.
  std::optional<Timer> burst_timer_;

  bool reading_ = false;
  bool writing_ = false;
  bool more_to_write_ = false;
  /// Messages and collectives take turns on the link.
  bool lane_next_ = false;
  int holds_ = 0;
  /// Grows whenever bytes other than heartbeats move.
  std::uint64_t traffic_ = 0;

  /// While it is parked, waiting threads do the I/O and the control thread only looks in.
  bool parked_ = false;
  /// A waiting thread has moved something since the last look. It needs no lock.
  std::atomic<bool> driven_{false};
  std::shared_ptr<Timer> look_in_;
  /// Fixed once the session is made, so that it needs no lock.
  std::weak_ptr<Timer> weak_look_in_;
  std::uint64_t inbox_polls_seen_ = 0;
  int attended_ops_ = 0;
  struct {
    Operation* op = nullptr;
    Pending* pending = nullptr;
  } last_attended_;

  Farewell farewell_ = Farewell::none;
  std::optional<Error> closed_;
  bool peer_leaving_ = false;
  LeaveProgress leave_progress_;
  /// Whether the current batch has messages in it, and how much has been written since the last
  /// one.
  bool batch_has_messages_ = false;
  std::size_t bytes_since_message_ = SIZE_MAX / 2;
  TimePoint crossed_since_ = never;
  bool warned_of_crossing_ = false;
};

}  // namespace manyworld::detail
