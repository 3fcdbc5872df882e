// The dispatcher alone: scripts of one interleaving each. simulation/ plays seeded ones.
#include "dispatch/dispatcher.hpp"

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

TEST(Dispatcher, GivesAReaderAllOfTheIdleTimeoutFromItsLastRead) {
  Script script({.idle_timeout = 10s}, {11});
  script.submit(1, {.max_unread = 3});
  script.at(0s);
  for (std::uint64_t index = 0; index < 3; ++index) script.on_output(11, 1, index, 0);
  script.at(1s);
  script.on_read(1);
  EXPECT_EQ(script.after_pause(1090ms), "");
  EXPECT_EQ(script.at(11050ms), "");
  EXPECT_EQ(script.at(11200ms), "timeout 1");
}

TEST(Dispatcher, TimesEachCallThatMakesAGeneratorByItself) {
  Script script({.stages = 2,
                 .max_in_flight = 2,
                 .max_queued = 2,
                 .handler_timeout = 10s,
                 .max_generations = 2},
                {11, 21});
  for (const Id request : {1, 2}) script.submit(request, {.max_unread = 1});
  script.at(0s);
  for (const Id attempt : {1, 2}) script.on_report(11, attempt, Outcome::passed);
  script.on_started(21, 1);
  script.at(9s);
  script.on_started(21, 2);
  EXPECT_EQ(script.at(18s), "");
  EXPECT_EQ(script.at(20s), "timeout 2 evict 21");
}

TEST(Dispatcher, TimesEachCallThatMakesAGeneratorByItselfAtTheFirstStage) {
  Script script({.max_in_flight = 2, .max_queued = 2, .handler_timeout = 10s, .max_generations = 2},
                {11});
  for (const Id request : {1, 2}) script.submit(request, {.max_unread = 1});
  script.at(0s);
  script.on_busy(11, {1}, true);
  script.at(9s);
  script.on_busy(11, {2}, true);
  EXPECT_EQ(script.at(18s), "");
  script.on_busy(11, {2}, true);
  EXPECT_EQ(script.at(20s), "timeout 2 evict 11");
}

TEST(Dispatcher, EndsAGenerationThatCannotResumeWhileTheOtherReplicasAreOut) {
  Script script({.max_attempts = 3, .version_patience = 1s}, {});
  script.on_ready(11, {.version = "old", .resumable = true});
  script.submit(1, {.max_unread = 4, .max_delivered_bytes = 100});
  script.at(0s);
  script.on_output(11, 1, 0, 1);
  script.on_ready(12, {.version = "new", .resumable = true});
  script.submit(2, {.retry = false});
  EXPECT_EQ(script.at(0s), "run 2>12");
  script.on_unhealthy(12, 2, lost());
  script.on_lost(11, lost());
  EXPECT_EQ(script.at(0s), "peer_lost 2");
  EXPECT_EQ(script.at(2s), "peer_lost 1");
}

}  // namespace
}  // namespace manyworld::test
