// Lockstep: runs each Turn on every rank of a group.
//
// Rank 0 sends the turn, every rank runs it, and one small collective compares their kinds of
// result. That collective also catches a rank that has made fewer collectives than the others. Only
// if something is amiss do the ranks report to rank 0, and then they meet again.
#pragma once

#include <atomic>

#include "replica/executor.hpp"
#include "replica/group.hpp"
#include "replica/verdict.hpp"

namespace manyworld::serving {

/// All calls but `watch` and `describe` belong to the thread that runs the replica.
class Lockstep {
 public:
  Lockstep(Group& group, Executor& executor) : group_(group), executor_(executor) {}

  /// On rank 0, as Executor::run. False if a rank was lost, so that the results mean nothing.
  bool lead(const Program& program, Turn& turn, std::vector<Progress>& results);
  /// On another rank: runs a turn, if one comes before `until`.
  void follow(const Program& program, TimePoint until);
  /// Drops all states and generators, after a loss.
  void reset();

  /// Frees a handler that waits for a message from a rank which has given up. No collective's
  /// failure reaches such a wait, so this ends their session.
  void watch();
  /// For a rank other than 0, which has no Schedule.
  void describe(ReplicaActivity& activity) const noexcept;

 private:
  using Roster = Group::Roster;

  /// A turn that this rank has run.
  struct Run {
    Roster roster{};
    std::vector<Id> jobs{};
    RankReport report{};
    /// Empty if the handler threw.
    std::optional<Union> comparison{};
  };

  bool lead_turn(const Roster& roster, const Program& program, Turn& turn,
                 std::vector<Progress>& results);
  /// The errors of the sends that failed.
  std::vector<Error> send_turn(const Roster& roster, const Turn& turn);
  bool fail_unsent(const Roster& roster, const Program& program, Turn& turn,
                   const std::vector<Error>& errors, std::vector<Progress>& results);
  void follow_turn(const Program& program, TimePoint until);
  Run execute(const Roster& roster, const Program& program, Turn& turn,
              std::vector<Progress>& results);
  void align_requests(Turn& turn);
  /// Once the comparison has ended. If the ranks do not agree, it closes the run's generator.
  bool concludes_well(const Program& program, Run& run);
  /// On rank 0, with `reports_mutex_` held. False if a rank was lost.
  bool collect_reports(const Roster& roster);

  Group& group_;
  Executor& executor_;
  /// What Request::cancelled reads, by job, while the job has a generator.
  std::unordered_map<Id, std::shared_ptr<std::atomic<bool>>> cancel_flags_;
  /// On another rank, what the last `follow` was waiting for.
  Work<Message> next_turn_;
  std::optional<Run> unfinished_;

  /// Odd while the handler runs.
  std::atomic<std::uint64_t> handler_edges_{0};
  std::atomic<std::size_t> conversations_{0};
  /// These belong to `watch`: `handler_edges_` when it last saw such a wait, and said so.
  std::uint64_t seen_waiting_ = 0;
  std::uint64_t told_stuck_ = 0;

  std::mutex reports_mutex_;
  /// On rank 0, by rank. Empty until they have been collected for this turn.
  std::vector<RankReport> reports_;
};

}  // namespace manyworld::serving
