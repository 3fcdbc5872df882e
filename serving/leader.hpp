// Leader: what a Pool is. It binds the Dispatcher to an inbox, and requests to promises.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>

#include "awake_clock.hpp"
#include "dispatcher.hpp"
#include "manyworld/copier.hpp"
#include "manyworld/promise.hpp"
#include "manyworld/serving.hpp"
#include "unread_errors.hpp"

namespace manyworld::serving {

class Leader : public std::enable_shared_from_this<Leader> {
 public:
  /// What a call other than `submit` waits for.
  enum class Goal { ready, room, closed };

  /// The options must have been checked.
  explicit Leader(PoolOptions options);
  void start();

  Work<Message> submit(Message message, const RequestOptions& options);
  Work<void> wait_for_goal(Goal goal, const WaitOptions& options);
  PoolStatus status();
  Work<void> begin_close(std::optional<Duration> timeout);
  /// With `log_error`, it logs what it cut off, for a caller that cannot pass an error on.
  Result<void> close(std::optional<Duration> timeout, bool log_error) noexcept;
  [[nodiscard]] const std::string& address() const noexcept { return acceptor_.address(); }
  WorldManager& manager() noexcept { return manager_; }

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Action = Dispatcher::Action;

  /// A request's result, which its Work gets when the last holder lets go. Unfinished sends of
  /// borrowed tensors are holders, so nothing reads those once the request has ended.
  struct PendingResult {
    explicit PendingResult(PromiseOptions options) : promise(std::move(options)) {}
    ~PendingResult() { promise.set(result ? std::move(*result) : out_of_memory_error()); }

    Promise<Message> promise;
    std::optional<Result<Message>> result;
  };

  /// An unfinished send of a request.
  struct Send {
    Work<void> work;
    Id replica;
    Id attempt;
    bool has_callback = false;
  };

  struct Request {
    std::shared_ptr<PendingResult> answer;
    /// After `answer`, so that it is released first.
    Message message;
    RequestOptions options;
    TimePoint deadline = never;
    std::vector<Send> sends{};
    /// A thread has waited for it, or it has a callback.
    bool awaited = false;
    /// Somebody sleeps on it or has a callback.
    bool sleeping = false;
  };

  struct ReplicaSession {
    Peer peer;
    /// Where the previous stage dials it.
    std::string address;
  };

  struct GoalWait {
    Goal goal;
    TimePoint deadline;
    Promise<void> promise;
  };

  /// A `close` that waits for requests.
  struct Closing {
    /// Unset means for as long as there is progress.
    std::optional<TimePoint> deadline{};
    AwakeClock clock;
    std::optional<std::uint64_t> hops_finished{};
    Duration progressed_at{};
  };

  template <class F>
  struct Weakly {
    void operator()(const auto&... arguments) const {
      if (const auto self = leader.lock()) function(*self, arguments...);
    }
    std::weak_ptr<Leader> leader;
    F function;
  };
  template <class F>
  Weakly<F> weakly(F function) {
    return {weak_from_this(), std::move(function)};
  }

  /// True in a forked child, where the mutex may be held for ever. It relies on a pending Work
  /// counting as done there.
  [[nodiscard]] bool inherited() const noexcept { return unforked_work_.done(); }

  static Error closed_error() noexcept { return make_error(Errc::closed, "the pool is closed"); }
  static Error out_of_memory_error() noexcept {
    return make_error(Errc::resource_exhausted, "the pool ran out of memory");
  }

  /// Runs `input`, carries out what that calls for, and unlocks.
  template <class F>
  void transact(Lock& lock, const F& input) noexcept {
    try {
      input();
      act();
    } catch (const std::exception&) {
      start_over();
    }
    release_ended(lock);
  }

  // In pool.cpp: what the program's threads and the pump do.
  void cancel(Id id);
  void mark_sleeping(Id id);
  void read_for(Id id, Duration timeout);
  void pump();
  /// Handles one message, or whatever is due first.
  void read(Lock& lock, TimePoint until);
  void end_goal_waits(TimePoint now);
  [[nodiscard]] TimePoint alarm() const;
  void wake_reader_of(Id id) const noexcept;

  // In closing.cpp.
  void review_closing(TimePoint now);
  /// Empty while `close` should go on waiting.
  [[nodiscard]] std::string reason_to_give_up(Closing& closing, TimePoint now) const;
  void cut_off(const std::string& reason);
  void leave_replicas();

  // In leader.cpp: trailers into the dispatcher and actions out of it, under the lock.
  void receive(const Error& error);
  void receive(Message& message);
  void dispatch(Id id, const Request& request);
  void act();
  /// These three return false if a message was refused, which is a further input.
  bool perform(const Action& action);
  bool run(const Action& action);
  bool on_sent(Id replica, Id attempt, const Result<void>& result);
  /// Gives each of its sends a callback, which reports a failure and holds a borrower's
  /// PendingResult.
  void follow_sends(Request& request);
  /// After an exception, which may have left the dispatcher half changed. It forgets the replicas,
  /// which then join again, and queues the requests anew.
  void start_over() noexcept;
  void end(Id id, Result<Message> result) noexcept;
  void end_all() noexcept;
  void release_ended(Lock& lock) noexcept;
  void forget(Id replica) { ids_.erase(sessions_.extract(replica).mapped().peer); }

  Dispatcher dispatcher_;
  const Duration transfer_timeout_;
  const std::size_t max_message_bytes_;
  TensorCopier copier_;
  WorldManager manager_;
  UnreadErrors unread_errors_{manager_};
  Inbox inbox_;
  Acceptor acceptor_;
  CallbackQueue callbacks_;
  CallbackQueue pump_thread_;
  Promise<void> unforked_;
  Work<void> unforked_work_ = unforked_.work();
  std::atomic<Id> last_id_{0};
  /// `close` has finished.
  std::atomic<bool> stopped_{false};

  std::mutex mutex_;
  std::optional<Closing> closing_;
  /// No request is left, and none is taken.
  bool closed_ = false;
  /// What the next `close` to finish returns.
  Result<void> close_result_;
  /// The last replica that went away said goodbye, and none has joined since.
  bool last_replica_left_ = false;
  // These are std::map so that an entry moves between two of them without an allocation.
  std::map<Id, Request> requests_;
  std::map<Id, Request> ended_;
  std::map<Id, ReplicaSession> sessions_;
  /// Those that `start_over` forgot, until their sessions have been ended.
  std::map<Id, ReplicaSession> stale_sessions_;
  std::map<Id, GoalWait> goal_waits_;
  std::unordered_map<Peer, Id> ids_;
  std::vector<Action> actions_;
  TimePoint next_trim_{};
  /// The requests with a send that has no callback yet, and when they get one.
  std::vector<Id> unfollowed_;
  TimePoint follow_at_ = never;

  /// The reader's receive. Cancelling it wakes the reader.
  Work<Message> next_;
  bool reading_ = false;
  Id reading_for_ = 0;
  std::optional<TimePoint> blocked_until_;
  std::size_t sleeping_requests_ = 0;
  bool waiter_seen_ = false;
  bool pump_asleep_ = false;
  std::condition_variable wake_pump_;
};

}  // namespace manyworld::serving
