// Strangers at the port of a real member that waits for its peer.
#include <arpa/inet.h>

#include <fstream>
#include <sstream>

#include "strangers.hpp"
#include "support/driven_process.hpp"

namespace manyworld::test {
namespace {

/// The IPv4 address of each port that listens in this network namespace.
std::map<int, std::string> listening_ports() {
  std::map<int, std::string> ports;
  std::ifstream table("/proc/thread-self/net/tcp");
  for (std::string line; std::getline(table, line);) {
    std::string index;
    std::string local;
    std::string remote;
    std::string state;
    std::istringstream(line) >> index >> local >> remote >> state;
    if (state != "0A") continue;
    const in_addr host{static_cast<in_addr_t>(std::stoul(local.substr(0, 8), nullptr, 16))};
    ports[std::stoi(local.substr(9), nullptr, 16)] = ::inet_ntoa(host);
  }
  return ports;
}

/// The members reach each other at an outward address. The peer is frozen to keep the port open.
class GlooPorts : public PrivateNetworkTest {
 protected:
  void form_with_peer() {
    WorldOptions shared = options();
    shared.backend = Backend::gloo;
    shared.inline_limit = 0;
    shared.address = outward_host + shared.address.substr(shared.address.rfind(':'));
    world = join(shared, 0);
    peer = std::make_unique<DrivenProcess>(shared, 1);
    peer->wait_ready();
    finish(world.wait_ready());
    known_ = listening_ports();
  }

  /// Waits for a new port, which must be on loopback, and sends strangers to it.
  std::vector<Socket> pester_new_port() {
    std::map<int, std::string> ports;
    until([&] {
      ports = listening_ports();
      std::erase_if(ports, [&](const auto& port) { return known_.contains(port.first); });
      return !ports.empty();
    });
    EXPECT_EQ(ports.size(), 1U);
    EXPECT_EQ(ports.begin()->second, "127.0.0.1");
    return send_strangers(ports.begin()->first);
  }

  void await_port_closed() {
    until([&] { return listening_ports() == known_; });
  }

  World world;
  std::unique_ptr<DrivenProcess> peer;

 private:
  std::map<int, std::string> known_;
};

TEST_F(GlooPorts, StrangersDoNotDisturbAMessage) {
  form_with_peer();
  peer->freeze();
  Work<void> send = world.send(numbered(7, large), 1);
  const std::vector<Socket> strangers = pester_new_port();
  peer->thaw();
  EXPECT_EQ(peer->receive(0), 7);
  finish(send);
  await_port_closed();
  EXPECT_EQ(status_of(world, 1).counters.bytes.at(Route::gloo).sent, large);
}

TEST_F(GlooPorts, StrangersDoNotDisturbACollective) {
  constexpr std::int64_t count = 1000;
  form_with_peer();
  // With an epoch open, the peer's call says at once that it has entered.
  peer->run("regroup");
  finish(world.regroup());
  peer->run("finish");
  peer->run("post_sum", 2, count);
  peer->freeze();
  const Tensor tensor = Tensor::full({count}, 3.0F);
  Work<void> sum = world.all_reduce(tensor);
  const std::vector<Socket> strangers = pester_new_port();
  peer->thaw();
  EXPECT_EQ(peer->run("summed"), 5);
  finish(sum);
  EXPECT_EQ(std::ranges::count(tensor.values<float>(), 5.0F), count);
  await_port_closed();
}

TEST_F(GlooPorts, APeerThatDiesAmongStrangersIsLostAndThePortCloses) {
  form_with_peer();
  peer->freeze();
  Work<void> send = world.send(numbered(7, large), 1);
  const std::vector<Socket> strangers = pester_new_port();
  peer->kill();
  EXPECT_TRUE(is(failure(send), Errc::peer_lost));
  until([&] { return strangers.back().hung_up(); });
}

}  // namespace
}  // namespace manyworld::test
