// Ranks 0 and 1 share a machine whose address changes, and rank 2 must find them again.
#include <fcntl.h>
#include <sched.h>

#include <future>

#include "chaos/network.hpp"
#include "process/child.hpp"
#include "support/fixture.hpp"
#include "support/names.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

using tools::Network;

class MovedMachine : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const auto why_not = network_.create(2)) GTEST_SKIP() << *why_not;
    names_.set("leader.test", {Network::address(0)});
  }

  void move_and_heal(WorldOptions options) {
    options.name = "test";
    options.size = 3;
    options.timeout = short_timeout;
    std::vector<World> ranks;
    ranks.reserve(static_cast<std::size_t>(options.size));
    for (int rank = 0; rank < options.size; ++rank)
      ranks.push_back(join_on(rank / 2, options, rank));
    for (const World& world : ranks) finish(world.wait_ready());
    const Peer neighbour = ranks[0].peer(1);
    const std::array old{ranks[2].peer(0), ranks[2].peer(1)};

    const std::string moved = Network::address(8);
    change_address("delete", Network::address(0));
    change_address("add", moved);
    names_.set("leader.test", {moved});
    for (const int rank : {0, 1}) {
      await_peer(ranks[2], rank, old.at(static_cast<std::size_t>(rank)));
      EXPECT_TRUE(contains(status_of(ranks[2], rank).address, moved));
    }
    EXPECT_TRUE(neighbour.connected());
  }

  [[nodiscard]] std::string lookup() const { return "file://" + directory_.path() + "/hosts"; }

 private:
  /// The manager's threads stay in the host's network namespace.
  World join_on(int host, const WorldOptions& options, int rank) {
    const auto join = [&] {
      const std::string path = "/run/netns/" + Network::on(host).back();
      const tools::Descriptor space(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
      if (::setns(space.get(), CLONE_NEWNET) != 0) give_up("cannot enter " + path);
      return managers_.emplace_back().join(options, rank);
    };
    return std::async(std::launch::async, join).get();
  }

  static void change_address(const std::string& verb, const std::string& address) {
    tools::Child ip({.argv = {"ip", "-n", Network::on(0).back(), "address", verb, address + "/24",
                              "dev", "eth0"}});
    if (!ip.wait_for(patience).value_or(tools::ExitStatus{}).success()) give_up("ip failed");
  }

  Variable token_{"MANYWORLD_TOKEN", "a secret"};
  Names names_;
  Network network_;
  TemporaryDirectory directory_;
  std::list<TestManager> managers_;
};

TEST_F(MovedMachine, IsFoundByItsName) { move_and_heal({.address = "leader.test:7000"}); }

TEST_F(MovedMachine, IsFoundThroughALookup) { move_and_heal({.lookup = lookup()}); }

TEST_F(MovedMachine, IsFoundOnItsNamedInterface) {
  move_and_heal({.lookup = lookup(), .network_interface = "eth0"});
}

}  // namespace
}  // namespace manyworld::test
