// Slot: one other rank of a world, across all its sessions.
//
// It decides which session an operation by rank goes to, so that no loss goes unseen and nothing
// meant for one run of that rank is confused with the next. Its mutex guards all those sessions.
#pragma once

#include <memory>
#include <vector>

#include "worlds/runtime/session.hpp"
#include "worlds/runtime/withheld_sends.hpp"

namespace manyworld::detail {

class Slot : public std::enable_shared_from_this<Slot> {
 public:
  static std::shared_ptr<Slot> make(std::shared_ptr<Context> context, int rank);
  Slot(std::shared_ptr<Context> context, int rank) : context_(std::move(context)), rank_(rank) {}

  [[nodiscard]] Mutex& mutex() noexcept { return mutex_; }
  [[nodiscard]] const std::shared_ptr<Context>& context() const noexcept { return context_; }
  [[nodiscard]] int rank() const noexcept { return rank_; }

  // These take the lock.

  Work<void> send(std::span<const Tensor> tensors, const SendOptions& options);
  Work<Message> receive(std::unique_ptr<RecvOp> op);
  std::size_t discard(Tag tag);
  /// Null unless there is a live session.
  [[nodiscard]] std::shared_ptr<Session> live_session();
  /// The live session, or else the last one that was.
  Result<std::shared_ptr<Session>> latest_session();
  /// Its `reason` is how the last session ended, if there is none now.
  [[nodiscard]] PeerStatus status();

  /// Starts a session, in place of any that is live. Null if this member has said its goodbyes.
  std::shared_ptr<Session> attach(Connection connection);
  /// The inbox has taken the slot off its ready list: hands it up to `limit` messages or losses.
  void take_turn(std::size_t limit);

  /// The steps of closing. New operations fail with `error` from the first on.
  void begin_leaving(const Error& error);
  void say_goodbye();
  /// Ends the session now. `why` is the reason that is given if that cuts something off.
  void abort(bool with_goodbye, const std::string& why);
  /// Aborts if the rank has taken nothing for too long. `elapsed` is the time since the last call.
  void abort_if_stalled(Duration elapsed);
  void close();
  /// What the rank has missed since `begin_leaving`, and why. Empty if it has missed nothing.
  [[nodiscard]] std::string cut_off();

  /// Sends are waiting for the first session.
  [[nodiscard]] bool owes_first_session();
  [[nodiscard]] bool has_session();
  /// The rank is away, and all that it left has been taken.
  [[nodiscard]] bool spent();

  // These need the lock held.

  /// Does whatever a change has made possible. It may release the lock for a while.
  [[gnu::always_inline]] void settle(Lock& lock) {
    serve_inbox();
    if (!undisturbed() || !current_->settled()) settle_sessions(lock);
  }
  /// Hands messages and losses to pending `recv_any` calls, or joins the inbox's ready list.
  void serve_inbox() {
    if (!enlisted_) offer_to_inbox(SIZE_MAX);
  }
  void on_session_ended(const std::shared_ptr<Session>& session);
  /// A message or loss has been returned to `session`.
  void revive(const std::shared_ptr<Session>& session);
  /// What `spent` last returned.
  [[nodiscard]] bool found_spent() const noexcept { return found_spent_; }
  /// A send that a session had admitted is failing with `error`.
  void on_send_failed(const SendOp& op, const Error& error);
  /// A send has failed, and its Work was dropped unread.
  void count_lost_send(const Error& error);
  /// A session is ending while this member leaves, and its peer lacks more than the failed sends.
  void on_rest_cut_off(std::string_view what, const Error& loss);
  Tally& tally() noexcept { return tally_; }

 private:
  class WithheldOp;

  /// There is one session to think of, and operations by rank go to it.
  [[nodiscard]] bool undisturbed() const noexcept {
    return current_ && ended_.empty() && !closing_;
  }
  Work<void> post(std::unique_ptr<SendOp> op);
  /// The oldest ended session whose loss an operation by rank must still report, or null.
  [[nodiscard]] std::shared_ptr<Session> unreported_loss() const;
  /// Takes the reference that `op` was made with.
  Work<void> withhold(SendOp& op, std::shared_ptr<Session> lost);
  /// Passes the withheld sends that were dropped on to the current session.
  void release_withheld(bool last_call = false);
  void log_lost_sends();
  void wake_at(TimePoint due);
  void on_timer();
  void settle_sessions(Lock& lock);
  /// Null if the slot is closing. `receive` is null for a send.
  std::shared_ptr<Session> target(const Receive* receive);
  [[nodiscard]] Error closing_error() const;
  /// Whether the session's leftovers can still be received by rank or by the inbox.
  [[nodiscard]] bool reachable(const Session& session) const noexcept {
    return session.ordinal() >= reached_;
  }
  [[nodiscard]] bool has_leftovers(Session& session) const;
  [[nodiscard]] bool has_news(Session& session) const;
  void offer_to_inbox(std::size_t limit);
  void merge_losses();

  const std::shared_ptr<Context> context_;
  const int rank_;
  Mutex mutex_;

  /// Waiting or live; null while the rank is away.
  std::shared_ptr<Session> current_;
  /// The session that ended last, and those that still have something to tell, oldest first.
  std::shared_ptr<Session> last_;
  std::vector<std::shared_ptr<Session>> ended_;
  std::uint64_t sessions_made_ = 0;
  /// The newest session that an operation by rank has reached.
  std::uint64_t reached_ = 0;
  WithheldSends withheld_;
  /// The ordinal of the session whose loss they have failed with.
  std::uint64_t withheld_for_ = 0;
  LostSendSummary lost_sends_;
  /// Made at first use.
  std::optional<Timer> timer_;
  bool enlisted_ = false;
  bool found_spent_ = false;
  std::optional<Error> closing_;
  bool goodbye_due_ = false;
  struct {
    std::size_t sends = 0;
    std::string rest;
    std::string why;
  } cut_off_;
  PeerIdentity identity_;
  std::string last_loss_;
  /// Set from a loss until the next session.
  TimePoint lost_at_ = never;
  Tally tally_;
};

}  // namespace manyworld::detail
