// One membership of a world: its readiness, events, status and closing.
//
// Its mutex is taken before any slot's. Sends and receives go straight to the slots.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "collective/call.hpp"
#include "worlds/manager/deserted_worlds.hpp"
#include "worlds/membership/connector.hpp"

namespace manyworld::detail {

class Collectives;
struct Branch;

class WorldImpl final : public std::enable_shared_from_this<WorldImpl>,
                        public SessionOwner,
                        public Connector::Observer {
 public:
  struct Plan {
    Settings settings;
    Communicator communicator;
    std::shared_ptr<Listeners> listeners;
    std::uint64_t incarnation = 0;
    /// It closes by itself once its members are gone.
    bool accepted = false;
    /// Null unless a shrink makes it.
    std::shared_ptr<Branch> branch{};
  };

  /// It takes no lock and does not block.
  static std::shared_ptr<WorldImpl> make(Plan plan, const Services& services) MW_NOT_SHARED_YET;
  /// Starts dialling.
  void start() MW_EXCLUDES(mutex_);

  /// True in a forked child, which may make no call but this and the next four.
  [[nodiscard]] bool inherited() const noexcept { return context_->origin.inherited(); }
  [[nodiscard]] const std::string& name() const noexcept { return context_->name(); }
  [[nodiscard]] int rank() const noexcept { return context_->settings.options.rank; }
  [[nodiscard]] int size() const noexcept { return context_->settings.options.size; }
  [[nodiscard]] const std::string& address() const noexcept { return address_; }

  // These check their rank, and pass on to its slot or to the collectives without the mutex.

  Work<void> send(std::span<const Tensor> tensors, int dst, const SendOptions& options) const;
  /// With `buffers` it is a `recv_into`.
  Work<Message> receive(const std::optional<std::span<const Tensor>>& buffers, int src,
                        const RecvOptions& options) const;
  [[nodiscard]] std::size_t discard(int src, Tag tag) const;
  [[nodiscard]] Peer peer(int other) const;
  Result<void> evict(int other, std::string_view reason) const;
  Work<void> start_collective(const CollectiveRequest& request,
                              const CollectiveOptions& options) const;

  // These pass on to the world's family.

  Work<void> regroup(const WaitOptions& options) const;
  Work<World> shrink(const ShrinkOptions& options) const;
  [[nodiscard]] std::vector<int> parent_ranks() const;

  // For the family.

  void halt_collectives() const;
  /// Starts the world of `branch` with this one's settings, as `rank`. Throws Exception.
  void open_shrunk(std::shared_ptr<Branch> branch, std::string_view original_name, int rank,
                   const std::string& host_address) MW_EXCLUDES(mutex_);
  /// Leaves as `leave` does with no deadline, but its operations fail with `error`.
  void retire(Error error) MW_EXCLUDES(mutex_);

  Work<void> wait_ready(const WaitOptions& options) MW_EXCLUDES(mutex_);
  Work<void> wait_connected(int other, const WaitOptions& options) MW_EXCLUDES(mutex_);
  /// With no deadline it goes on for as long as the peers take data.
  Work<void> leave(std::optional<TimePoint> deadline) MW_EXCLUDES(mutex_);
  WorldStatus status() MW_EXCLUDES(mutex_);

  /// For the manager's listeners, on the control thread.
  HelloReply evaluate_hello(const Hello& hello, const Endpoint& local) MW_EXCLUDES(mutex_);
  void admit(const Hello& hello, const Terms& terms, Connection connection) MW_EXCLUDES(mutex_);
  void on_refused(const Hello& hello, const Refusal& refusal) MW_EXCLUDES(mutex_);

  /// What is left in an accepted world that is open, has no member, and whose inbox has never been
  /// asked. Empty for any other world.
  [[nodiscard]] std::optional<Remains> remains() MW_EXCLUDES(mutex_);
  /// Closes it if that is only a goodbye or a loss. The inbox gets those, and operations by rank
  /// fail with them from then on. For the control thread.
  bool close_if_deserted() MW_EXCLUDES(mutex_);

 private:
  class ReadyOp;
  class LeaveOp;

  // As the SessionOwner.
  void on_session_ended(const std::shared_ptr<Session>& session) override MW_EXCLUDES(mutex_);
  void on_roster(const Roster& roster) override MW_EXCLUDES(mutex_);
  void on_eviction(std::uint64_t incarnation) override MW_EXCLUDES(mutex_);
  void review_closing() override MW_EXCLUDES(mutex_);

  // As the Connector's Observer.
  void run_locked(const Job& job) override MW_EXCLUDES(mutex_);
  void on_joined(const std::shared_ptr<Session>& session) override MW_REQUIRES(mutex_);
  void on_parted(const Error& loss) override MW_REQUIRES(mutex_);
  void on_formed() override MW_REQUIRES(mutex_);
  void on_fatal_error(Error error) override MW_REQUIRES(mutex_);

  /// Null for this member's own rank and for one out of range.
  [[nodiscard]] Slot* slot_of(int other) const noexcept {
    const auto index = static_cast<std::size_t>(other);
    return index < slots_.size() ? slots_[index].get() : nullptr;
  }
  /// Why `slot_of` is null.
  [[nodiscard]] Error bad_rank(int other) const;

  /// For one slot to be connected, or if that is null for the world to be ready.
  Work<void> wait_for(Slot* only, const WaitOptions& options) MW_EXCLUDES(mutex_);
  void cancel_wait(ReadyOp& op) MW_EXCLUDES(mutex_);
  void on_timer() MW_EXCLUDES(mutex_);

  void emit(EventKind kind, Peer subject, std::optional<Error> error) MW_REQUIRES(mutex_);
  [[nodiscard]] WorldStatus snapshot() const MW_REQUIRES(mutex_);
  [[nodiscard]] bool ready_for_a_waiter() const MW_REQUIRES(mutex_);
  /// Ends the waits that are satisfied, or all of them if the world is closing.
  void review_waits() MW_REQUIRES(mutex_);
  void time_out(ReadyOp& op) MW_REQUIRES(mutex_);
  [[nodiscard]] std::optional<Remains> find_remains() const MW_REQUIRES(mutex_);
  /// Operations with a rank that is in `losses` fail with that error instead.
  void begin_closing(Error error, std::span<const Error> losses = {}) MW_REQUIRES(mutex_);
  /// The same for an accepted world whose members are gone.
  void begin_closing_deserted(std::span<const Error> losses = {}) MW_REQUIRES(mutex_);
  void abort_stalled_slots(TimePoint now) MW_REQUIRES(mutex_);
  void finish_closing() MW_REQUIRES(mutex_);
  /// The error of `leave`, if it has cut something off.
  [[nodiscard]] std::optional<Error> cut_off() const MW_REQUIRES(mutex_);

  // `make` sets these, and they do not change.
  std::shared_ptr<Context> context_;
  std::string address_;
  std::uint64_t incarnation_ = 0;
  /// By rank; this member's own is null.
  std::vector<std::shared_ptr<Slot>> slots_;
  /// The same without the null.
  std::vector<Slot*> other_slots_;
  std::shared_ptr<Branch> branch_;
  std::shared_ptr<Collectives> collectives_;
  std::shared_ptr<std::atomic<int>> queued_events_ = std::make_shared<std::atomic<int>>(0);

  Mutex mutex_;
  /// These three are given up when the world has closed.
  Services services_ MW_GUARDED_BY(mutex_);
  std::shared_ptr<Connector> connector_ MW_GUARDED_BY(mutex_);
  std::optional<Timer> timer_ MW_GUARDED_BY(mutex_);

  std::vector<Ref<ReadyOp>> ready_waits_ MW_GUARDED_BY(mutex_);
  bool a_wait_succeeded_ MW_GUARDED_BY(mutex_) = false;

  enum class Phase {
    open,
    flushing,        ///< Sends to ranks that have not joined yet wait for them.
    saying_goodbye,  ///< Sessions finish, say goodbye and are released.
    overdue,         ///< The sessions were aborted. Their resources get a moment to go.
    closed,
  };
  Phase phase_ MW_GUARDED_BY(mutex_) = Phase::open;
  std::optional<Error> closing_ MW_GUARDED_BY(mutex_);
  TimePoint leave_deadline_ MW_GUARDED_BY(mutex_) = never;
  /// It is closing because of a `leave`, which must fail if anything is cut off.
  bool left_by_choice_ MW_GUARDED_BY(mutex_) = false;
  std::size_t collectives_cut_off_ MW_GUARDED_BY(mutex_) = 0;
  /// When the peers' progress was last looked at; `never` unless a `leave` has no deadline.
  TimePoint progress_sampled_at_ MW_GUARDED_BY(mutex_) = never;
  std::vector<Ref<LeaveOp>> leaves_ MW_GUARDED_BY(mutex_);
  std::vector<std::shared_ptr<ReturnedMessages>> returned_messages_ MW_GUARDED_BY(mutex_);
};

/// Its error goes to the log if nobody reads it.
class WorldImpl::LeaveOp final : public PlainOperation<void> {
 public:
  explicit LeaveOp(const Context& context) : PlainOperation(context.callbacks), log_(context.log) {}

  void finish(const std::optional<Error>& cut_off);

 private:
  void abandon(bool /*detached*/) override { log_if_ended_and_dropped(); }
  /// Called when the leave fails and when its Work is dropped. The second call writes the line.
  void log_if_ended_and_dropped();

  std::shared_ptr<Log> log_;
  std::atomic<bool> ended_or_dropped_{false};
};

class WorldImpl::ReadyOp final : public PlainOperation<void> {
 public:
  ReadyOp(WorldImpl& world, Slot* only, std::optional<Duration> limit);

  Slot* const slot;
  const std::optional<Duration> timeout;
  const TimePoint deadline;

 private:
  void request_cancel() override;
  void abandon(bool /*detached*/) override { cancel(); }

  std::weak_ptr<WorldImpl> world_;
};

}  // namespace manyworld::detail
