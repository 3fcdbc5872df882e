// Both demos on every backend through kills, freezes, restarts and a partition.
#include <array>
#include <memory>
#include <tuple>

#include "chaos/network.hpp"
#include "demo.hpp"

namespace manyworld::test {
namespace {

using tools::Network;

/// Enough messages in a row to show that a stream still flows, and is not merely draining.
constexpr int several = 5;

using Case = std::tuple<const Program*, std::string>;

/// A leader and two senders, each started by hand as a user would on three machines.
class DemoFaults : public ::testing::TestWithParam<Case> {
 protected:
  [[nodiscard]] static const Program& program() { return *std::get<0>(GetParam()); }
  Demo& rank(int number) { return *ranks_.at(static_cast<std::size_t>(number)); }
  Demo& leader() { return rank(0); }

  std::optional<std::string> use_namespaces() {
    in_namespaces_ = true;
    return network_.create(static_cast<int>(ranks_.size()));
  }

  void start(int number) {
    Words command = program().on(port_) + as_rank(number) +
                    Words{"--worldsize", "3",    "--backend", std::get<1>(GetParam()),
                          "--interval",  "0.01", "--timeout", seconds(timeout_)};
    if (in_namespaces_) {
      command = Network::on(number) + Words{"env", "MANYWORLD_TOKEN=a secret"} + command +
                Words{"--addr", Network::address(0)};
    }
    ranks_.at(static_cast<std::size_t>(number)) = std::make_unique<Demo>(command);
  }

  void start_all(Duration timeout) {
    timeout_ = timeout;
    for (const int number : {2, 0, 1}) start(number);
    expect_both_senders(0);
  }

  void expect_both_senders(Demo::Mark from) {
    for (const int sender : {1, 2}) leader().await(program().received(sender), from, several);
  }

  /// The leader reports the loss of `victim`, and goes on receiving from the other sender.
  Demo::Mark expect_loss(int victim, Demo::Mark from) {
    const Demo::Mark lost = leader().await(program().aborted(victim, victim), from);
    return leader().await(program().received(3 - victim), lost, several);
  }

  void expect_return(int victim, Demo::Mark from) {
    expect_both_senders(leader().await(program().reconnected(victim, victim), from));
  }

  void expect_losses(std::size_t of_first, std::size_t of_second) {
    EXPECT_EQ(leader().count(program().aborted(1, 1)), of_first);
    EXPECT_EQ(leader().count(program().reconnected(1, 1)), of_first);
    EXPECT_EQ(leader().count(program().aborted(2, 2)), of_second);
    EXPECT_EQ(leader().count(program().reconnected(2, 2)), of_second);
  }

  void kill_and_restart(int victim) {
    const Demo::Mark before = leader().mark();
    rank(victim).process().kill();
    const Demo::Mark lost = expect_loss(victim, before);
    start(victim);
    expect_return(victim, lost);
  }

  /// Returns the frozen process.
  std::unique_ptr<Demo> freeze_and_replace(int victim) {
    const Demo::Mark before = leader().mark();
    std::unique_ptr<Demo> frozen = std::move(ranks_.at(static_cast<std::size_t>(victim)));
    frozen->process().freeze();
    const Demo::Mark lost = expect_loss(victim, before);
    start(victim);
    expect_return(victim, lost);
    return frozen;
  }

  void restart_leader() {
    const std::array before{rank(1).mark(), rank(2).mark()};
    leader().process().kill();
    const std::array lost{rank(1).await(program().aborted(0, 1), before[0]),
                          rank(2).await(program().aborted(0, 2), before[1])};
    start(0);
    expect_both_senders(0);
    rank(1).await(program().sent(1), rank(1).await(program().reconnected(0, 1), lost[0]));
    rank(2).await(program().sent(2), rank(2).await(program().reconnected(0, 2), lost[1]));
  }

 private:
  Port port_;
  Network network_;
  bool in_namespaces_ = false;
  Duration timeout_{};
  std::array<std::unique_ptr<Demo>, 3> ranks_;
};

TEST_P(DemoFaults, AKilledSenderIsReportedOnceAndItsRestartIsReceived) {
  start_all(long_timeout);
  kill_and_restart(1);
  kill_and_restart(2);
  kill_and_restart(1);
  expect_losses(2, 1);
  EXPECT_EQ(rank(2).count_text("connection is aborted"), 0U) << "a sender minds only its leader";
}

TEST_P(DemoFaults, AFrozenSenderHoldsNobodyUpEvenBeforeItIsNoticed) {
  start_all(long_timeout);
  rank(1).process().freeze();
  const Demo::Mark meanwhile = leader().await(program().received(2), leader().mark(), 2 * several);
  rank(1).process().thaw();
  expect_both_senders(meanwhile);
  expect_losses(0, 0);
}

TEST_P(DemoFaults, AFrozenSenderIsReplacedAndToldSoWhenItWakes) {
  start_all(short_timeout);
  const std::unique_ptr<Demo> frozen = freeze_and_replace(1);

  frozen->process().thaw();
  EXPECT_EQ(frozen->await_exit().code, 1);
  EXPECT_NE(frozen->await_text("error: ").find("replaced"), std::string::npos);
  expect_both_senders(leader().mark());
  expect_losses(1, 0);
}

TEST_P(DemoFaults, SendersOutliveRestartsOfTheLeader) {
  start_all(long_timeout);
  restart_leader();
  restart_leader();
  EXPECT_EQ(rank(1).count(program().aborted(0, 1)), 2U);
  EXPECT_EQ(rank(2).count(program().aborted(0, 2)), 2U);
}

TEST_P(DemoFaults, BetweenNamespacesAndThroughAPartition) {
  if (const std::optional<std::string> obstacle = use_namespaces()) {
    GTEST_SKIP() << "network namespaces need root and iproute2: " << *obstacle;
  }
  start_all(short_timeout);

  const Demo::Mark before = leader().mark();
  Network::cut(1);
  const Demo::Mark lost = expect_loss(1, before);
  const Demo::Mark alone = rank(1).await(program().aborted(0, 1));
  Network::heal(1);
  expect_return(1, lost);
  rank(1).await(program().reconnected(0, 1), alone);

  kill_and_restart(1);
  freeze_and_replace(2);
  expect_losses(2, 1);
  restart_leader();
}

INSTANTIATE_TEST_SUITE_P(Each, DemoFaults,
                         ::testing::Combine(::testing::Values(&single_world(), &multi_world()),
                                            ::testing::ValuesIn(backends())),
                         [](const ::testing::TestParamInfo<Case>& each) {
                           return std::get<0>(each.param)->name + "_" + std::get<1>(each.param);
                         });

}  // namespace
}  // namespace manyworld::test
