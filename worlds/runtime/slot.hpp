// Slot: one other rank of a world, across all its sessions.
//
// It is the only place that takes the lock, which guards all those sessions. It asks its RankRouter
// which session an operation by rank goes to, completes the requests that its sessions have
// finished, and hands their messages and losses to the inbox.
#pragma once

#include <map>
#include <memory>
#include <type_traits>

#include "core/access.hpp"
#include "protocol/rank_router.hpp"
#include "worlds/runtime/inbox.hpp"
#include "worlds/runtime/outbox.hpp"
#include "worlds/runtime/returned_messages.hpp"
#include "worlds/runtime/session.hpp"
#include "worlds/runtime/withheld_sends.hpp"

namespace manyworld::detail {

class Slot : public std::enable_shared_from_this<Slot> {
 public:
  static std::shared_ptr<Slot> make(std::shared_ptr<Context> context, int rank);
  Slot(std::shared_ptr<Context> context, int rank);

  [[nodiscard]] int rank() const noexcept { return rank_; }

  Work<void> send(std::span<const Tensor> tensors, const SendOptions& options) MW_TAKES_SLOT_LOCK;
  Work<Message> receive(std::unique_ptr<RecvOp> op) MW_TAKES_SLOT_LOCK;
  std::size_t discard(Tag tag) MW_TAKES_SLOT_LOCK;
  /// Null unless there is a live session.
  [[nodiscard]] std::shared_ptr<Session> live_session() MW_TAKES_SLOT_LOCK;
  /// The live session, or else the last one that was.
  Result<std::shared_ptr<Session>> latest_session() MW_TAKES_SLOT_LOCK;
  /// Its `reason` is how the last session ended, if there is none now.
  [[nodiscard]] PeerStatus status() MW_TAKES_SLOT_LOCK;

  /// Starts a session, in place of any that is live. Null if this member has said its goodbyes.
  std::shared_ptr<Session> attach(Connection connection) MW_TAKES_SLOT_LOCK;
  /// The inbox has taken the slot off its ready list: hands it up to `limit` messages or losses.
  void take_turn(std::size_t limit) MW_TAKES_SLOT_LOCK;

  /// Call it before `begin_leaving`, if the world closes only because its members are gone. A
  /// message that a dropped receive gives back then still goes to the inbox, if that is active, or
  /// to a receive by rank, for as long as the result is held.
  [[nodiscard]] std::shared_ptr<ReturnedMessages> mark_deserted() MW_TAKES_SLOT_LOCK;
  /// The steps of closing. New operations fail with `error` from the first on.
  void begin_leaving(const Error& error) MW_TAKES_SLOT_LOCK;
  void say_goodbye() MW_TAKES_SLOT_LOCK;
  /// Ends the session now. `why` is the reason that is given if that cuts something off.
  void abort(bool with_goodbye, const std::string& why) MW_TAKES_SLOT_LOCK;
  /// Aborts if the rank has taken nothing for too long. `elapsed` is the time since the last call.
  void abort_if_stalled(Duration elapsed) MW_TAKES_SLOT_LOCK;
  void close() MW_TAKES_SLOT_LOCK;
  /// What the rank has missed since `begin_leaving`, and why. Empty if it has missed nothing.
  [[nodiscard]] std::string cut_off() MW_TAKES_SLOT_LOCK;

  /// Sends are waiting for the first session.
  [[nodiscard]] bool owes_first_session() MW_TAKES_SLOT_LOCK;
  [[nodiscard]] bool has_session() MW_TAKES_SLOT_LOCK;
  /// The rank is away, and all that it left has been taken.
  [[nodiscard]] bool spent() MW_TAKES_SLOT_LOCK;

 private:
  friend class InboxImpl;
  friend class Session;
  class WithheldOp;

  /// Holds the lock. At its end it unlocks, and then publishes the operations that have ended.
  class MW_THREAD_SAFETY(scoped_lockable) Transaction {
   public:
    [[gnu::always_inline]] explicit Transaction(Slot& slot)
        MW_THREAD_SAFETY(acquire_capability(slot_lock))
        : to_publish_(slot.outbox_), lock_(slot.mutex_, section_) {}
    Transaction(const Transaction&) = delete;
    Transaction& operator=(const Transaction&) = delete;
    [[gnu::always_inline]] ~Transaction() MW_THREAD_SAFETY(release_capability()) {
      to_publish_.take_all();
    }

    BareLock& lock() noexcept { return lock_; }

   private:
    // These end in the opposite order: unlock, publish, start the workers that were asked for.
    CriticalSection section_;
    Outbox::Batch to_publish_;
    BareLock lock_;
  };

  /// Every change to a slot or its sessions goes through here. It locks, runs `input(BareLock&)`,
  /// carries out the effects, and does the I/O that has become possible. An exception ends the
  /// current session. Only after the unlock are results published, references dropped and threads
  /// started.
  ///
  /// `session` is the one that the input is for, or null. An input that returns false has left
  /// nothing to carry out.
  template <class F>
  [[gnu::always_inline]] void transact(Session* session, F&& input) MW_TAKES_SLOT_LOCK {
    Transaction transaction(*this);
    // Another thread may have unlocked for a large copy, and left effects behind.
    if (session != nullptr && has_effects(*session)) catch_up(*session, transaction.lock());
    try {
      if constexpr (std::is_void_v<decltype(input(transaction.lock()))>) {
        input(transaction.lock());
      } else if (!input(transaction.lock())) {
        return;
      }
      make_progress(session, transaction.lock());
    } catch (const std::exception& failure) {
      end_after_exception(session, failure, transaction.lock());
    }
  }
  /// For a query or a short cut, which raises no Effects and does not throw.
  template <class F>
  [[gnu::always_inline]] auto locked(F&& function) MW_TAKES_SLOT_LOCK {
    const Transaction transaction(*this);
    return function();
  }

  void make_progress(Session* session, BareLock& lock) MW_UNDER_SLOT_LOCK;
  /// Writes the session's gathered sends, and absorbs its effects. It does not throw, so that the
  /// input after it is sure to run.
  void catch_up(Session& session, BareLock& lock) MW_UNDER_SLOT_LOCK;
  void end_after_exception(Session* session, const std::exception& failure,
                           BareLock& lock) MW_UNDER_SLOT_LOCK;
  static bool has_effects(const Session& session) noexcept MW_UNDER_SLOT_LOCK {
    return !session.effects_.finished.empty() || session.effects_.has_signals() ||
           session.end_is_news_;
  }
  /// Carries out a session's effects, and completes its finished requests.
  void absorb(Session& session) MW_UNDER_SLOT_LOCK;
  void on_session_ended(Session& session) MW_UNDER_SLOT_LOCK;
  /// Stores the result of a finished request in its operation, and puts that in the outbox.
  void complete(SendOp& op) MW_UNDER_SLOT_LOCK;
  void complete(RecvOp& op) MW_UNDER_SLOT_LOCK;
  template <class Op>
  void store_error(Op& op) MW_UNDER_SLOT_LOCK;
  /// `complete`, for a receive that has succeeded.
  void complete_at_once(RecvOp& op) noexcept MW_UNDER_SLOT_LOCK {
    op.session->parking_.remove_sleeper(op);
    op.value.from = Access::handle<Peer>(op.session);
    outbox_.add(op);
  }

  /// The long way of a send and of a receive.
  Work<void> post(std::span<const Tensor> tensors, const SendOptions& options) MW_TAKES_SLOT_LOCK;
  Work<Message> post(std::unique_ptr<RecvOp> op) MW_TAKES_SLOT_LOCK;
  /// The session for an operation by rank. `receive` is null for a send.
  std::shared_ptr<Session> route(const Receive* receive) MW_UNDER_SLOT_LOCK;
  [[nodiscard]] const std::shared_ptr<Session>& session_numbered(SessionNumber number) const
      MW_UNDER_SLOT_LOCK;
  [[nodiscard]] bool undisturbed() const noexcept MW_UNDER_SLOT_LOCK {
    return router_.undisturbed() && !closing_;
  }
  /// What ended sessions still hold.
  [[nodiscard]] Backlog leftovers() const MW_UNDER_SLOT_LOCK { return router_.backlog(); }
  void make_session() MW_UNDER_SLOT_LOCK;
  void review_ended_sessions() MW_UNDER_SLOT_LOCK;
  [[nodiscard]] Error closing_error() const MW_UNDER_SLOT_LOCK;

  // Works that were dropped unread, and reports of losses.
  void on_dropped(SendOp& op) MW_UNDER_SLOT_LOCK;
  void on_dropped(RecvOp& op) MW_UNDER_SLOT_LOCK;
  void add_collective_report(const Session& session) MW_UNDER_SLOT_LOCK;
  void withdraw_report(const Session& session) MW_UNDER_SLOT_LOCK;
  bool withdraw_inbox_report(const Session& session) MW_UNDER_SLOT_LOCK;
  [[nodiscard]] bool inbox_can_reach(const Session& session) const MW_UNDER_SLOT_LOCK;
  /// For an ended session of a world that is closing: does what `mark_deserted` promises.
  void keep_within_reach(Session& session) MW_UNDER_SLOT_LOCK;
  /// A message was put back, perhaps after its world had closed and been let go.
  void warn_if_out_of_reach() const MW_UNDER_SLOT_LOCK;

  // Sends that nobody waits for.
  /// Whether a send by rank would now fail with a loss although the rank is back.
  [[nodiscard]] bool withholds() const MW_UNDER_SLOT_LOCK;
  Work<void> withhold(SendOp& op) MW_UNDER_SLOT_LOCK;
  /// Passes the withheld sends that were dropped on to the current session.
  void release_withheld() MW_UNDER_SLOT_LOCK;
  void count_refusal(const SendOp& op) noexcept MW_UNDER_SLOT_LOCK {
    if (op.refusal && op.refusal->code == Errc::too_large) ++counters_.sends_refused;
  }
  void count_unread_failure(const Error& error) MW_UNDER_SLOT_LOCK;
  void wake_at(TimePoint due) MW_UNDER_SLOT_LOCK;
  void on_timer() MW_TAKES_SLOT_LOCK;

  /// Hands messages and losses to pending `recv_any` calls, or joins the inbox's ready list.
  void serve_inbox() MW_UNDER_SLOT_LOCK {
    if (!enlisted_) offer_to_inbox(SIZE_MAX);
  }
  /// The short cut for that, for the current session's next message. If a call is pending, has
  /// `fill(Message&, Provenance&)` store the message in it, and returns it.
  template <class F>
  InboxOp* hand_over_at_once(F&& fill) MW_UNDER_SLOT_LOCK {
    if (enlisted_ || !undisturbed()) return nullptr;
    InboxOp* op =
        inbox_.take_pending([&](InboxOp& pending) MW_THREAD_SAFETY(no_thread_safety_analysis) {
          pending.session = current_;
          pending.value.from = Access::handle<Peer>(current_);
          const TimePoint timed_from = latencies_.start_delivery();
          fill(pending.value, pending.provenance);
          latencies_.record(&Latencies::delivery, timed_from);
        });
    if (op == nullptr) return nullptr;
    router_.on_message_for_inbox(current_->ordinal());
    outbox_.add(*op);
    return op;
  }
  void offer_to_inbox(std::size_t limit) MW_UNDER_SLOT_LOCK;
  void hand_over(InboxOp& op, const std::shared_ptr<Session>& source, bool loss) MW_UNDER_SLOT_LOCK;

  const std::shared_ptr<Context> context_;
  const int rank_;
  InboxImpl& inbox_;
  Mutex mutex_;
  Outbox outbox_;

  LossLedger ledger_ MW_SLOT_GUARDED;
  RankRouter router_ MW_SLOT_GUARDED{ledger_};
  /// Waiting or live; null while the rank is away.
  std::shared_ptr<Session> current_ MW_SLOT_GUARDED;
  /// The session that ended last, and all that the router remembers.
  std::shared_ptr<Session> last_ MW_SLOT_GUARDED;
  std::map<SessionNumber, std::shared_ptr<Session>> ended_sessions_ MW_SLOT_GUARDED;
  /// It is on the inbox's ready list.
  bool enlisted_ MW_SLOT_GUARDED = false;
  /// Where it last was on that list. The inbox's lock guards this.
  std::size_t ready_position_ = 0;
  /// What `spent` last returned.
  bool found_spent_ MW_SLOT_GUARDED = false;

  WithheldSends withheld_ MW_SLOT_GUARDED;
  /// The session whose loss they have failed with.
  SessionNumber withheld_for_ MW_SLOT_GUARDED = 0;
  /// The Works of withheld sends that the program still holds unread, whether or not they can still
  /// go.
  std::size_t unread_withheld_ MW_SLOT_GUARDED = 0;
  LostSends lost_sends_ MW_SLOT_GUARDED{*context_, rank_};
  /// Made at first use.
  std::optional<Timer> timer_ MW_SLOT_GUARDED;

  std::optional<Error> closing_ MW_SLOT_GUARDED;
  bool goodbye_due_ MW_SLOT_GUARDED = false;
  bool deserted_ MW_SLOT_GUARDED = false;
  std::weak_ptr<ReturnedMessages> returned_ MW_SLOT_GUARDED;

  // For the status.
  PeerIdentity identity_ MW_SLOT_GUARDED;
  std::string last_loss_ MW_SLOT_GUARDED;
  /// Set from a loss until the next session.
  TimePoint lost_at_ MW_SLOT_GUARDED = never;
  /// What the sessions' cores count, and what the slot does.
  PeerCounters traffic_ MW_SLOT_GUARDED;
  Counters counters_ MW_SLOT_GUARDED;
  LatencyRecorder latencies_ MW_SLOT_GUARDED;
};

}  // namespace manyworld::detail
