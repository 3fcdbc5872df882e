// Schedule: a replica's jobs, and which of them gets the next turn. It sends nothing.
//
// Each leader has a queue, and the queues take turns. A generator goes to the back of its queue
// after each output.
#pragma once

#include <deque>
#include <set>
#include <unordered_map>
#include <vector>

#include "replica/executor.hpp"
#include "replica/job.hpp"

namespace manyworld::serving {

class Schedule {
 public:
  explicit Schedule(std::size_t sessions) : sessions_(sessions) {}

  enum class Admission { queued, dropped_early, out_of_order };
  Admission add(const JobPtr& job);
  [[nodiscard]] JobPtr find(std::size_t session, Id attempt) const;
  /// Cancels the job. True if that has ended it; otherwise the handler has it.
  bool cancel(const JobPtr& job);
  /// The attempt may still be on its way from the previous stage.
  void drop_on_arrival(std::size_t session, Id attempt);
  void allow(const JobPtr& job, std::uint64_t outputs, bool is_async);
  void forget_state(std::size_t session, Id state);
  /// Cancels all its jobs, and frees all its states.
  void forget_session(std::size_t session);

  /// When there is next something to do: `never`, or a time that may have passed.
  [[nodiscard]] TimePoint next_turn_at(const Program& program) const;
  /// Fills `turn`, and `jobs` with those of its items or its generator, which are now running.
  void take_turn(const Program& program, TimePoint now, Turn& turn, std::vector<JobPtr>& jobs);
  /// After a turn or an output of a job that goes on.
  void resume(const JobPtr& job, bool is_async);
  void end(const JobPtr& job);

  /// The jobs that have ended, for the caller to drop outside its lock.
  std::vector<JobPtr>& ended() noexcept { return ended_; }
  [[nodiscard]] const std::unordered_map<Id, JobPtr>& jobs_of(std::size_t session) const {
    return sessions_[session].jobs;
  }
  /// Orphans included.
  [[nodiscard]] std::size_t running() const noexcept { return running_; }
  [[nodiscard]] std::size_t queued() const noexcept;
  void describe(ReplicaActivity& activity) const;

 private:
  struct State {
    Id id = 0;
    std::uint64_t next_step = 0;
    std::weak_ptr<Job> last_job{};
  };

  struct Session {
    /// By the leader's ids.
    std::unordered_map<Id, JobPtr> jobs{};
    std::unordered_map<Id, State> states{};
    std::deque<JobPtr> queue{};
    std::set<Id> early_drops{};
  };

  void set_phase(Job& job, Job::Phase phase) noexcept;
  void free(const State& state);
  static Request request_for(const JobPtr& job);

  std::vector<Session> sessions_;
  std::size_t next_session_ = 0;
  std::size_t running_ = 0;
  Id last_id_ = 0;
  std::vector<Id> closed_generators_;
  std::vector<Id> freed_states_;
  std::vector<JobPtr> ended_;
};

}  // namespace manyworld::serving
