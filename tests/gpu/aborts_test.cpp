// Aborting NCCL communicators harms no healthy session, and pause_gpu keeps NCCL off a capture.
#include <future>
#include <thread>

#include "gpu/suite.hpp"

namespace manyworld::test {
namespace {

/// So many stopped communicators are freed although NCCL is busy.
constexpr int most_parked = 8;
/// Longer than a stopped communicator must be parked.
constexpr auto ripening = 700ms;

class GpuAborts : public GpuTest {
 protected:
  /// A world with `peer`, whose NCCL channel has connected.
  World connected_world(DrivenProcess& peer, const std::string& name) {
    const WorldOptions shared = gpu_options(Backend::nccl, name);
    World world = join_here(shared);
    admit(peer, shared, world);
    talk(world, peer);
    return world;
  }

  static Work<Message> start_transfer(const World& world, DrivenProcess& peer, int number,
                                      std::size_t bytes) {
    peer.run("use", world.name());
    peer.post(0, number, bytes);
    return world.recv(1);
  }
};

TEST_F(GpuAborts, TwoProcessesThatOweEachOtherALaunchDoNotDeadlockWhileBothAbort) {
  REQUIRE_DOUBLE();
  DrivenProcess peer = start_process();
  const World left = connected_world(peer, "left");
  const World right = connected_world(peer, "right");
  std::vector<World> doomed;
  doomed.reserve(most_parked);
  for (int i = 0; i < most_parked; ++i) {
    doomed.push_back(connected_world(peer, "doomed" + std::to_string(i)));
  }
  const auto await_both = [&](const char* gauge, int here, int there) {
    until([&] { return read_double(gauge) == here && peer.run("gauge", gauge) == there; });
  };

  set_double("nccl_budget", 0);
  peer.run("set", "nccl_budget", 0);
  Work<Message> cut_off = start_transfer(doomed[0], peer, 1, large);
  await_both("nccl_kernels", 1, 1);
  // The peer owes the launch for `left`, which is over its budget, and this side that for `right`.
  peer.run("set", "launch_budget", large);
  Work<Message> on_left = start_transfer(left, peer, 2, 2 * large);
  await_both("nccl_kernels", 2, 1);
  set_double("launch_budget", 0);
  Work<Message> on_right = start_transfer(right, peer, 3, large);
  await_both("nccl_kernels", 2, 2);

  for (const World& world : doomed) world.evict(1).value();
  EXPECT_TRUE(is(failure(cut_off), Errc::peer_lost));
  await_both("nccl_kernels", 1, 1);
  std::this_thread::sleep_for(ripening);  // Gives a wrongly early free the time to begin.
  EXPECT_EQ(read_double("pending_frees") + peer.run("gauge", "pending_frees"), 0);
  for (const char* budget : {"launch_budget", "nccl_budget"}) {
    set_double(budget, -1);
    peer.run("set", budget, -1);
  }
  EXPECT_EQ(number_on_gpu(on_left), 2);
  EXPECT_EQ(number_on_gpu(on_right), 3);
  await_both("communicators", 2, 2);
}

TEST_F(GpuAborts, StoppedCommunicatorsAreFreedUnderSteadyTraffic) {
  REQUIRE_DOUBLE();
  DrivenProcess peer = start_process();
  const World busy = connected_world(peer, "busy");
  DrivenProcess victim = start_process();
  std::vector<World> doomed;
  doomed.reserve(most_parked);
  for (int i = 0; i < most_parked; ++i) {
    doomed.push_back(connected_world(victim, "doomed" + std::to_string(i)));
  }
  const Tensor buffer = numbered_on_gpu(0);
  victim.kill();
  // Each of them is stopped, or freed already.
  until([] { return read_double("communicators") - read_double("stopped_communicators") == 1; });
  until([&] {
    peer.post(0, 1, large);
    finish(busy.recv_into(buffer, 1));
    return read_double("communicators") <= most_parked;
  });
  EXPECT_EQ(status_of(busy, 1).counters.losses, 0U);
}

}  // namespace
}  // namespace manyworld::test
