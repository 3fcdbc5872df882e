// Session: one life of the connection between two members, and the unit of failure.
//
// It is the runtime around one SessionCore: it gives the core its inputs, and carries out the
// core's Effects with a link, channels, workers and timers. Its public calls are for any thread
// that holds no slot's lock, and each is one transaction of its slot. The slot completes the
// operations.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "collective/gate_note.hpp"
#include "gpu/job_queue.hpp"
#include "link/death_watch.hpp"
#include "link/exchange.hpp"
#include "watchdog/liveness.hpp"
#include "watchdog/watchdog.hpp"
#include "worlds/runtime/burst.hpp"
#include "worlds/runtime/channel_attempts.hpp"
#include "worlds/runtime/channels.hpp"
#include "worlds/runtime/context.hpp"
#include "worlds/runtime/link_driver.hpp"
#include "worlds/runtime/parking.hpp"
#include "worlds/runtime/pause_detector.hpp"
#include "worlds/runtime/prefetcher.hpp"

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
  bool link_encrypted = false;
  /// It has shown that it is a process of this user on this machine.
  bool is_local = false;
};

class Session final : public std::enable_shared_from_this<Session>, public Watched {
 public:
  /// What a slot lends to each of its sessions.
  struct Home {
    std::shared_ptr<Slot> slot;
    std::shared_ptr<Context> context;
    int rank;
    PeerCounters& counters;
    LatencyRecorder& latencies;
  };
  /// A new session waits, and queues operations, until its slot attaches a connection.
  static std::shared_ptr<Session> make(Home home, std::uint64_t ordinal);
  Session(Home home, std::uint64_t ordinal);

  // ---- Facts, which need no lock.

  [[nodiscard]] const Context& context() const noexcept { return *context_; }
  [[nodiscard]] int rank() const noexcept { return rank_; }
  /// Its number among the sessions with this rank.
  [[nodiscard]] std::uint64_t ordinal() const noexcept { return ordinal_; }
  [[nodiscard]] const PeerIdentity& identity() const noexcept { return identity_; }
  [[nodiscard]] const Routes& routes() const noexcept { return identity_.routes; }
  [[nodiscard]] bool live() const noexcept { return phase_ == SessionState::Phase::live; }
  [[nodiscard]] bool ended() const noexcept { return phase_ == SessionState::Phase::ended; }
  /// Why it ended, once it has.
  [[nodiscard]] Error loss();
  /// Empty if the session was never attached.
  [[nodiscard]] Peer peer();

  // ---- For Peer and the world.

  Work<void> send(std::span<const Tensor> tensors, const SendOptions& options) MW_TAKES_SLOT_LOCK;
  Work<Message> receive(std::unique_ptr<RecvOp> owned) MW_TAKES_SLOT_LOCK;
  std::size_t discard(Tag tag) MW_TAKES_SLOT_LOCK;
  void evict(std::string_view reason) MW_TAKES_SLOT_LOCK;
  /// Ends it with `peer_lost`, unless it has ended.
  void end_as_lost(std::string_view cause) MW_TAKES_SLOT_LOCK;
  void send_roster(const Roster& roster) MW_TAKES_SLOT_LOCK;
  [[nodiscard]] MessageSize peer_limits() MW_TAKES_SLOT_LOCK;
  std::optional<TimePoint> inspect(TimePoint now, Duration late) override;

  // ---- For Works.

  /// Does some I/O on the thread that waits. It stops early once `awaited` has finished or, if that
  /// is null, once a message has arrived.
  Poll poll(const Request* awaited) MW_TAKES_SLOT_LOCK;
  /// The same for an operation that does not wait for the session's channels.
  Poll poll_link(const Operation& awaited) MW_TAKES_SLOT_LOCK;
  void mark_sleeping(Operation& op, const Request& request, PostedOp& posted) MW_TAKES_SLOT_LOCK;
  /// Hands the link back to the control thread.
  void unpark() MW_TAKES_SLOT_LOCK;
  void cancel(SendOp& op) MW_TAKES_SLOT_LOCK;
  void cancel(RecvOp& op) MW_TAKES_SLOT_LOCK;

  // ---- The steps of dropped_work.cpp.

  void on_work_dropped(SendOp& op) MW_TAKES_SLOT_LOCK;
  /// False if it must be tried again. With no `copies`, the session ends.
  bool switch_to_copies(SendOp& op, Result<std::vector<Tensor>>& copies) MW_TAKES_SLOT_LOCK;
  /// After `busy`, call `free_buffers`. After `movable` from either, call `replace_buffers`; the
  /// link is not read until then. `specs` are those of its message, for `replace_buffers`.
  BufferUse on_work_dropped(RecvOp& op, bool detached,
                            std::vector<TensorSpec>& specs) MW_TAKES_SLOT_LOCK;
  BufferUse free_buffers(RecvOp& op) MW_TAKES_SLOT_LOCK;
  void replace_buffers(RecvOp& op, Result<std::vector<Tensor>> copies,
                       std::vector<TensorSpec> specs) MW_TAKES_SLOT_LOCK;
  /// For a `recv_any` whose result was never taken. False if the inbox could not get it from here
  /// again, and so must keep it itself.
  bool return_message(Message& message, const Provenance& provenance) MW_TAKES_SLOT_LOCK;
  bool return_loss() MW_TAKES_SLOT_LOCK;

  // ---- For workers. A `begin` that returns true must be followed by its `finish`.

  bool begin_staging(SendOp& op) MW_TAKES_SLOT_LOCK;
  void finish_staging(SendOp& op, Device side,
                      Result<std::vector<Tensor>> payload) MW_TAKES_SLOT_LOCK;
  bool begin_placement(const PlacementJob& job) MW_TAKES_SLOT_LOCK;
  void finish_placement(const PlacementJob& job,
                        Result<std::vector<Tensor>> made) MW_TAKES_SLOT_LOCK;

  // ---- For the inbox's FetchQueue.

  FetchOutcome fetch_in_turn(bool may_overdraw) MW_TAKES_SLOT_LOCK;
  /// A number that grows while large payloads arrive. Unset once that message has left the queue.
  std::optional<std::uint64_t> progress_of(std::uint64_t sequence) MW_TAKES_SLOT_LOCK;

  // ---- For channels. See ChannelHost.

  void send_channel_control(ChannelId id, ConstBytes bytes) MW_TAKES_SLOT_LOCK;
  void on_channel_connected(ChannelId id) MW_TAKES_SLOT_LOCK;
  void on_channel_postponed(ChannelId id) MW_TAKES_SLOT_LOCK;
  void on_channel_progressed() MW_TAKES_SLOT_LOCK;
  void on_channel_finished(Direction direction, std::uint64_t offer) MW_TAKES_SLOT_LOCK;
  void on_channel_failed(ChannelId id, Errc code, const std::string& cause) MW_TAKES_SLOT_LOCK;
  void on_channel_released() MW_TAKES_SLOT_LOCK;

  // ---- For collectives.

  /// `on_notes` is called when a gate note has come. The lock is held then, so it may only post.
  void listen_for_gate_notes(Job on_notes) MW_TAKES_SLOT_LOCK;
  [[nodiscard]] bool has_gate_notes() const noexcept { return has_gate_notes_; }
  /// Swaps the notes that have come, each after its length, with the empty `notes`.
  void take_gate_notes(ByteWriter& notes) MW_TAKES_SLOT_LOCK;
  void send_gate_note(const GateNote& note) MW_TAKES_SLOT_LOCK;
  /// The same for an entry, which is encoded straight into the link if it can be.
  void send_entry(const EntryFrame& frame, ConstBytes payload) MW_TAKES_SLOT_LOCK;
  /// Takes the peer's next note straight from the link, if that is the same entry. It then counts
  /// the `payload` and this side's `sent_bytes`.
  ShortCut receive_entry_at_once(const EntryFrame& frame, Bytes payload,
                                 std::size_t sent_bytes) MW_TAKES_SLOT_LOCK;
  /// See CollectiveStream.
  void open_stream(std::uint64_t epoch) MW_TAKES_SLOT_LOCK;
  void close_stream() MW_TAKES_SLOT_LOCK;
  void send_on_stream(std::uint64_t epoch, StreamOp& op) MW_TAKES_SLOT_LOCK;
  void receive_on_stream(std::uint64_t epoch, StreamOp& op) MW_TAKES_SLOT_LOCK;
  /// A collective has failed with this session's loss, of which another rank may have told it
  /// first.
  void report_loss() MW_TAKES_SLOT_LOCK;
  void withdraw_loss_report() MW_TAKES_SLOT_LOCK;
  void count_collective_bytes(Route route, RouteBytes bytes) MW_TAKES_SLOT_LOCK;

 private:
  friend class ReturnedMessages;
  friend class Slot;

  /// Where `read` stops, if it has not reached its limit or emptied the link before.
  struct ReadUntil {
    /// This request of this slot has finished.
    const Request* finished = nullptr;
    /// This operation, which may be another slot's, is a stream transfer that has finished here.
    const Operation* transferred = nullptr;
    bool message_arrived = false;
  };

  /// Runs `input()` as a transaction of the slot, after the sends that were being gathered.
  template <class F>
  void transact(F&& input) MW_TAKES_SLOT_LOCK;
  /// The long way of `send`.
  Work<void> post(std::span<const Tensor> tensors, const SendOptions& options) MW_TAKES_SLOT_LOCK;
  /// For the operation that has this `request`, or for this `collective`, or else for an inbox.
  Poll poll(const Request* request, const Operation* collective) MW_TAKES_SLOT_LOCK;
  /// Reads unless the short cut `has_read`, and does the rest of the I/O. Returns whether bytes
  /// moved.
  bool poll_the_long_way(BareLock& lock, const ReadUntil& until, bool has_read) MW_UNDER_SLOT_LOCK;

  // The control thread's calls.
  void on_link_ready() MW_TAKES_SLOT_LOCK;
  void on_peer_died() MW_TAKES_SLOT_LOCK;
  void on_deadline() MW_TAKES_SLOT_LOCK;
  void on_idle_check() MW_TAKES_SLOT_LOCK;
  void on_burst_over() MW_TAKES_SLOT_LOCK;

  void attach(Connection connection) MW_UNDER_SLOT_LOCK;
  /// Fails the operation if it was refused, or if this member is leaving.
  template <class Op>
  bool admit(Op& op) MW_UNDER_SLOT_LOCK;
  /// False if the operation needs no I/O now: it was refused, or waits to share a write.
  bool post(SendOp& op, BareLock& lock) MW_UNDER_SLOT_LOCK;
  void post(RecvOp& op) MW_UNDER_SLOT_LOCK;
  /// Gives a send to the core, and writes nothing. False if it was refused.
  bool enqueue(SendOp& op) MW_UNDER_SLOT_LOCK;
  /// Whether `op`, which has just been queued, waits for more sends to share its write.
  bool gather(const SendOp& op) MW_UNDER_SLOT_LOCK;
  bool wait_at_once(RecvOp& op) MW_UNDER_SLOT_LOCK {
    return burst_.gathered() == 0 && core_.wait_at_once(op);
  }
  BufferUse try_to_free_buffers(RecvOp& op) MW_UNDER_SLOT_LOCK;
  void wake_for_deadline(TimePoint deadline) MW_UNDER_SLOT_LOCK;

  void read(BareLock& lock, const ReadUntil& until) MW_UNDER_SLOT_LOCK;
  void on_runtime_frame(BareLock& lock) MW_UNDER_SLOT_LOCK;
  bool on_death_watch_frame(BareLock& lock, ByteReader& body) MW_UNDER_SLOT_LOCK;
  void write(BareLock& lock) MW_UNDER_SLOT_LOCK;
  /// Queues credit, writes what can be written, and has the control thread watch for the rest.
  void flush(BareLock& lock, const Backlog& leftovers, bool fetch_ahead) MW_UNDER_SLOT_LOCK;
  void update_flow(const Backlog& leftovers, bool fetch_ahead) MW_UNDER_SLOT_LOCK;
  /// True if `flush` would surely do nothing.
  [[nodiscard]] bool idle() const noexcept MW_UNDER_SLOT_LOCK {
    return parking_.parked() && core_.nothing_to_write() && core_.flow_idle();
  }
  void try_to_park() MW_UNDER_SLOT_LOCK;
  void check_liveness(BareLock& lock, TimePoint now, Duration late) MW_UNDER_SLOT_LOCK;
  void on_transfer_moved() noexcept MW_UNDER_SLOT_LOCK {
    liveness_.transferred(coarse_now());
    ++transfer_moves_;
  }
  /// What is done at each heartbeat besides sending it.
  void keep_house(TimePoint now) MW_UNDER_SLOT_LOCK;
  void warn_of_crossed_offers(TimePoint now) MW_UNDER_SLOT_LOCK;

  /// All of the core's Effects but the finished requests, which are the slot's to complete.
  void carry_out_effects() MW_UNDER_SLOT_LOCK;
  void start_placements() MW_UNDER_SLOT_LOCK;
  void start_staging() MW_UNDER_SLOT_LOCK;
  void on_ended() MW_UNDER_SLOT_LOCK;
  void on_released() MW_UNDER_SLOT_LOCK;

  const std::shared_ptr<Slot> slot_;
  const std::shared_ptr<Context> context_;
  const int rank_;
  const std::uint64_t ordinal_;
  /// The core's phase, for threads without the lock. The two fields after it are fixed once it has
  /// become `live` and `ended`.
  std::atomic<SessionState::Phase> phase_{SessionState::Phase::waiting};
  PeerIdentity identity_;
  std::optional<Error> loss_;
  std::atomic<bool> has_gate_notes_{false};

  PeerCounters& counters_ MW_SLOT_GUARDED;
  LatencyRecorder& latencies_ MW_SLOT_GUARDED;
  Effects effects_ MW_SLOT_GUARDED;
  SessionCore core_ MW_SLOT_GUARDED;
  LinkDriver driver_ MW_SLOT_GUARDED;
  Prefetcher prefetcher_ MW_SLOT_GUARDED;
  /// It is in its inbox's FetchQueue.
  bool waits_to_fetch_ MW_SLOT_GUARDED = false;
  std::uint64_t transfer_moves_ MW_SLOT_GUARDED = 0;
  PauseDetector pause_detector_ MW_SLOT_GUARDED;
  Parking parking_;
  Channels channels_ MW_SLOT_GUARDED;
  Liveness liveness_ MW_SLOT_GUARDED;
  ChannelAttempts channel_attempts_ MW_SLOT_GUARDED;
  /// Null unless the peer is distant. See PeerProcesses.
  std::shared_ptr<TimePoint> process_heard_ MW_SLOT_GUARDED;
  Burst burst_ MW_SLOT_GUARDED;
  /// Null while a step of it runs outside the lock.
  std::unique_ptr<DeathWatch> death_watch_ MW_SLOT_GUARDED;
  Job on_gate_notes_ MW_SLOT_GUARDED;
  /// Made at first use. They are two, so that a slow allocator holds up no send.
  std::shared_ptr<GpuJobQueue> placements_ MW_SLOT_GUARDED;
  std::shared_ptr<GpuJobQueue> stagings_ MW_SLOT_GUARDED;

  /// These two timers are made at first use.
  std::optional<Timer> deadline_timer_ MW_SLOT_GUARDED;
  std::optional<Timer> burst_timer_ MW_SLOT_GUARDED;
  TimePoint next_deadline_ MW_SLOT_GUARDED = never;
  TimePoint offers_crossed_since_ MW_SLOT_GUARDED = never;
  bool warned_of_crossed_offers_ MW_SLOT_GUARDED = false;

  /// It has ended, and the slot has not dealt with that yet.
  bool end_is_news_ MW_SLOT_GUARDED = false;
  /// What that cut off besides sends, if this member was leaving.
  std::string rest_cut_off_ MW_SLOT_GUARDED;
};

}  // namespace manyworld::detail
