// Server: what a Replica is. It binds the Schedule to its leaders' messages and to the Executor.
//
// The thread that runs the replica reads the inbox between turns, so that a lone request crosses no
// thread. During a turn that lasts, a worker reads instead. It lets the handler see a cancel, and
// the leader take back a request that waits.
#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>

#include "fork_check.hpp"
#include "manyworld/copier.hpp"
#include "replica/executor.hpp"
#include "replica/leader_session.hpp"
#include "replica/lockstep.hpp"
#include "replica/schedule.hpp"

namespace manyworld::serving {

class Server : public std::enable_shared_from_this<Server> {
 public:
  /// The options must have been checked.
  explicit Server(ReplicaOptions options);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();
  void start();

  Result<bool> run_for(const Program& program, Duration timeout);
  void use_stream(Stream stream) noexcept { stream_ = stream; }
  Result<void> copy_output(std::span<Tensor> tensors, Stream stream) const noexcept;
  ReplicaActivity status();
  [[nodiscard]] const WorldManager& manager() const { return *manager_; }
  void drain();
  void close() noexcept;
  /// Drops what the handler has made. No thread may be running it.
  void release() noexcept;

  // For a Call, from any thread.
  void report(const JobPtr& job, Progress progress, Stream stream);
  Work<void> wait_for_reader(Job& job);
  Work<void> wait_cancelled(Job& job);

 private:
  using Lock = std::unique_lock<std::mutex>;

  /// A message that leaves once the lock is released.
  struct Outgoing {
    JobPtr job{};
    Peer to{};
    Trailer trailer{};
    Message message{};
    bool borrow = false;
    /// Finish the send in place of copying the tensors.
    bool waits = false;
  };

  /// Runs `action` without the lock, and drops the jobs that have ended meanwhile.
  template <class F>
  void unlocked(Lock& lock, const F& action) {
    struct Relock {
      ~Relock() { held.lock(); }
      Lock& held;
    };
    std::vector<JobPtr> ended;
    ended.swap(schedule_.ended());
    lock.unlock();
    const Relock relock{lock};
    ended.clear();
    action();
  }

  // In server.cpp: the running thread, and the worker that stands in for it.
  /// Handles one message or runs one turn. True for a message.
  bool step(Lock& lock, const Program& program, TimePoint until);
  /// Runs `action`, and turns what it throws into an outcome or a rejoin.
  template <class F>
  void guarded(Lock& lock, const F& action);
  void run_turn(Lock& lock, const Program& program);
  void start_call(const AsyncHandler& handler, Request request, const JobPtr& job);
  void stand_in();
  /// Handles one message, if one comes before `until`.
  bool read(Lock& lock, TimePoint until);
  void wake() noexcept;
  void join_pools();
  void retry_refusing_pools();
  void leave_pools();
  /// Joins again after an eviction, unless the program ends the replica or `until` comes first.
  void rejoin_after_eviction(Lock& lock, TimePoint until);
  [[nodiscard]] std::size_t leaders() const noexcept;
  // On a worker, so that the leader hears of a lost link even while the handler runs.
  void on_event(const Event& event);
  void tell_program(const Event& event);
  void on_evicted(const Error& error);

  // In ranks.cpp: with a group.
  void start_group();
  void on_group_changed();
  /// Leaves the pools until the group is whole.
  void step_out();
  /// Does what the group needs of the running thread. True if rank 0 may serve.
  bool attend_group(Lock& lock, const Program& program, TimePoint until);
  void answer_welcomes(Lock& lock, const Program& program);
  void evict_group(const Event& closed);

  // In orders.cpp: what the leaders and the previous stage send.
  void receive(const Error& error);
  void receive(Message& message);
  void obey(std::size_t session, const Trailer& trailer, Message& message);
  void enqueue(Trailer trailer, Message& input);
  void drop(std::size_t session, Id attempt);
  void recall(std::size_t session, Id attempt);
  void forget_leader(std::size_t session);
  [[nodiscard]] std::optional<std::size_t> session_in(const std::string& world) const;

  // In reports.cpp: what it sends.
  /// Moves the job on, and says what to send for that.
  Outgoing advance(const JobPtr& job, Progress progress, std::size_t batch_size);
  /// Empty if the job's request can take what the handler made.
  [[nodiscard]] std::string misfit(const Job& job, const Progress& progress) const;
  void address_answer(Outgoing& outgoing);
  void count_call(const CallTiming& timing) noexcept;
  void transmit(Outgoing& outgoing, Stream stream);
  void on_sent(const JobPtr& job, const Peer& to, const CallTiming& timing,
               const Result<void>& result);
  /// Tells each leader that waits what the handler is doing. Returns when that is next due.
  TimePoint send_busy_notices();

  const ReplicaOptions options_;
  const TensorCopier copier_;
  ForkCheck fork_check_;
  std::optional<WorldManager> manager_;
  /// Both are null unless the replica has several ranks.
  std::shared_ptr<Group> group_;
  std::unique_ptr<Lockstep> lockstep_;
  /// A leader may have missed a trailer for lack of memory here, so the sessions must be replaced.
  std::atomic<bool> must_rejoin_{false};
  std::atomic<bool> closed_{false};

  // These belong to the thread that runs it.
  Executor executor_;
  Stream stream_;
  TimePoint next_trim_{};

  std::mutex mutex_;
  std::vector<LeaderSession> sessions_;
  Schedule schedule_;
  /// These three are set by `run_for`.
  ReplicaTraits traits_;
  bool borrows_ = false;
  bool is_async_ = false;
  HandlerTotals totals_;
  Distribution queue_microseconds_;
  /// What the handler threw as Unhealthy, until it next succeeds.
  std::optional<std::string> unhealthy_;
  bool draining_ = false;
  /// It joins its pools once its group is whole.
  bool awaits_group_ = false;
  /// With a group, those that are not answered yet.
  std::vector<std::pair<Trailer, Message>> welcomes_;
  /// Set from an eviction until it has joined again.
  std::optional<Error> eviction_;
  /// It does not come back from an eviction before this.
  TimePoint earliest_rejoin_{};
  /// `on_evicted` has returned since it last joined.
  bool program_told_ = false;
  std::optional<Result<void>> outcome_;
  /// Wakes the running thread while it does not read.
  std::condition_variable changed_;

  /// The reader's receive. Cancelling it wakes the reader.
  Work<Message> next_;
  bool reading_ = false;
  std::uint64_t turns_ = 0;
  bool in_turn_ = false;
  TimePoint next_notice_{};
  bool has_stand_in_ = false;
  bool stand_in_asleep_ = false;
  std::condition_variable wake_stand_in_;
};

/// What the copies of a Call share. It fails the job if none of them has ended it.
class OpenCall {
 public:
  OpenCall(std::shared_ptr<Server> owner, JobPtr open) noexcept
      : server(std::move(owner)), job(std::move(open)) {}
  OpenCall(const OpenCall&) = delete;
  OpenCall& operator=(const OpenCall&) = delete;
  ~OpenCall();

  const std::shared_ptr<Server> server;
  const JobPtr job;
};

}  // namespace manyworld::serving
