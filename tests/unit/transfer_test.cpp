// What moves large payloads: the ring's copies, folds, and the rousing of a sleeping waiter.
#include <gtest/gtest.h>

#include <algorithm>
#include <atomic>
#include <numeric>
#include <thread>

#include "collective/fold.hpp"
#include "collective/reduction.hpp"
#include "core/operation.hpp"
#include "link/ring_copy.hpp"
#include "wire_peer.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

TEST(RingCopy, CopiesExactlyItsBytesAtAnyAlignment) {
  std::vector<unsigned char> source(2048);
  for (std::size_t i = 0; i < source.size(); ++i)
    source[i] = static_cast<unsigned char>(1 + i % 251);
  for (const Stores stores : {Stores::cached, Stores::streaming}) {
    for (const std::size_t size : {0, 1, 511, 512, 577, 1900}) {
      for (std::size_t offset = 0; offset <= 64; ++offset) {
        std::vector<unsigned char> target(source.size());
        std::vector<unsigned char> expected = target;
        std::memcpy(&expected[offset], &source[offset % 7], size);
        copy_lines(reinterpret_cast<std::byte*>(&target[offset]),
                   reinterpret_cast<const std::byte*>(&source[offset % 7]), size, stores);
        ASSERT_TRUE(target == expected) << size << " at " << offset;
      }
    }
  }
}

/// Writes a period's records, and returns how many of them streamed.
unsigned streamed_in_a_period(StoreChoice& choice, Duration cached, Duration streaming) {
  unsigned count = 0;
  for (unsigned i = 0; i < StoreChoice::period; ++i) {
    const StoreChoice::Pick pick = choice.next();
    count += pick.stores == Stores::streaming ? 1 : 0;
    if (pick.timed) choice.took(pick.stores == Stores::cached ? cached : streaming);
  }
  return count;
}

TEST(RingCopy, StreamsOnlyWhileCachedStoresAreFarSlower) {
  StoreChoice choice;
  EXPECT_EQ(streamed_in_a_period(choice, 1ms, 1us), 1U) << "one interrupt changes nothing";
  EXPECT_EQ(streamed_in_a_period(choice, 3us, 2us), 1U);
  for (int i = 0; i < 3; ++i) streamed_in_a_period(choice, 6us, 1us);
  EXPECT_EQ(streamed_in_a_period(choice, 6us, 1ms), StoreChoice::period - 1);
  streamed_in_a_period(choice, 1us, 1us);
  EXPECT_EQ(streamed_in_a_period(choice, 1us, 1us), 1U);
}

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
  std::atomic<bool> attended{false};
  std::atomic<bool> payload_comes{false};

 private:
  Poll poll() override {
    if (!payload_comes) return Poll::idle;
    succeed();
    return Poll::progressed;
  }
  void attend() override { attended = true; }
};

TEST(Rousing, ASleepingWaiterGoesBackToPollingButNobodyElseIsWilling) {
  // A thread that finds its core contended declines, so it may take several.
  bool roused = false;
  for (const TimePoint end = Clock::now() + patience; !roused && Clock::now() < end;) {
    auto* op = new AwaitsPayload;
    const Work<void> work(op);
    EXPECT_FALSE(work.wait_for(1ms));
    EXPECT_FALSE(op->rouse()) << "its waiter has gone";
    op->attended = false;

    const std::jthread waiter([&] { EXPECT_TRUE(work.wait_for(patience)); });
    while (!op->attended && Clock::now() < end) std::this_thread::yield();
    op->payload_comes = true;
    roused = op->rouse();
    if (!roused) op->succeed();
  }
  EXPECT_TRUE(roused);
}

}  // namespace
}  // namespace manyworld::detail
