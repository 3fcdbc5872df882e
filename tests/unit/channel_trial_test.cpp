// When a channel that may not work is tried, used and given up.
#include "channel/channel_trial.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

constexpr TimePoint trial_start{1h};

ChannelTrial started_trial() {
  ChannelTrial trial;
  trial.start(trial_start);
  return trial;
}

TEST(ChannelTrial, PassesOnlyOnceBothSidesHaveConnected) {
  ChannelTrial here_first = started_trial();
  here_first.on_connected();
  EXPECT_FALSE(here_first.passed());
  EXPECT_TRUE(here_first.on_peer_connected());
  EXPECT_TRUE(here_first.passed());

  ChannelTrial peer_first = started_trial();
  EXPECT_TRUE(peer_first.on_peer_connected());
  EXPECT_FALSE(peer_first.passed());
  peer_first.on_connected();
  EXPECT_TRUE(peer_first.passed());
}

TEST(ChannelTrial, OnlyASideThatHasNotConnectedMayGiveUp) {
  const TimePoint limit = trial_start + ChannelTrial::connect_limit;
  EXPECT_FALSE(ChannelTrial().overdue(limit));
  ChannelTrial trial = started_trial();
  EXPECT_FALSE(trial.overdue(limit - 1ms));
  EXPECT_TRUE(trial.overdue(limit));
  trial.on_connected();
  EXPECT_FALSE(trial.overdue(limit));
  EXPECT_TRUE(trial.peer_may_give_up());
  trial.on_peer_connected();
  EXPECT_FALSE(trial.peer_may_give_up());
}

TEST(ChannelTrial, ThePeerConnectsOnceInEachAttemptThatHasStarted) {
  ChannelTrial trial = started_trial();
  EXPECT_TRUE(trial.on_peer_connected());
  EXPECT_FALSE(trial.on_peer_connected());
  trial.fail("no route", trial_start);
  EXPECT_FALSE(trial.on_peer_connected());
  trial.start(trial_start + 1s);
  trial.on_connected();
  EXPECT_FALSE(trial.passed());
}

TEST(ChannelTrial, ThePausesGrowAndTheAttemptsEnd) {
  ChannelTrial trial;
  TimePoint now = trial_start;
  for (const Duration pause : std::vector<Duration>{1s, 8s, 64s, 512s, 4096s}) {
    EXPECT_TRUE(trial.may_start(now));
    EXPECT_EQ(trial.fail("no route", now), pause);
    now += pause;
    EXPECT_FALSE(trial.may_start(now - 1ms));
  }
  EXPECT_FALSE(trial.fail("no route", now));
  trial.on_peer_started();
  EXPECT_FALSE(trial.may_start(now + 1000h));
  EXPECT_FALSE(trial.peer_may_give_up());
}

TEST(ChannelTrial, APauseEndsWhenThePeerStarts) {
  ChannelTrial trial = started_trial();
  trial.fail("no route", trial_start);
  trial.on_peer_started();
  EXPECT_TRUE(trial.may_start(trial_start));
}

}  // namespace
}  // namespace manyworld::detail
