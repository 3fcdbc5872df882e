// What moves large payloads: folds, and the rousing of a sleeping waiter.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <thread>

#include "collective/fold.hpp"
#include "collective/reduction.hpp"
#include "core/operation.hpp"
#include "wire_peer.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

TEST(Fold, GivesTheBitsOfOneWholeCombineHoweverTheBytesAreSplit) {
  std::vector<double> first(40);
  std::vector<double> second(first.size());
  std::iota(first.begin(), first.end(), -7.3);
  std::iota(second.begin(), second.end(), 0.1);
  // Which zero is the minimum depends on the order of the ranks.
  first[3] = 0.0;
  second[3] = -0.0;
  const std::array by_rank{std::as_bytes(std::span(first)), std::as_bytes(std::span(second))};
  const std::size_t size = by_rank[0].size();
  for (const Reducer& reducer :
       {reducer_for(float64, ReduceOp::min), reducer_for(complex128, ReduceOp::average),
        reducer_for(int16, ReduceOp::sum)}) {
    std::vector<std::byte> expected(size);
    reducer.combine(expected.data(), std::array{by_rank[0].data(), by_rank[1].data()},
                    size / reducer.element_bytes, 2);
    for (const int rank : {0, 1}) {
      for (std::size_t step = 1; step < 40; ++step) {
        std::vector<std::byte> own(by_rank.at(rank).begin(), by_rank.at(rank).end());
        Fold fold(reducer, rank);
        for (std::size_t at = 0; at < size; at += step) {
          fold.take(&own[at], by_rank.at(1 - rank).subspan(at, std::min(step, size - at)));
        }
        ASSERT_TRUE(own == expected) << "rank " << rank << " in steps of " << step;
      }
    }
  }
}

/// Only a poll can end it, and only once its payload has begun to come.
class AwaitsPayload final : public OperationOf<void> {
 public:
  std::atomic<bool> sleeping{false};
  std::atomic<bool> payload_comes{false};

 private:
  Poll poll() override {
    if (!payload_comes) return Poll::idle;
    succeed();
    return Poll::progressed;
  }
  void mark_sleeping() override { sleeping = true; }
};

TEST(Rousing, ASleepingWaiterGoesBackToPollingButNobodyElseIsWilling) {
  // A thread that finds its core contended declines, so it may take several.
  bool woken = false;
  for (const TimePoint end = Clock::now() + patience; !woken && Clock::now() < end;) {
    auto* op = new AwaitsPayload;
    const Work<void> work(op);
    EXPECT_FALSE(work.wait_for(1ms));
    EXPECT_FALSE(op->wake_to_poll()) << "its waiter has gone";
    op->sleeping = false;

    const std::jthread waiter([&] { EXPECT_TRUE(work.wait_for(patience)); });
    while (!op->sleeping && Clock::now() < end) std::this_thread::yield();
    op->payload_comes = true;
    woken = op->wake_to_poll();
    if (!woken) op->succeed();
  }
  EXPECT_TRUE(woken);
}

}  // namespace
}  // namespace manyworld::detail
