// Scripts of sends and pauses, played to Burst.
#include "worlds/runtime/burst.hpp"

#include <gtest/gtest.h>

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

/// Writes whenever a send is not gathered, as a session does.
class Bursts : public testing::Test {
 protected:
  /// Returns how many were gathered.
  std::size_t send(std::size_t count, Duration gap, bool waits_for_each = false) {
    std::size_t gathered = 0;
    for (std::size_t i = 0; i < count; ++i) {
      const bool gathers = burst.gathers(true, now += gap);
      gathered += gathers ? 1 : 0;
      if (!gathers || waits_for_each) burst.released();
      burst.returned(now += 20us);
    }
    return gathered;
  }

  Burst burst;
  TimePoint now = TimePoint() + 1h;
};

TEST_F(Bursts, SendsWithPausesBetweenThemNeverWait) { EXPECT_EQ(send(100, 5us), 0U); }

TEST_F(Bursts, TheFirstFourGoAtOnceHoweverLongTheirWritesTake) {
  EXPECT_EQ(send(4, 1us), 0U);
  EXPECT_EQ(send(60, 1us), 60U);
  EXPECT_EQ(send(4, 1ms), 0U);
}

TEST_F(Bursts, ALargerSendEndsTheBurst) {
  send(10, 1us);
  EXPECT_FALSE(burst.gathers(false, now));
}

TEST_F(Bursts, OnlySoManyWaitTogether) {
  EXPECT_EQ(send(4 + Burst::max_gathered + 1, 1us), Burst::max_gathered);
  EXPECT_EQ(send(10, 1us), 10U);
}

TEST_F(Bursts, AProgramThatWaitsForEachSendIsSoonLeftAloneUntilItChangesItsWays) {
  EXPECT_LT(send(10'000, 1us, true), 20U);
  EXPECT_GT(send(10'000, 1us), 8'900U);
}

}  // namespace
}  // namespace manyworld::detail
