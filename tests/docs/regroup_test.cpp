// The manual's regroup loop keeps the furthest state, whichever ranks are killed and replaced.
#include <csignal>
#include <map>

#include "process/child.hpp"
#include "support/fixture.hpp"

namespace manyworld::test {
namespace {

/// Three processes of regroup_rank.cpp, which have taken five steps and wait for their orders.
class Job {
 public:
  Job() {
    for (int rank = 0; rank < 3; ++rank) restart(rank);
    take_steps(0, 5);
  }

  tools::Child& operator[](int rank) { return ranks_.at(rank); }

  void restart(int rank, std::string_view first_order = "go\n") {
    ranks_.erase(rank);
    const std::vector<std::string> argv{MANYWORLD_REGROUP_RANK, port_.address(),
                                        std::to_string(rank)};
    ranks_.emplace(rank, tools::ChildOptions{.argv = argv}).first->second.write(first_order);
  }

  /// Every rank must come to each step from `first` to `last`, and is left waiting at `last`.
  void take_steps(int first, int last) {
    for (int step = first; step <= last; ++step) {
      for (auto& [rank, process] : ranks_) {
        ASSERT_EQ(process.read_line(patience), std::to_string(step)) << "rank " << rank;
      }
      if (step == last) return;
      for (auto& [rank, process] : ranks_) process.write("go\n");
    }
  }

 private:
  Port port_;
  std::map<int, tools::Child> ranks_;
};

class RegroupLoop : public ::testing::TestWithParam<int> {};

TEST_P(RegroupLoop, TakesTheStateOfTheSurvivorThatIsAStepAhead) {
  const int victim = GetParam();
  for (const int distance : {1, 2}) {
    const int behind = (victim + distance) % 3;
    const int ahead = 3 - victim - behind;
    Job job;
    for (int rank = 0; rank < 3; ++rank) job[rank].write(rank == behind ? "miss\n" : "go\n");
    ASSERT_EQ(job[ahead].read_line(patience), "6");
    ASSERT_EQ(job[victim].read_line(patience), "6");
    job.restart(victim);
    job[ahead].write("go\n");
    job.take_steps(6, 8);
  }
}

TEST_P(RegroupLoop, KeepsTheStateThroughASecondLossDuringTheHandOver) {
  const int victim = GetParam();
  for (int second = 0; second < 3; ++second) {
    SCOPED_TRACE("then rank " + std::to_string(second));
    Job job;
    const auto order_for = [&](int rank) { return rank == second ? "die\n" : "go\n"; };
    job.restart(victim, order_for(victim));
    for (int rank = 0; rank < 3; ++rank) {
      if (rank != victim) job[rank].write(order_for(rank));
    }
    ASSERT_EQ(job[second].wait_for(patience), tools::ExitStatus{.signal = SIGKILL});
    job.restart(second);
    job.take_steps(5, 7);
  }
}

INSTANTIATE_TEST_SUITE_P(Victim, RegroupLoop, ::testing::Values(0, 1, 2));

}  // namespace
}  // namespace manyworld::test
