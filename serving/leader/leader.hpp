// Leader: what a Pool is. It binds the Dispatcher to an inbox, and requests to promises.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>

#include "dispatch/awake_clock.hpp"
#include "dispatch/dispatcher.hpp"
#include "fork_check.hpp"
#include "leader/history.hpp"
#include "leader/output_queue.hpp"
#include "leader/unread_errors.hpp"
#include "manyworld/copier.hpp"
#include "manyworld/promise.hpp"
#include "manyworld/serving.hpp"
#include "trailer.hpp"

namespace manyworld::serving {

class Leader : public std::enable_shared_from_this<Leader> {
 public:
  /// What a call other than `submit` waits for.
  enum class Goal { ready, room, drained, closed };

  /// The options must have been checked.
  explicit Leader(PoolOptions options);
  void start();

  /// With a `conversation`, it is a step of that one.
  Work<Message> submit(Message message, const RequestOptions& options, Id conversation = 0);
  /// Only `ready` takes a `model`.
  Work<void> wait_for_goal(Goal goal, const WaitOptions& options,
                           std::optional<std::string> model = {});

  std::shared_ptr<OutputQueue> generate(Message message, const RequestOptions& options,
                                        const GenerationLimits& limits);
  std::optional<Result<std::optional<Message>>> take_output(OutputQueue& outputs);
  Work<void> wait_for_output(const std::shared_ptr<OutputQueue>& outputs);
  void cancel_generation(OutputQueue& outputs) noexcept;

  Id open_conversation(ConversationOptions options);
  void close_conversation(Id id) noexcept;

  std::string not_ready();
  PoolStatus status();
  Work<void> begin_close(std::optional<Duration> timeout);
  /// With `log_error`, it logs what it cut off, for a caller that cannot pass an error on.
  Result<void> close(std::optional<Duration> timeout, bool log_error) noexcept;
  [[nodiscard]] const std::string& address() const noexcept { return acceptor_.address(); }
  WorldManager& manager() noexcept { return manager_; }

 private:
  using Lock = std::unique_lock<std::mutex>;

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

  /// A request that has not ended.
  struct Pending {
    /// A generation has `outputs`, and any other has an `answer`.
    std::shared_ptr<PendingResult> answer;
    /// After `answer`, so that it is released first.
    Message message;
    RequestOptions options;
    TimePoint submitted_at = Clock::now();
    TimePoint deadline = after(submitted_at, options.timeout);
    Id conversation = 0;
    std::shared_ptr<OutputQueue> outputs{};
    GenerationLimits limits{};
    /// Copies of its outputs, while it could resume.
    std::vector<Message> delivered{};
    bool has_left = false;
    bool has_output = false;
    std::vector<Send> sends{};
    /// A thread has waited for it, or it has a callback.
    bool awaited = false;
    /// Somebody sleeps on it or has a callback.
    bool sleeping = false;

    [[nodiscard]] bool dropped() const noexcept { return answer && answer->promise.dropped(); }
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
    std::optional<std::string> model;
  };

  /// A `close` that waits for requests.
  struct Closing {
    /// Unset means for as long as there is progress.
    std::optional<TimePoint> deadline{};
    /// By a timeout of 0, as after Ctrl-C.
    bool at_once = false;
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

  [[nodiscard]] bool inherited() const noexcept { return fork_check_.inherited(); }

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

  // In calls.cpp: what the program's calls do.
  /// Checks a request and copies its tensors.
  Result<void> prepare(Pending& request) const;
  /// Queues it and unlocks, unless it is refused.
  Result<void> admit(Lock& lock, Id id, Pending& request);
  void cancel(Id id);
  void end_goal_waits(TimePoint now);
  /// Empty once it has been reached.
  [[nodiscard]] std::string obstacle_to(const GoalWait& wait, TimePoint now) const;
  [[nodiscard]] std::string reason_not_ready() const;

  // In reading.cpp: which thread reads the inbox.
  void mark_sleeping(Id id);
  void read_for(Id id, Duration timeout);
  void pump();
  /// Handles one message, or whatever is due first.
  void read(Lock& lock, TimePoint until);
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
  void receive_report(Id replica, Trailer& trailer, Message& message);
  void receive_output(Id replica, const Trailer& trailer, Message& message);
  void receive_answer(Id replica, const Trailer& trailer, Message& message);
  void forward_recalled(Id replica, Trailer& trailer, const Message& message);
  void note_first_output(Pending& request);
  void dispatch(Id id, const Pending& request);
  void act();
  /// These three return false if a message was refused, which is a further input.
  bool perform(const Action& action);
  bool run(const Action& action);
  bool on_sent(Id replica, Id attempt, const Result<void>& result);
  void send_forgets();
  void start_compaction(Id conversation);
  /// Call it in a `catch` block.
  void log_failed_compaction() noexcept;
  /// Gives a send a callback, which reports a failure and holds a borrower's PendingResult.
  void follow(Work<void>& sent, Id replica, Id attempt, std::shared_ptr<PendingResult> held);
  void follow_sends(Pending& request);
  /// After an exception, which may have left the dispatcher half changed. It forgets the replicas,
  /// which then join again, and queues the requests anew. Steps fail, and so do generations that
  /// have an output. A conversation goes on from its History.
  void start_over() noexcept;
  /// Its part for the conversations.
  void recount_histories() noexcept;
  void end(Id id, Result<Message> result) noexcept;
  void count_ending(const Pending& request, const Result<Message>& result) noexcept;
  void end_all() noexcept;
  void release_ended(Lock& lock) noexcept;
  void forget(Id replica) { ids_.erase(sessions_.extract(replica).mapped().peer); }

  const Duration transfer_timeout_;
  Dispatcher dispatcher_;
  const std::size_t max_message_bytes_;
  TensorCopier copier_;
  WorldManager manager_;
  UnreadErrors unread_errors_{manager_};
  Inbox inbox_;
  Acceptor acceptor_;
  CallbackQueue callbacks_;
  CallbackQueue pump_thread_;
  ForkCheck fork_check_;
  /// From a random start, so that a replica of several leaders sees no id twice.
  std::atomic<Id> last_id_{random_id() >> 2U};
  /// `close` has finished.
  std::atomic<bool> stopped_{false};

  std::mutex mutex_;
  bool draining_ = false;
  std::optional<Closing> closing_;
  /// No request is left, and none is taken.
  bool closed_ = false;
  /// What the next `close` to finish returns.
  Result<void> close_result_;
  /// The last replica that went away said goodbye, and none has joined since.
  bool last_replica_left_ = false;
  // These are std::map so that an entry moves between two of them without an allocation.
  std::map<Id, Pending> requests_;
  std::map<Id, Pending> ended_;
  std::map<Id, History> histories_;
  std::map<Id, History> discarded_;
  /// How often `start_over` has run. That calls off the compactions that are under way.
  std::uint64_t fresh_starts_ = 0;
  std::map<Id, ReplicaSession> sessions_;
  /// Those that `start_over` forgot, until their sessions have been ended.
  std::map<Id, ReplicaSession> stale_sessions_;
  std::map<Id, GoalWait> goal_waits_;
  std::unordered_map<Peer, Id> ids_;
  std::vector<Action> actions_;
  /// By replica: the states that it is about to be told to forget.
  std::map<Id, std::vector<Id>> forgets_;
  /// Dispatcher::fleet_changes, when the manager was last told whether the pool is ready.
  std::optional<std::uint64_t> readiness_as_of_;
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
