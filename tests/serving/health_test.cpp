// Broken replicas and bad requests, on the dispatcher alone with simulated time and clients.
#include <deque>
#include <random>

#include "dispatch/dispatcher.hpp"
#include "support/fixture.hpp"

namespace manyworld::test {
namespace {

/// Sixteen clients ask four replicas in a loop. A good request takes 50 ms, and a failure 0.1 ms.
class Traffic {
 public:
  using Id = serving::Id;

  Traffic() {
    for (Id id = 1; id <= 4; ++id) leader_.on_ready(id, {});
  }

  /// Returns how many of the good ones failed.
  int ask(int requests, double share_of_bad = 0) {
    int good_failed = 0;
    for (int submitted = 0, ended = 0; ended < requests;) {
      for (; submitted < requests && submitted - ended < 16; ++submitted) {
        if (std::bernoulli_distribution(share_of_bad)(random_)) bad_.insert(last_request_ + 1);
        leader_.submit(++last_request_, {.retry = retry});
      }
      start_work();
      if (running_.empty() || leader_.alarm() < running_.begin()->first) {
        now_ = leader_.alarm();
        continue;
      }
      now_ = running_.begin()->first;
      const Run run = running_.extract(running_.begin()).mapped();
      const Id request = leader_.on_report(run.replica, run.attempt, run.outcome);
      ended += request != 0 ? 1 : 0;
      good_failed += request != 0 && run.outcome == Outcome::failed && !bad_.contains(request);
      for (Id id = 1; id <= 4; ++id) {
        if (is_out(id)) ever_out.insert(id);
      }
    }
    return good_failed;
  }

  [[nodiscard]] const serving::KnownReplica& replica(Id id) const {
    return leader_.fleet().replicas().at(id);
  }
  [[nodiscard]] bool is_out(Id id) const { return leader_.fleet().is_out(replica(id)); }
  [[nodiscard]] Duration elapsed() const { return now_.time_since_epoch(); }

  std::set<Id> broken;
  bool retry = true;
  std::set<Id> ever_out;

 private:
  using Outcome = serving::Dispatcher::Outcome;
  using Action = serving::Action;

  struct Run {
    Id replica;
    Id attempt;
    Outcome outcome;
  };

  void start_work() {
    std::vector<Action> actions;
    leader_.take_actions(now_, actions);
    for (const Action& action : actions) {
      if (action.kind != Action::Kind::run) continue;
      const bool fails = broken.contains(action.replica) || bad_.contains(action.request);
      serving::TimePoint& free_at = free_at_[action.replica];
      free_at = std::max(free_at, now_) + (fails ? 100us : 50'000us);
      running_.emplace(free_at,
                       Run{action.replica, action.id, fails ? Outcome::failed : Outcome::answered});
    }
  }

  serving::Dispatcher leader_{{.max_in_flight = 4, .max_queued = 1024, .max_attempts = 3}};
  std::mt19937 random_{1};
  serving::TimePoint now_{};
  Id last_request_ = 0;
  std::set<Id> bad_;
  std::map<Id, serving::TimePoint> free_at_;
  std::multimap<serving::TimePoint, Run> running_;
};

TEST(Health, ABrokenReplicaIsTakenOutProbedWithBackoffAndTakenBack) {
  Traffic traffic;
  traffic.broken = {1};
  EXPECT_LE(traffic.ask(400), 16);
  EXPECT_TRUE(traffic.is_out(1));
  EXPECT_EQ(traffic.replica(1).served, 0);

  // About a minute, in which the probes cost no caller anything.
  const std::uint64_t failed = traffic.replica(1).failed;
  EXPECT_EQ(traffic.ask(4000), 0);
  EXPECT_GE(traffic.replica(1).failed - failed, 2);
  EXPECT_LE(traffic.replica(1).failed - failed, 6);

  traffic.broken = {};
  EXPECT_EQ(traffic.ask(4000), 0);
  EXPECT_FALSE(traffic.is_out(1));
  EXPECT_GT(traffic.replica(1).served, 600);
}

TEST(Health, AProbeThatMayNotBeRetriedFails) {
  Traffic traffic;
  traffic.broken = {1};
  traffic.retry = false;
  const int failed = traffic.ask(1000);
  EXPECT_EQ(failed, traffic.replica(1).failed);
  EXPECT_LE(failed, 24);
}

TEST(Health, BrokenReplicasDoNotExcuseEachOther) {
  Traffic traffic;
  traffic.broken = {1, 2, 3};
  EXPECT_LE(traffic.ask(400), 48);
  EXPECT_EQ(traffic.ever_out, traffic.broken);
}

TEST(Health, SomeBadRequestsDoNotHideABrokenReplica) {
  Traffic traffic;
  traffic.broken = {1};
  EXPECT_LE(traffic.ask(4000, 0.1), 80);
}

TEST(Health, AFloodOfBadRequestsTakesOutNoReplicaAndSlowsNoneDown) {
  for (const double share : {0.3, 0.5, 0.7, 0.9, 0.99, 1.0}) {
    SCOPED_TRACE(share);
    Traffic traffic;
    traffic.ask(100);
    EXPECT_EQ(traffic.ask(4000, share), 0);
    EXPECT_EQ(traffic.ever_out, std::set<Traffic::Id>{});

    // 400 requests take four replicas 5 s, and three 6.7 s.
    const Duration before = traffic.elapsed();
    EXPECT_EQ(traffic.ask(400), 0);
    EXPECT_LT(traffic.elapsed() - before, 5300ms);
  }
}

TEST(Health, IfEveryReplicaIsBrokenRequestsFailAndDoNotWait) {
  Traffic traffic;
  traffic.broken = {1, 2, 3, 4};
  EXPECT_EQ(traffic.ask(400), 400);
  EXPECT_LT(traffic.elapsed(), 20ms);
}

}  // namespace
}  // namespace manyworld::test
