// One membership of a world: its readiness, events, status and closing.
//
// Its mutex is taken before any slot's. Sends and receives go straight to the slots.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "worlds/membership/connector.hpp"

namespace manyworld::detail {

class Collectives;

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
  };

  /// It takes no lock and does not block.
  static std::shared_ptr<WorldImpl> make(Plan plan, const Services& services);
  /// Starts dialling.
  void start();

  [[nodiscard]] const Context& context() const noexcept { return *context_; }
  [[nodiscard]] const std::string& address() const noexcept { return address_; }
  [[nodiscard]] Collectives& collectives() const noexcept { return *collectives_; }
  /// Null for this member's own rank and for one out of range.
  [[nodiscard]] Slot* slot(int rank) const noexcept {
    const auto index = static_cast<std::size_t>(rank);
    return index < slots_.size() ? slots_[index].get() : nullptr;
  }

  /// For one slot to be connected, or if that is null for the world to be ready.
  Work<void> wait_for(Slot* only, const WaitOptions& options);
  /// With no deadline it goes on for as long as the peers take data.
  Work<void> leave(std::optional<TimePoint> deadline);
  WorldStatus status();

  /// For the manager's listeners, on the control thread.
  HelloReply evaluate_hello(const Hello& hello, const Endpoint& local);
  void admit(const Hello& hello, const Terms& terms, Connection connection);
  void on_refused(const Hello& hello, const Refusal& refusal);

 private:
  class ReadyOp;
  class LeaveOp;

  void on_session_ended(const std::shared_ptr<Session>& session) override;
  void on_roster(const Roster& roster) override;
  void on_eviction(std::uint64_t incarnation) override;
  void review_closing() override;

  void on_joined(const std::shared_ptr<Session>& session) override;
  void on_parted(const Error& loss) override;
  void on_formed() override;
  void on_fatal_error(Error error) override;

  // These need the mutex held.
  void emit(EventKind kind, Peer peer, std::optional<Error> error);
  [[nodiscard]] WorldStatus snapshot() const;
  [[nodiscard]] bool ready_for_a_waiter() const;
  /// Ends the waits that are satisfied, or all of them if the world is closing.
  void review_waits();
  void begin_closing(Error error);
  void abort_stalled_slots(TimePoint now);
  void finish_closing();
  /// The error of `leave`, if it has cut something off.
  [[nodiscard]] std::optional<Error> cut_off() const;

  void on_timer();
  template <class F>
  void for_each_slot(F&& function) const {
    for (const std::shared_ptr<Slot>& each : slots_) {
      if (each) function(*each);
    }
  }

  std::shared_ptr<Context> context_;
  std::string address_;
  std::uint64_t incarnation_ = 0;
  std::vector<std::shared_ptr<Slot>> slots_;
  std::shared_ptr<Collectives> collectives_;
  std::shared_ptr<std::atomic<int>> queued_events_ = std::make_shared<std::atomic<int>>(0);

  Mutex mutex_;
  /// These three are given up when the world has closed.
  Services services_;
  std::shared_ptr<Connector> connector_;
  std::optional<Timer> timer_;

  std::vector<Ref<ReadyOp>> ready_waits_;
  bool a_wait_succeeded_ = false;

  enum class Phase {
    open,
    flushing,        ///< Sends to ranks that have not joined yet wait for them.
    saying_goodbye,  ///< Sessions finish, say goodbye and are released.
    overdue,         ///< The sessions were aborted. Their resources get a moment to go.
    closed,
  };
  Phase phase_ = Phase::open;
  std::optional<Error> closing_;
  TimePoint leave_deadline_ = never;
  /// It is closing because of a `leave`, which must fail if anything is cut off.
  bool left_by_choice_ = false;
  std::size_t collectives_cut_off_ = 0;
  /// When the peers' progress was last looked at; `never` unless a `leave` has no deadline.
  TimePoint progress_sampled_at_ = never;
  std::vector<Ref<LeaveOp>> leaves_;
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
