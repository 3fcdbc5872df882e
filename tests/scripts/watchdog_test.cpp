// Scripts of silences, pauses and stalls, played to Liveness.
#include <gtest/gtest.h>

#include "watchdog/liveness.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;
using Health = Liveness::Health;

constexpr TimePoint start = TimePoint() + 1h;
constexpr Liveness::Limits usual{.timeout = 2s, .peer_timeout = 2s, .transfer_timeout = 10s};

/// Wakes only when asked to, as the watchdog does, while the peer's heartbeats keep coming.
int heartbeats_in(Duration span, const Liveness::Limits& limits) {
  Liveness liveness(limits, start);
  int count = 0;
  for (TimePoint now = start; now <= start + span; now = liveness.next_check(false)) {
    liveness.heard(now);
    count += liveness.take_heartbeat(now) ? 1 : 0;
  }
  return count;
}

/// How long a silence lasts until the peer is given up, when `look(silence, path, process_heard)`
/// fills in what the watchdog sees each time.
template <class F>
Duration silence_until_lost(F look) {
  Liveness liveness(usual, start);
  for (TimePoint now = start;; now = liveness.next_check(false)) {
    PathReport path;
    TimePoint process_heard = start;
    look(now - start, path, process_heard);
    if (liveness.overdue(now)) liveness.saw_path(path, process_heard, now);
    if (liveness.health(now, false) == Health::silent) return now - start;
    liveness.take_heartbeat(now);
  }
}

TEST(Liveness, AFrozenProcessIsLostInTimeThoughItsMachineAnswers) {
  EXPECT_EQ(silence_until_lost([](Duration, PathReport& path, TimePoint&) { path = {7, 3}; }), 2s);
}

TEST(Liveness, APartitionIsLostInTimeThoughPacketsAreMissing) {
  EXPECT_EQ(silence_until_lost([](Duration silence, PathReport& path, TimePoint&) {
              path = {7, static_cast<std::uint64_t>(silence / 1ms), true, silence};
            }),
            2s);
}

TEST(Liveness, PacketsThatCannotBeReadYetCountAsHeard) {
  EXPECT_EQ(silence_until_lost([](Duration silence, PathReport& path, TimePoint&) {
              path.packets_received = std::min<Duration>(silence, 30s) / 500ms;
            }),
            31500ms);
}

TEST(Liveness, APathThatLosesPacketsMaySayNothingForTheTransferTimeout) {
  EXPECT_EQ(
      silence_until_lost([](Duration, PathReport& path, TimePoint&) { path.has_hole = true; }),
      10s);
  EXPECT_EQ(silence_until_lost([](Duration silence, PathReport& path, TimePoint&) {
              path.retransmissions = silence < 1500ms ? 0 : 1;
            }),
            3500ms);
}

TEST(Liveness, AProcessThatIsHeardInAnotherWorldIsNotFrozenButItsConnectionCanBeDead) {
  EXPECT_EQ(
      silence_until_lost([](Duration silence, PathReport&, TimePoint& heard) { heard += silence; }),
      10s);
  EXPECT_EQ(silence_until_lost([](Duration silence, PathReport& path, TimePoint& heard) {
              heard += silence;
              path.unanswered_for = silence;
            }),
            4s);
}

TEST(Liveness, ATransferStallsOnlyOnceItsLinkMovesNothingEitherWay) {
  Liveness liveness(usual, start);
  const auto look = [&](Duration at, Liveness::LinkProgress progress) {
    liveness.heard(start + at);
    liveness.saw_link(progress, start + at);
    return liveness.health(start + at, true);
  };
  EXPECT_EQ(look(9s, {1, 5000}), Health::alive);
  EXPECT_EQ(look(15s, {1, 4000}), Health::alive);
  EXPECT_EQ(look(21s, {2, 4000}), Health::alive);
  EXPECT_EQ(look(25s, {2, 4000}), Health::stalled);
}

TEST(Liveness, SilenceForTheTimeoutIsAFreezeAndAnyFrameRestartsIt) {
  Liveness liveness(usual, start);
  EXPECT_EQ(liveness.health(start + 2s - 1ns, false), Health::alive);
  EXPECT_EQ(liveness.health(start + 2s, false), Health::silent);
  liveness.heard(start + 1s);
  EXPECT_EQ(liveness.health(start + 3s - 1ns, false), Health::alive);
  EXPECT_EQ(liveness.health(start + 3s, false), Health::silent);
  EXPECT_EQ(liveness.silence(start + 3s), 2s);
}

TEST(Liveness, ALaggingClockNeverShortensTheTimeout) {
  Liveness::Limits limits = usual;
  limits.clock_lag = 4ms;
  Liveness liveness(limits, start);
  liveness.heard(start - 3ms);
  EXPECT_EQ(liveness.silence(start), 0s);
  liveness.heard(start + 1s - 4ms);
  EXPECT_EQ(liveness.health(start + 3s - 1ns, false), Health::alive);
  EXPECT_EQ(liveness.health(start + 3s, false), Health::silent);
}

TEST(Liveness, APulseCountsFromItsOwnTimeAsFarAsThatCanBeTrue) {
  Liveness liveness(usual, start);
  liveness.looked(start + 100ms, start + 500ms);
  EXPECT_EQ(liveness.silence(start + 500ms), 400ms);
  liveness.looked(std::nullopt, start + 1s);
  EXPECT_EQ(liveness.silence(start + 1s), 900ms);
  // The peer's clock is in another time namespace.
  liveness.looked(TimePoint::min(), start + 1500ms);
  EXPECT_EQ(liveness.silence(start + 1500ms), 500ms);
  liveness.looked(TimePoint::max(), start + 2s);
  EXPECT_EQ(liveness.health(start + 4s - 1ns, false), Health::alive);
  EXPECT_EQ(liveness.health(start + 4s, false), Health::silent);
}

TEST(Liveness, SendsFourHeartbeatsPerTimeout) { EXPECT_EQ(heartbeats_in(20s, usual), 40); }

TEST(Liveness, HeartbeatsSatisfyTheShorterOfTheTwoTimeouts) {
  Liveness::Limits limits = usual;
  limits.peer_timeout = 200ms;
  EXPECT_EQ(heartbeats_in(2s, limits), 40);
  limits.peer_timeout = 1h;
  EXPECT_EQ(heartbeats_in(2s, limits), 4);
}

TEST(Liveness, ANonsensicalPeerTimeoutCannotMakeItSpin) {
  Liveness::Limits limits = usual;
  for (const Duration timeout : {Duration::zero(), Duration::min()}) {
    limits.peer_timeout = timeout;
    EXPECT_LE(heartbeats_in(1s, limits), 1000);
  }
}

TEST(Liveness, MissedHeartbeatsAreNotMadeUpFor) {
  Liveness liveness(usual, start);
  EXPECT_TRUE(liveness.take_heartbeat(start + 1min));
  EXPECT_FALSE(liveness.take_heartbeat(start + 1min));
}

TEST(Liveness, SessionsThatStartedApartShareTheirWakeUps) {
  EXPECT_EQ(Liveness(usual, start + 10ms).next_check(false),
            Liveness(usual, start + 320ms).next_check(false));
}

TEST(Liveness, AsksToBeCheckedTheMomentThatTheSilenceRunsOut) {
  Liveness liveness(usual, start);
  liveness.heard(start + 123ms);
  TimePoint now = start + 123ms;
  for (; liveness.health(now, false) == Health::alive; now = liveness.next_check(false)) {
    liveness.take_heartbeat(now);
  }
  EXPECT_EQ(now, start + 2123ms);
}

TEST(Liveness, ALateWatchdogCountsOnlyTheTimeThatItRan) {
  Liveness liveness(usual, start);
  // Due after half a second, it wakes a minute late.
  const TimePoint woke = start + 500ms + 1min;
  liveness.excuse(1min, woke);
  EXPECT_EQ(liveness.health(woke, true), Health::alive);
  EXPECT_EQ(liveness.health(woke + 1500ms - 1ns, true), Health::alive);
  EXPECT_EQ(liveness.health(woke + 1500ms, true), Health::silent);
}

TEST(Liveness, AnExcuseIsNoCreditForTheFuture) {
  Liveness liveness(usual, start);
  liveness.excuse(Duration::max(), start + 1s);
  EXPECT_EQ(liveness.health(start + 3s, false), Health::silent);
}

TEST(Liveness, ATransferStallsAlthoughHeartbeatsGoOn) {
  Liveness liveness(usual, start);
  liveness.transferred(start + 1100ms);
  TimePoint now = start + 1100ms;
  for (; now < start + 1min; now = liveness.next_check(true)) {
    liveness.heard(now);
    liveness.take_heartbeat(now);
    if (liveness.health(now, true) != Health::alive) break;
  }
  EXPECT_EQ(now, start + 11100ms);
  EXPECT_EQ(liveness.health(now, true), Health::stalled);
}

TEST(Liveness, LooksInOftenEnoughToSeeATransferThatStartsAndStalls) {
  const Liveness liveness({.timeout = 1h, .peer_timeout = 1h, .transfer_timeout = 50ms}, start);
  EXPECT_LE(liveness.next_check(false), start + 50ms);
}

TEST(Liveness, NeitherASlowTransferNorAnIdlePeerIsAFailure) {
  Liveness slow(usual, start);
  Liveness idle(usual, start);
  for (TimePoint now = start; now < start + 1h; now += 9s) {
    slow.heard(now);
    idle.heard(now);
    ASSERT_EQ(slow.health(now, true), Health::alive);
    ASSERT_EQ(idle.health(now, false), Health::alive);
    slow.transferred(now);
  }
}

TEST(Liveness, EndlessTimeoutsDoNotOverflow) {
  const Liveness liveness({Duration::max(), Duration::max(), Duration::max(), 4ms}, start);
  EXPECT_EQ(liveness.health(start + 100'000h, true), Health::alive);
  EXPECT_GT(liveness.next_check(true), start);
}

}  // namespace
}  // namespace manyworld::detail
