// A world's collectives: their queue, and the shell that binds the gate to sessions and groups.
//
// Small ones are done by whichever thread brings in the last entry. Others run on a worker. Its
// mutex is taken after the world's and before any slot's. collectives.cpp has the queue and the
// notes; collective_steps.cpp takes one collective through its stages.
#pragma once

#include <deque>
#include <map>

#include "collective/call.hpp"
#include "collective/gate.hpp"
#include "worlds/collectives/link_group.hpp"

namespace manyworld::detail {

class Collectives : public std::enable_shared_from_this<Collectives> {
 public:
  static std::shared_ptr<Collectives> make(std::shared_ptr<Context> context,
                                           std::uint64_t incarnation);
  Collectives(std::shared_ptr<Context> context, std::uint64_t incarnation);

  Work<void> start(const CollectiveRequest& request, const CollectiveOptions& options);
  Work<void> regroup(const WaitOptions& options);

  /// For the world. A rank's `on_parted` comes before its next `on_joined`.
  void on_joined(const std::shared_ptr<Session>& session);
  void on_parted(const Error& loss);
  /// Fails what is pending and all that follows with `error`, and tells the other ranks. Returns
  /// how many of the pending collectives have no Work to report that.
  std::size_t close(const Error& error);
  /// Why collectives fail or wait; empty if they work.
  [[nodiscard]] std::string obstacle();

 private:
  class Op;

  Work<void> post(std::unique_ptr<Op> owned);
  /// Runs `event` under the lock, and then does all that has become possible.
  template <class F>
  void handle(F&& event) {
    const Lock lock(mutex_);
    std::forward<F>(event)();
    advance();
  }
  Poll poll(Op& op);
  void mark_sleeping(Op& op);
  void abandon(Op& op);
  void on_timer();
  /// On a worker, and without the lock. Returns why it failed, if it did.
  std::optional<Error> run_in_group(const Op& op, Group& group) const;
  void on_ran(Op& op, const std::optional<Error>& failure);

  // These need the mutex held.

  void advance();
  void read_notes();
  bool on_note(int rank, ConstBytes bytes);
  void send_notes();
  void tell(int rank, const GateNote& note) const;
  void replace_session(int rank, std::shared_ptr<Session> session);
  /// Ends the epoch for something that happened here, and fails the whole queue with `error`.
  void give_up(const Error& error, Errc for_others, std::string_view what_happened);
  void wake_at(TimePoint deadline);
  [[nodiscard]] std::string awaited() const;
  void fail(Op& op);
  void find_blamed_session();
  void drop_groups();

  /// Takes the first op as far as it can go, which may be to its end.
  void step(Op& op);
  void step_in_epoch(Op& op);
  void wait_for_stream(Op& op);
  void enter(Op& op);
  void complete_inline(Op& op);
  void run(Op& op, std::optional<Route> route);
  void finish(Op& op);
  void fail_here(const Op& op, const Error& failure);
  /// Null for a route that has no group in this world. The links' route is unset.
  std::shared_ptr<Group> group_on(std::optional<Route> route);
  [[nodiscard]] bool nccl_can_run(const CollectiveCall& call) const;

  const std::shared_ptr<Context> context_;
  const int rank_;
  const int size_;
  /// The control thread has been asked to look at the notes.
  std::atomic<bool> read_posted_{false};

  Mutex mutex_;
  Gate gate_;
  /// It is replaced and never changed, so that it can be polled without the lock.
  std::shared_ptr<const SessionsByRank> sessions_;
  std::deque<Ref<Op>> queue_;
  /// The queued ops that somebody sleeps on, or has a callback for.
  std::size_t sleeping_ops_ = 0;
  std::optional<Error> closed_;
  std::optional<Timer> timer_;
  TimePoint next_deadline_ = never;

  std::map<std::optional<Route>, std::shared_ptr<Group>> groups_;
  /// The session whose end broke the gate, if one did. It is looked up once for each epoch.
  std::shared_ptr<Session> blamed_;
  std::uint64_t blame_epoch_ = 0;
  bool blame_found_ = false;

  // Kept for their memory.
  Gate::Actions actions_;
  ByteWriter notes_;
  std::vector<Gate::Share> shares_;
  std::vector<const std::byte*> payloads_;
};

class Collectives::Op final : public OperationOf<void> {
 public:
  enum class Stage {
    queued,
    awaiting_stream,
    entered,  ///< Or, for a regroup, asked.
    running,  ///< A worker has its memory.
    ran,
    confirming,
    cut_off,  ///< Its group failed. The links get a moment to bring the real cause.
  };

  Op(std::shared_ptr<Collectives> collectives, std::optional<Duration> limit)
      : timeout(limit), deadline(deadline_after(limit)), owner_(std::move(collectives)) {}

  [[nodiscard]] std::string_view name() const {
    return call ? name_of(call->signature.kind) : "regroup";
  }

  /// Unset for a regroup.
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
  void request_cancel() override;
  void abandon(bool /*detached*/) override { owner_->abandon(*this); }
  [[nodiscard]] SerialQueue* callback_queue() const override {
    return owner_->context_->callbacks.get();
  }

  const std::shared_ptr<Collectives> owner_;
};

}  // namespace manyworld::detail
