// The dispatcher alone: scripts of one interleaving, and seeded fleets with slow news.
#include "dispatch/dispatcher.hpp"

#include <deque>
#include <functional>
#include <random>

#include "support/fixture.hpp"

namespace manyworld::test {
namespace {

using serving::Dispatcher;
using serving::Id;
using Kind = serving::Action::Kind;
using Outcome = Dispatcher::Outcome;

Error lost() { return {.code = Errc::peer_lost, .cause = "lost"}; }

/// Replica 21 is the first of stage 1. Attempts are numbered from 1.
class Script : public Dispatcher {
 public:
  Script(const serving::DispatchSettings& settings, const std::vector<Id>& fleet)
      : Dispatcher(settings) {
    for (const Id id : fleet) on_ready(id, {id / 10 - 1});
    for (const Id from : fleet) {
      for (const Id to : fleet) on_linked(from, to);
    }
    at(0s);
  }

  void submit_all(Id first, Id last) {
    for (Id request = first; request <= last; ++request) submit(request, {});
  }

  /// The actions that decide something, of a leader that has been running until `time`.
  std::string at(Duration time) {
    std::string text = after_pause(now_);
    while (now_ < time) {
      const std::string more = after_pause(std::min(time, alarm().time_since_epoch()));
      text += (text.empty() || more.empty() ? "" : " ") + more;
    }
    return text;
  }

  /// The same for one that has not run since the last call.
  std::string after_pause(Duration time) {
    now_ = time;
    std::vector<serving::Action> actions;
    take_actions(serving::TimePoint(time), actions);
    std::string text;
    for (const serving::Action& action : actions) {
      if (action.kind == Kind::drop) drops_[action.replica].push_back(action.id);
      if (action.kind == Kind::run) text += " run " + std::to_string(action.request);
      for (const Id id : action.route) text += ">" + std::to_string(id);
      if (action.kind == Kind::evict) text += " evict " + std::to_string(action.replica);
      if (action.kind == Kind::dismiss) text += " dismiss " + std::to_string(action.replica);
      if (action.kind != Kind::fail) continue;
      text +=
          " " + std::string(to_string(action.error.code)) + " " + std::to_string(action.request);
    }
    return text.empty() ? text : text.substr(1);
  }

  void answer_drops(Id replica) {
    for (const Id id : std::exchange(drops_[replica], {})) on_report(replica, id, Outcome::dropped);
  }

 private:
  std::map<Id, std::vector<Id>> drops_;
  Duration now_{};
};

TEST(Dispatcher, FillsTheLeastLoadedReplicaUpToItsLimit) {
  Script script({.max_in_flight = 2, .max_queued = 6}, {11, 12});
  script.submit_all(1, 7);
  EXPECT_EQ(script.at(0s), "queue_full 7 run 1>11 run 2>12 run 3>11 run 4>12");
  EXPECT_EQ(script.on_report(12, 2, Outcome::answered), 2);
  EXPECT_EQ(script.at(0s), "run 5>12");
}

TEST(Dispatcher, RetriesSuspectsAloneAndFailsOnlyTheOneThatKeepsKilling) {
  Script script({.max_in_flight = 2, .max_queued = 9, .max_attempts = 2}, {11});
  script.submit_all(1, 3);
  EXPECT_EQ(script.at(0s), "run 1>11 run 2>11");
  script.on_lost(11, lost());
  script.on_ready(12, {});
  EXPECT_EQ(script.at(0s), "run 1>12");
  EXPECT_EQ(script.on_report(12, 3, Outcome::answered), 1);
  EXPECT_EQ(script.at(0s), "run 2>12");
  script.on_lost(12, lost());
  script.on_ready(13, {});
  EXPECT_EQ(script.at(0s), "too_many_attempts 2 run 3>13");
}

TEST(Dispatcher, DoesNotFailRequestsThatWereLostTogether) {
  Script script({.max_in_flight = 2, .max_queued = 9, .max_attempts = 1}, {11});
  script.submit_all(1, 2);
  script.at(0s);
  script.on_lost(11, lost());
  EXPECT_EQ(script.at(0s), "");
  EXPECT_EQ(script.requests().counts().at("").waiting, 2);
}

TEST(Dispatcher, SpendsNoLastAttemptOnAReplicaThatDiedWithTheOthers) {
  Script script({.max_attempts = 3}, {11, 12, 13, 14});
  script.submit_all(1, 1);
  EXPECT_EQ(script.at(0s), "run 1>11");
  script.on_lost(11, lost());
  EXPECT_EQ(script.at(0s), "run 1>12");
  script.on_lost(12, lost());
  EXPECT_EQ(script.at(0s), "");
  script.answer_drops(14);
  EXPECT_EQ(script.at(0s), "run 1>14");
  script.on_lost(13, lost());
  EXPECT_EQ(script.on_report(14, 3, Outcome::answered), 1);
}

TEST(Dispatcher, RetriesWhatALostSenderMayNotHaveDeliveredAndDropsTheDuplicate) {
  Script script({.stages = 2, .max_in_flight = 2}, {11, 12, 21});
  script.submit_all(1, 1);
  EXPECT_EQ(script.at(0s), "run 1>11>21");
  script.on_report(11, 1, Outcome::passed);
  script.on_lost(11, lost());
  EXPECT_EQ(script.at(0s), "run 1>12>21");
  EXPECT_EQ(script.on_report(21, 1, Outcome::answered), 0);
  EXPECT_EQ(script.on_report(21, 2, Outcome::answered), 1);
}

TEST(Dispatcher, KeepsADrainingReplicaUntilWhatItSentHasArrived) {
  Script script({.stages = 2}, {11, 21});
  script.submit_all(1, 1);
  script.at(0s);
  script.on_draining(11);
  script.on_report(11, 1, Outcome::passed);
  script.submit_all(2, 2);
  EXPECT_EQ(script.at(0s), "");
  script.on_report(21, 1, Outcome::answered);
  EXPECT_EQ(script.at(0s), "dismiss 11");
}

TEST(Dispatcher, EvictsTheStuckReplicaAndNotTheOneThatItHoldsUp) {
  Script script(
      {.stages = 2, .max_in_flight = 2, .max_queued = 2, .max_attempts = 3, .handler_timeout = 10s},
      {11, 21});
  script.submit_all(1, 2);
  script.at(5s);
  script.on_report(11, 1, Outcome::passed);
  script.on_started(21, 1);
  EXPECT_EQ(script.at(14s), "");
  EXPECT_EQ(script.at(16s), "timeout 1 evict 21");
}

TEST(Dispatcher, BlamesNoReplicaForTheTimeThatTheJobWasPaused) {
  for (const Duration pause : {3s, 9s, 30s}) {
    Script script({.max_attempts = 3, .handler_timeout = 10s}, {11});
    script.submit_all(1, 1);
    script.at(2s);
    EXPECT_EQ(script.after_pause(2s + pause), "");
    EXPECT_EQ(script.at(9500ms + pause), "");
    EXPECT_EQ(script.at(10500ms + pause), "timeout 1 evict 11");
  }
}

TEST(Dispatcher, FailsARequestThatOverrunsAndSuspectsNoneBehindIt) {
  Script script({.max_in_flight = 3, .max_queued = 3, .handler_timeout = 10s}, {11});
  script.submit_all(1, 3);
  script.at(0s);
  script.on_ready(12, {});
  EXPECT_EQ(script.at(11s), "timeout 1 evict 11 run 2>12 run 3>12");
}

TEST(Dispatcher, BlamesTheRequestThatALaterStageBeganWhateverTheOrderOfTheirIds) {
  Script script({.stages = 2, .max_in_flight = 2, .max_queued = 2, .handler_timeout = 10s},
                {11, 12, 21});
  script.submit_all(1, 2);
  EXPECT_EQ(script.at(0s), "run 1>11>21 run 2>12>21");
  script.on_report(11, 1, Outcome::passed);
  script.on_report(12, 2, Outcome::passed);
  script.on_started(21, 2);
  EXPECT_EQ(script.at(11s), "timeout 2 evict 21");
  EXPECT_EQ(script.requests().counts().at("").waiting, 1);
}

TEST(Dispatcher, ExtendsTheHandlersTimeoutOnlyWhileTheLongRequestRuns) {
  Script script({.max_in_flight = 3, .max_queued = 3, .handler_timeout = 10s}, {11});
  script.submit(1, {.timeout = 100s});
  script.submit(2, {.timeout = 1s});
  script.submit(3, {.timeout = 100s});
  script.at(0s);
  EXPECT_EQ(script.at(99s), "");
  script.on_report(11, 1, Outcome::answered);
  EXPECT_EQ(script.at(108s), "");
  EXPECT_EQ(script.at(110s), "timeout 2 evict 11");
}

TEST(Dispatcher, KeepsASenderThatALongRequestHoldsUp) {
  Script script({.stages = 2, .max_in_flight = 2, .max_queued = 2, .handler_timeout = 10s},
                {11, 21});
  script.submit(1, {.timeout = 100s});
  script.submit(2, {});
  script.at(0s);
  script.on_report(11, 1, Outcome::passed);
  script.on_started(21, 1);
  EXPECT_EQ(script.at(99s), "");
  EXPECT_EQ(script.at(101s), "timeout 1 evict 21");
}

/// Replicas whose every message, and every death, takes its own time to arrive.
class Fleet {
 public:
  static constexpr Id requests = 60;
  static constexpr Id poison = 7;
  static constexpr int max_attempts = 3;

  explicit Fleet(unsigned seed)
      : random_(seed),
        stages_(1 + seed % 3),
        faulty_(seed % 2 == 0),
        leader_({stages_, 1 + seed % 4, requests, faulty_ ? 1000 : max_attempts}) {
    for (std::size_t i = 0; i < 2 * stages_; ++i) add(i % stages_);
  }

  void run() {
    for (Id request = 1; request <= requests; ++request) leader_.submit(request, {});
    for (int step = 0; advance(); ++step) {
      ASSERT_LT(step, 100'000);
      if (step < 600 && random_() % 25 == 0) disturb();
    }
    for (Id request = 1; request <= requests; ++request) {
      ASSERT_EQ(endings_[request], 1) << "request " << request;
    }
    for (const auto& [id, replica] : leader_.fleet().replicas()) {
      ASSERT_TRUE(replica.load == 0 && replica.holding == 0 && !replica.draining);
    }
    if (!faulty_) {
      ASSERT_EQ(failed_, std::set<Id>{poison});
      ASSERT_LE(poisoned_, max_attempts);
    } else {
      ASSERT_EQ(failed_, std::set<Id>{});
    }
  }

 private:
  static constexpr Id leader = 0;

  void post(Id from, Id to, std::function<void()> arrival) {
    wires_[{from, to}].push_back([this, to, arrival = std::move(arrival)] {
      if (to == leader || alive_.contains(to)) arrival();
    });
  }

  void add(std::size_t stage) {
    const Id id = ++last_replica_;
    alive_[id] = stage;
    post(id, leader, [=, this] { leader_.on_ready(id, {stage}); });
  }

  void kill(Id id) {
    add(alive_.extract(id).mapped());
    // What it has sent to the next stage may be lost with it.
    std::erase_if(wires_, [&](auto& wire) { return wire.first.first == id && wire.first.second; });
    post(id, leader, [=, this] { leader_.on_lost(id, lost()); });
    for (const auto& [other, stage] : alive_) {
      post(other, leader, [=, this, from = other] { leader_.on_unlinked(from, id, lost()); });
    }
  }

  Id any_replica() {
    return std::next(alive_.begin(), static_cast<int>(random_() % alive_.size()))->first;
  }

  void disturb() {
    const Id id = any_replica();
    const Id other = any_replica();
    const auto choice = faulty_ ? random_() % 4 : 0;
    if (choice == 0) {
      add(alive_.at(id));
      post(id, leader, [=, this] { leader_.on_draining(id); });
    } else if (choice == 1) {
      kill(id);
    } else if (choice == 2) {
      wires_.erase({id, other});
      post(id, leader, [=, this] { leader_.on_unlinked(id, other, lost()); });
      post(id, leader, [=, this] { leader_.on_linked(id, other); });
      cut_at_[{id, other}] = last_attempt_;
    } else if (const Id request = 1 + random_() % requests; endings_[request] == 0) {
      leader_.cancel(request);
      ++endings_[request];
    }
  }

  void report(Id replica, Id attempt, Outcome outcome) {
    post(replica, leader, [=, this] {
      if (const Id request = leader_.on_report(replica, attempt, outcome)) ++endings_[request];
    });
  }

  void handle(const serving::Action& run, std::size_t stage) {
    const Id id = run.route[stage];
    if (dropped_.contains({id, run.id})) return;
    const bool last = stage + 1 == stages_;
    if (!faulty_ && run.request == poison && last) {
      ++poisoned_;
      return kill(id);
    }
    // An attempt that began before its link was cut is as good as lost on it.
    if (!last && run.id > cut_at_[{id, run.route[stage + 1]}]) {
      post(id, run.route[stage + 1], [=, this] { handle(run, stage + 1); });
    }
    report(id, run.id, last ? Outcome::answered : Outcome::passed);
  }

  void perform(const serving::Action& action) {
    const Id to = action.replica;
    if (action.kind == Kind::run) {
      last_attempt_ = action.id;
      post(leader, to, [=, this] { handle(action, 0); });
    } else if (action.kind == Kind::link) {
      post(to, leader, [=, this] { leader_.on_linked(to, action.id); });
    } else if (action.kind == Kind::drop) {
      post(leader, to, [=, this] {
        dropped_.emplace(to, action.id);
        report(to, action.id, Outcome::dropped);
      });
    } else if (action.kind == Kind::dismiss) {
      alive_.erase(to);
      std::erase_if(wires_, [&](const auto& wire) { return wire.first.first == to; });
    } else if (action.kind == Kind::fail) {
      ++endings_[action.request];
      failed_.insert(action.request);
    }
  }

  /// Delivers the next message of one wire.
  bool advance() {
    std::vector<serving::Action> actions;
    leader_.take_actions({}, actions);
    for (const serving::Action& action : actions) perform(action);
    if (wires_.empty()) return false;
    const auto wire = std::next(wires_.begin(), static_cast<int>(random_() % wires_.size()));
    const std::function<void()> arrival = std::move(wire->second.front());
    wire->second.pop_front();
    if (wire->second.empty()) wires_.erase(wire);
    arrival();
    return true;
  }

  std::mt19937 random_;
  std::size_t stages_;
  /// With kills, cuts and cancels. Otherwise only with drains and the poison.
  bool faulty_;
  Dispatcher leader_;
  std::map<Id, std::size_t> alive_;
  std::map<std::pair<Id, Id>, std::deque<std::function<void()>>> wires_;
  std::map<std::pair<Id, Id>, Id> cut_at_;
  std::set<std::pair<Id, Id>> dropped_;
  std::map<Id, int> endings_;
  std::set<Id> failed_;
  int poisoned_ = 0;
  Id last_replica_ = 0;
  Id last_attempt_ = 0;
};

TEST(Dispatcher, EndsEveryRequestOnceWhateverTheOrderOfTheNews) {
  for (unsigned seed = 0; seed < 120; ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    ASSERT_NO_FATAL_FAILURE(Fleet(seed).run());
  }
}

}  // namespace
}  // namespace manyworld::test
