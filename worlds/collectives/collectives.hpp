// Collectives: a world's queue of collectives, which it takes through their stages one at a time.
//
// A small one is completed by whichever thread reads the last rank's entry. Others run on a worker.
// Its mutex is taken after the world's and before any slot's.
#pragma once

#include <deque>

#include "core/operation.hpp"
#include "core/recycled.hpp"
#include "gpu/job_queue.hpp"
#include "worlds/collectives/gate_driver.hpp"

namespace manyworld::detail {

class Collectives : public std::enable_shared_from_this<Collectives> {
 public:
  static std::shared_ptr<Collectives> make(std::shared_ptr<Context> context,
                                           std::uint64_t incarnation,
                                           std::shared_ptr<Branch> branch) MW_NOT_SHARED_YET;
  Collectives(std::shared_ptr<Context> context, std::uint64_t incarnation,
              std::shared_ptr<Branch> branch);

  Work<void> start(const CollectiveRequest& request, const CollectiveOptions& options)
      MW_EXCLUDES(mutex_);
  Work<void> regroup(const WaitOptions& options) MW_EXCLUDES(mutex_);
  /// For a shrink: fails what is pending, and all that follows until `regroup`.
  void halt() MW_EXCLUDES(mutex_);

  /// For the world. A rank's `on_parted` comes before its next `on_joined`.
  void on_joined(const std::shared_ptr<Session>& session) MW_EXCLUDES(mutex_);
  void on_parted(const Error& loss) MW_EXCLUDES(mutex_);
  /// Fails what is pending and all that follows with `error`, and tells the other ranks. Returns
  /// how many of the pending collectives have no Work to report that.
  std::size_t close(const Error& error) MW_EXCLUDES(mutex_);
  /// Why collectives fail or wait; empty if they work.
  [[nodiscard]] std::string obstacle() MW_EXCLUDES(mutex_);

 private:
  class Op;

  // The inputs. Each takes the lock, and those that change something end with `advance`.

  /// The short cut for `post`, if nothing is ahead of the call. False if it has done nothing.
  bool enter_at_once(Op& op, const CollectiveRequest& request) MW_EXCLUDES(mutex_);
  /// The long way of `start`.
  Work<void> check_and_post(std::unique_ptr<Op> op, const CollectiveRequest& request,
                            const CollectiveOptions& options) MW_EXCLUDES(mutex_);
  /// With a `refusal`, the op fails with that and ends the epoch.
  Work<void> post(std::unique_ptr<Op> owned, const Error* refusal = nullptr) MW_EXCLUDES(mutex_);
  Poll poll(Op& op) MW_EXCLUDES(mutex_);
  Poll poll_the_long_way(Op& op, const SessionsByRank& sessions) MW_EXCLUDES(mutex_);
  void mark_sleeping(Op& op) MW_EXCLUDES(mutex_);
  void cancel(Op& op) MW_EXCLUDES(mutex_);
  void abandon(Op& op) MW_EXCLUDES(mutex_);
  void on_notes() MW_EXCLUDES(mutex_);
  void on_timer() MW_EXCLUDES(mutex_);
  void on_stream_ready(Op& op, const Error* failure) MW_EXCLUDES(mutex_);
  void on_ran(Op& op, const std::optional<Error>& failure) MW_EXCLUDES(mutex_);

  GroupSetup::Sender make_group_sender(std::uint64_t epoch, Route route);
  /// Blocks a worker. Returns why it failed, if it did.
  std::optional<Error> run_in_group(const Op& op, Group& group) const MW_EXCLUDES(mutex_);

  /// Reads the gate notes, and then steps through the queue for as long as that changes anything.
  void advance() MW_REQUIRES(mutex_);
  /// The short cut for `poll`, while the first op waits for entries. `pointless` means
  /// that it takes the long way.
  Poll poll_at_once(Op& first) MW_REQUIRES(mutex_);
  /// The first op has ended.
  void pop_first() MW_REQUIRES(mutex_);
  /// Takes the first op one stage further if it can, which may end it.
  void step(Op& op) MW_REQUIRES(mutex_);
  void step_in_epoch(Op& op) MW_REQUIRES(mutex_);
  void wait_for_stream(Op& op) MW_REQUIRES(mutex_);
  void enter(Op& op) MW_REQUIRES(mutex_);
  void run(Op& op, std::optional<Route> route) MW_REQUIRES(mutex_);
  void finish(Op& op) MW_REQUIRES(mutex_);
  void fail(Op& op) MW_REQUIRES(mutex_);
  /// Ends the epoch for something that happened here, and fails the whole queue with `error`.
  void give_up(const Error& error, Errc for_others, std::string_view what_happened)
      MW_REQUIRES(mutex_);
  /// `give_up` because `op` has failed on this rank.
  void give_up_for(const Op& op, const Error& failure) MW_REQUIRES(mutex_);
  /// Ends the epoch with a loss that the gate has not heard of yet, if there is one.
  void stop_if_a_session_has_ended() MW_REQUIRES(mutex_);
  /// Ends the epoch because the group of `op` has failed, or has not finished it in time.
  void stop_for_stall(Op& op) MW_REQUIRES(mutex_);
  void wake_at(TimePoint deadline) MW_REQUIRES(mutex_);

  const std::shared_ptr<Context> context_;
  const int rank_;
  const int size_;
  /// The control thread has been asked to read the gate notes.
  std::atomic<bool> read_posted_{false};

  Mutex mutex_;
  GateDriver gate_ MW_GUARDED_BY(mutex_);
  std::deque<Ref<Op>> queue_ MW_GUARDED_BY(mutex_);
  /// The queued ops that somebody sleeps on, or has a callback for.
  std::size_t sleeping_ops_ MW_GUARDED_BY(mutex_) = 0;
  std::optional<Error> closed_ MW_GUARDED_BY(mutex_);
  std::optional<Timer> timer_ MW_GUARDED_BY(mutex_);
  /// Made at first use.
  std::shared_ptr<GpuJobQueue> stream_waits_ MW_GUARDED_BY(mutex_);
  TimePoint next_deadline_ MW_GUARDED_BY(mutex_) = never;
};

class Collectives::Op final : public OperationOf<void>, public Recycled<Op> {
 public:
  enum class Stage {
    queued,
    awaiting_stream,
    entered,  ///< Or, for a regroup, asked.
    running,  ///< A worker has its memory.
    ran,
    confirming,
    cut_off,  ///< Its group failed. It waits a moment, in case a link reports the real cause.
  };

  Op(std::shared_ptr<Collectives> collectives, const std::optional<Duration>& limit)
      : timeout(limit), deadline(deadline_after(limit)), owner_(std::move(collectives)) {}

  [[nodiscard]] std::string_view name() const {
    if (is_regroup()) return "regroup";
    return name_of(plain ? plain->signature().kind : call->signature.kind);
  }
  [[nodiscard]] bool is_regroup() const noexcept { return !plain && !call; }

  /// Set if it took the short cut into the gate. It then gets a `call` only if a group must run it.
  std::optional<PlainCall> plain;
  std::optional<CollectiveCall> call;
  /// When the GPU has finished with its tensors; null if it had at the start.
  std::shared_ptr<const GpuEvent> written;
  const std::optional<Duration> timeout;
  TimePoint deadline;

  // Under the owner's mutex.
  Stage stage = Stage::queued;
  /// Its memory, if its payloads went with its entries.
  std::optional<Staged> inlined;
  std::optional<Route> route;
  /// It is to fail with this, whatever the gate says.
  std::optional<Error> forced_error;
  /// If it has not ended by then, its group is given up for this reason.
  TimePoint stalls_at = never;
  std::string stall;
  bool sleeping = false;
  bool abandoned = false;
  /// The session whose loss its error reports.
  std::shared_ptr<Session> reports_loss_of;

 private:
  Poll poll() override { return owner_->poll(*this); }
  void mark_sleeping() override { owner_->mark_sleeping(*this); }
  void request_cancel() override { owner_->cancel(*this); }
  void abandon(bool /*detached*/) override { owner_->abandon(*this); }
  [[nodiscard]] SerialQueue* callback_queue() const override {
    return owner_->context_->callbacks.get();
  }

  const std::shared_ptr<Collectives> owner_;
};

}  // namespace manyworld::detail
