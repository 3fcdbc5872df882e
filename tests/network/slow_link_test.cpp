// The slow link itself delays, limits and loses as it is told to.
#include <stdexcept>

#include "network/two_hosts.hpp"

namespace manyworld::test {
namespace {

using tools::DelayLine;

const DelayLine::Time start = DelayLine::Time() + 1h;
/// It takes 1 ms at 10 Mbit/s.
const tools::Packet packet{.wire_bytes = 1250};

TEST(DelayLine, APacketWaitsItsTurnAndThenTravelsHalfARoundTrip) {
  DelayLine line({.round_trip = 20ms, .megabits_per_second = 10});
  line.push(packet, start);
  line.push(packet, start);
  line.push(packet, start + 5ms);
  for (const Duration arrival : {11ms, 12ms, 16ms}) {
    EXPECT_EQ(line.next_arrival(), start + arrival);
    EXPECT_FALSE(line.pop(start + arrival - 1ns));
    EXPECT_TRUE(line.pop(start + arrival));
  }
  EXPECT_EQ(line.next_arrival(), DelayLine::Time::max());
}

TEST(DelayLine, AFullQueueDrops) {
  DelayLine line({.megabits_per_second = 10, .queue = 3ms});
  for (int i = 0; i < 10; ++i) line.push(packet, start);
  EXPECT_EQ(line.counts().overflowed, 6U);
  line.push(packet, start + 1ms);
  EXPECT_EQ(line.counts().overflowed, 6U);
}

TEST(DelayLine, TheSeedDecidesWhichPacketsAreLost) {
  const auto lost_with = [](std::uint64_t seed) {
    DelayLine line({.loss = 0.01, .seed = seed});
    std::vector<int> lost;
    for (int i = 0; i < 20'000; ++i) {
      line.push(packet, start + i * 1s);
      if (!line.pop(start + i * 1s + 1ms)) lost.push_back(i);
    }
    return lost;
  };
  const std::vector<int> lost = lost_with(1);
  EXPECT_NEAR(static_cast<double>(lost.size()), 200, 50);
  EXPECT_EQ(lost, lost_with(1));
  EXPECT_NE(lost, lost_with(2));
}

TEST(DelayLine, RefusesAShapeOutOfRange) {
  EXPECT_THROW(DelayLine({.megabits_per_second = 0}), std::invalid_argument);
  EXPECT_THROW(DelayLine({.loss = 1.5}), std::invalid_argument);
  EXPECT_THROW(DelayLine({.round_trip = -1ms}), std::invalid_argument);
}

using SlowLink = TwoHosts;

// A busy machine only makes this take longer.
TEST_F(SlowLink, IsNoFasterThanItsShape) {
  connect({.round_trip = 20ms, .megabits_per_second = 100});
  const auto [host, member] = form_pair(options());
  const Tensor payload = numbered(1, 1'250'000);
  const auto began = std::chrono::steady_clock::now();
  const Work<void> send = member.send(payload, 0);
  const Message message = finish(host.recv(1));
  EXPECT_GE(std::chrono::steady_clock::now() - began, 110ms);
  EXPECT_EQ(number_in(message), 1);
}

TEST_F(SlowLink, MessagesAreWholeThoughPacketsAreLost) {
  connect({.round_trip = 2ms, .megabits_per_second = 100, .loss = 0.01, .seed = 1});
  const auto [host, member] = form_pair(options());
  talk(host, member);
  EXPECT_GT(link().counts_from(0).lost, 0U);
  EXPECT_GT(link().counts_from(1).lost, 0U);
}

}  // namespace
}  // namespace manyworld::test
