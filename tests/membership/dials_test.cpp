// What dials cost while nothing answers, and that a slow handshake is never taken for a loss.
#include <gtest/gtest.h>
#include <sys/socket.h>

#include <future>
#include <thread>

#include "../unit/wire_fixture.hpp"
#include "link/dialer.hpp"
#include "worlds/membership/dial_queue.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

using Dials = Wire;

TEST(DialQueue, ProbesTenTimesASecondAtFirstAndLaterAtLeastOnce) {
  EXPECT_EQ(DialQueue::probe_interval(3ms), 3ms);
  EXPECT_EQ(DialQueue::probe_interval(1s), 100ms);
  EXPECT_EQ(DialQueue::probe_interval(10s), 100ms);
  EXPECT_EQ(DialQueue::probe_interval(50s), 500ms);
  EXPECT_EQ(DialQueue::probe_interval(24h), 1s);
}

TEST(DialQueue, DialsThatHangHoldTheRestUpOnlyForAWhile) {
  const auto loop =
      std::make_shared<ControlLoop>([](const std::string& what) { ADD_FAILURE() << what; });
  const auto queues = std::make_shared<DialQueue::ByAddress>();
  std::vector<std::shared_ptr<DialQueue::Turn>> turns;
  std::promise<void> last_started;
  loop->post([&] {
    const auto queue = DialQueue::of(queues, "here", loop);
    while (turns.size() < DialQueue::max_under_way) {
      EXPECT_TRUE(turns.emplace_back(queue->ask(false, [] {}))->has_come());
    }
    turns.push_back(queue->ask(false, [&] {
      turns.clear();
      last_started.set_value();
    }));
    EXPECT_FALSE(turns.back()->has_come());
    EXPECT_TRUE(DialQueue::of(queues, "elsewhere", loop)->ask(false, [] {})->has_come());
  });
  EXPECT_EQ(last_started.get_future().wait_for(patience), std::future_status::ready);
  loop->stop();
  EXPECT_TRUE(queues->empty());
}

TEST_F(Dials, WorldsThatWaitForOneAddressShareAProbeAndAllFindTheHost) {
  constexpr int count = 50;
  WireListener mute;
  const std::string address = mute.address();
  std::vector<World> worlds;
  worlds.reserve(count);
  for (int i = 0; i < count; ++i)
    worlds.push_back(manager.join(options_for(std::to_string(i), 1, 2, address)));

  // Alone, each would dial seven times in its first 100 ms.
  int dials = 0;
  for (const TimePoint end = deadline_after(400ms); Clock::now() < end; ++dials) {
    mute.accept().hang_up();
  }
  EXPECT_LT(dials, 3 * count);

  mute.stop();
  other_manager.accept({"*", 2, address, options_for("", 0, 2)});
  for (const World& world : worlds) EXPECT_TRUE(outcome(world.wait_ready()));
}

TEST_F(Dials, ADialerThatHasConfirmedWaitsLongerThanItsTimeout) {
  const WireListener host;
  WorldOptions options = options_for("tested", 1, 2, host.address());
  options.timeout = 400ms;
  const World world = manager.join(options);
  const WirePeer peer = host.accept();
  peer.invite();
  peer.say(Welcome{.incarnation = first_run, .timeout = long_timeout});
  peer.hear<Confirm>();
  std::this_thread::sleep_for(*options.timeout + 50ms);  // The host is slow.
  peer.say(Admit{});
  until([&] { return world.status().peers[0].counters.sessions == 1; });
}

TEST_F(Dials, ADialerThatHasGivenUpAfterItsConfirmIsNotAdmitted) {
  const World world = manager.join(hosting());
  const WirePeer peer = WirePeer::greet(world.address(), hello_to(world, 1, first_run));
  peer.hear<Welcome>();
  // So that the confirm and the end of the stream arrive together.
  ByteWriter out;
  encode_packet(out, Confirm{});
  ASSERT_GT(send(peer.descriptor(), out.bytes().data(), out.size(), MSG_MORE), 0);
  shutdown(peer.descriptor(), SHUT_WR);
  peer.await_hang_up();
  EXPECT_EQ(world.status().peers[0].counters.sessions, 0U);
}

TEST(Dial, AStepThatThrowsEndsTheAttempt) {
  const WireListener host;
  const auto loop =
      std::make_shared<ControlLoop>([](const std::string& what) { ADD_FAILURE() << what; });
  const auto resolver = std::make_shared<Resolver>(loop);
  std::promise<std::string> failure;
  DialPlan plan;
  plan.target = {.address = parse_address(host.address(), "address"), .timeout = long_timeout};
  plan.on_answered = [] { throw std::runtime_error("a fault"); };
  plan.on_failed = [&](const Refusal& refusal) { failure.set_value(refusal.text); };
  std::shared_ptr<Exchange> attempt;
  loop->post([&] { attempt = dial(*loop, *resolver, plan); });
  const WirePeer peer = host.accept();
  peer.hear<Opening>();
  peer.say(Invitation{});
  peer.await_hang_up();
  EXPECT_EQ(failure.get_future().get(), "a fault");
  loop->stop();
}

TEST_F(Dials, OnlyTheHolderOfARankCanMoveIt) {
  const World world = manager.join(hosting(3));
  const WirePeer holder = WirePeer::join(world, 1, first_run);
  for (const std::uint64_t run : {second_run, first_run}) {
    Hello hello = hello_to(world, 1, run);
    hello.has_moved = true;
    EXPECT_EQ(WirePeer::greet(world.address(), hello).hear<Refusal>().code,
              run == first_run ? RefusalCode::move_noted : RefusalCode::not_yet);
  }
  EXPECT_TRUE(world.peer(1).connected());
}

}  // namespace
}  // namespace manyworld::detail
