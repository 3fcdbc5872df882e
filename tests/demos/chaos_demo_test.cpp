// `multi_world --chaos` passes when all is well, and fails when it is sabotaged.
#include <csignal>
#include <iterator>
#include <sstream>

#include "chaos/payload.hpp"
#include "demo.hpp"

namespace manyworld::test {
namespace {

class ChaosDemo : public ::testing::Test {
 protected:
  [[nodiscard]] Words command(const Words& flags) const {
    return multi_world().on(port_) + Words{"--chaos", "--timeout", seconds(short_timeout)} + flags;
  }

  /// Takes rank 1 of world1 between the kill of its sender and the restart. Returns the leader.
  Peer take_over_world1(Demo& demo) {
    demo.await_text("All worlds are streaming");
    const World world = manager_.join({.name = "world1",
                                       .rank = 1,
                                       .size = 2,
                                       .address = port_.address(),
                                       .timeout = short_timeout});
    finish(world.wait_ready());
    return world.peer(0);
  }

 private:
  Port port_;
  WorldManager manager_{{.log_level = LogLevel::off}};
};

/// The cells of a world's row in the table.
Words row_of(const Demo& demo, const std::string& world) {
  for (const std::string& line : demo.lines()) {
    std::istringstream cells(line);
    if (line.starts_with(world + " ")) return {std::istream_iterator<std::string>(cells), {}};
  }
  give_up("the table has no row for " + world);
}

class ChaosDemoOn : public ChaosDemo, public ::testing::WithParamInterface<std::string> {};

TEST_P(ChaosDemoOn, KillsFreezesHealsAndPasses) {
  // The demo fails on a pause of half the timeout, so it needs twice the usual one.
  Demo demo(command({"--backend", GetParam(), "--duration", "1", "--worldsize", "4", "--bytes",
                     "100001", "--timeout", seconds(2 * short_timeout)}));
  ASSERT_EQ(demo.await_exit().code, 0);
  EXPECT_EQ(demo.count_text("PASSED"), 1U);
  EXPECT_EQ(demo.count_text("100001 B"), 1U);
  EXPECT_EQ(demo.count_text("streaming, by " + (GetParam() == "auto" ? "shm" : GetParam())), 1U);
  EXPECT_EQ(demo.count_text("aborted"), 2U);
  EXPECT_EQ(demo.count_text("reconnected"), 2U);
  EXPECT_EQ(demo.count_text("never"), 0U);

  for (const auto& [world, fault] :
       {std::pair{"world1", "kill"}, {"world2", "freeze"}, {"world3", "-"}}) {
    const Words row = row_of(demo, world);
    EXPECT_EQ(row.at(1), fault);
    EXPECT_GT(std::stoi(row.at(2)), 1) << "messages";
    EXPECT_EQ(row.at(3), "0") << "corrupt";
    EXPECT_EQ(row.at(4), "0") << "missing";
  }
  for (const int rank : {1, 2, 3}) EXPECT_EQ(state_of(demo.pid_of(rank)), 0);
}

INSTANTIATE_TEST_SUITE_P(Each, ChaosDemoOn, ::testing::ValuesIn(backends()),
                         [](const auto& each) { return each.param; });

TEST_F(ChaosDemo, PassesRandomFaults) {
  Demo demo(command({"--faults", "3", "--seed", "7", "--timeout", seconds(2 * short_timeout)}));
  ASSERT_EQ(demo.await_exit().code, 0);
  EXPECT_EQ(demo.count_text("--faults 3 --seed 7"), 1U);
  EXPECT_EQ(demo.count_text("Healed after"), 3U);
}

TEST_F(ChaosDemo, FailsWhenAHealthyWorldPauses) {
  Demo demo(command({"--duration", "1", "--worldsize", "4"}));
  demo.await_text("All worlds are streaming");
  const pid_t bystander = demo.pid_of(3);
  ::kill(bystander, SIGSTOP);
  EXPECT_EQ(demo.await_exit().code, 1);
  EXPECT_EQ(demo.count_text("FAILED: world3 paused for"), 1U);
  EXPECT_EQ(demo.count_text("FAILED: world3 lost a healthy sender"), 1U);
  EXPECT_EQ(demo.count_text("PASSED"), 0U);
}

TEST_F(ChaosDemo, FailsOnCorruptAndMissingMessagesAndOnASenderThatDoesNotHeal) {
  Demo demo(command({"--duration", seconds(4 * short_timeout)}));
  const Peer leader = take_over_world1(demo);

  const auto send = [&leader](std::uint64_t sequence, bool damaged) {
    const tools::Payload payload = tools::make_payload({.stream = 1, .sequence = sequence}, 64);
    if (damaged) payload.tensor.bytes()[17] ^= std::byte{1};
    finish(leader.send(payload.tensor, {.metadata = payload.metadata}));
  };
  send(0, false);
  send(1, true);
  send(4, false);
  // From here on this test is silent, and keeps the rank from the restarted sender.

  EXPECT_EQ(demo.await_exit().code, 1);
  EXPECT_EQ(demo.count("FAILED: world1 had 1 corrupt message"), 1U);
  EXPECT_EQ(demo.count("FAILED: world1 had 3 missing messages"), 1U) << "2, 3 and the last";
  EXPECT_EQ(demo.count("FAILED: world1 did not heal after the kill"), 1U);
}

TEST_F(ChaosDemo, CtrlCDuringTheFreezeLeavesNoProcessBehind) {
  Demo demo(command({"--duration", "0.2", "--timeout", seconds(long_timeout)}));
  const pid_t frozen = demo.pid_of(2);
  until([frozen] { return state_of(frozen) == 'T'; });
  demo.process().signal_group(SIGINT);
  EXPECT_EQ(demo.await_exit().signal, SIGINT);
  EXPECT_EQ(state_of(frozen), 0);
}

}  // namespace
}  // namespace manyworld::test
