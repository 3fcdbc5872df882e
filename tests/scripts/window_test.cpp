// How a distant peer's window grows, and how sessions share a manager's budget.
#include <gtest/gtest.h>

#include <deque>

#include "core/memory_budget.hpp"
#include "protocol/window_sizer.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t one_mib = std::size_t{1} << 20U;

TEST(WindowSizer, ALocalPeersWindowNeverGrows) {
  WindowSizer sizer;
  sizer.expect_any();
  sizer.expect(one_mib);
  sizer.on_starved(one_mib, one_mib);
  EXPECT_FALSE(sizer.has_wish());
}

TEST(WindowSizer, ItMakesRoomForSeveralMessagesUnlessOneIsBeyondItsLimit) {
  WindowSizer sizer;
  sizer.start(64 * one_mib);
  sizer.expect(65 * one_mib);
  EXPECT_FALSE(sizer.has_wish());
  sizer.expect(4 * one_mib);
  EXPECT_EQ(sizer.take_wish(), 16 * one_mib);
  sizer.on_resized(16 * one_mib);
  sizer.expect(4 * one_mib);
  EXPECT_FALSE(sizer.has_wish());
  sizer.expect(40 * one_mib);
  EXPECT_EQ(sizer.take_wish(), 64 * one_mib);
}

TEST(WindowSizer, ItDoublesOnceForEachWindowThatTheSenderUsesUp) {
  WindowSizer sizer;
  sizer.start(64 * one_mib);
  sizer.on_starved(3 * one_mib, 3 * one_mib);
  EXPECT_EQ(sizer.take_wish(), 6 * one_mib);
  sizer.on_resized(6 * one_mib);
  sizer.on_starved(5 * one_mib, 7 * one_mib);
  EXPECT_FALSE(sizer.has_wish());
  sizer.on_starved(10 * one_mib, 7 * one_mib);
  EXPECT_EQ(sizer.take_wish(), 14 * one_mib);
}

TEST(MemoryBudget, OneSessionGetsHalfAndLeavesRoomForTheNext) {
  MemoryBudget budget(100);
  {
    BudgetClaim first(budget);
    BudgetClaim second(budget);
    while (first.try_to_fetch(1)) {
    }
    EXPECT_EQ(budget.claimed(), 50U);
    EXPECT_FALSE(second.try_to_fetch(51));
    EXPECT_TRUE(second.try_to_fetch(50));
    first.settle(10, 0);
    EXPECT_EQ(budget.unclaimed(), 40U);
  }
  EXPECT_EQ(budget.claimed(), 0U);
}

TEST(MemoryBudget, WindowsTakeAtMostHalfAndBecomeEqual) {
  MemoryBudget budget(1800);
  std::deque<BudgetClaim> claims;
  std::vector<std::size_t> windows(8);
  for (std::size_t& share : windows) share = claims.emplace_back(budget).grow_window(10'000);
  EXPECT_LE(budget.claimed(), 900U);
  EXPECT_GT(windows.front(), 10 * windows.back());
  ASSERT_TRUE(claims.front().windows_are_scarce());
  for (int review = 0; review < 20; ++review) {
    for (std::size_t i = 0; i < claims.size(); ++i) {
      claims[i].settle(0, claims[i].fair_window());
      windows[i] = claims[i].grow_window(10'000);
    }
  }
  for (const std::size_t share : windows) EXPECT_NEAR(static_cast<double>(share), 100, 3);
}

}  // namespace
}  // namespace manyworld::detail
