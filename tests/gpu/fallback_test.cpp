// The backend `auto` stages GPU tensors until NCCL has connected, and for as long as it cannot.
#include <cstdlib>

#include "gpu/suite.hpp"

namespace manyworld::test {
namespace {

class NcclFallback : public GpuTest {
 protected:
  void SetUp() override {
    REQUIRE_DOUBLE();
    GpuTest::SetUp();
  }

  /// Options with no shared memory, as between two machines.
  WorldOptions between_machines(Backend backend = Backend::automatic) {
    WorldOptions result = gpu_options(backend, "apart" + std::to_string(++worlds_));
    result.shared_memory = false;
    return result;
  }

  /// The other rank of `world`, on GPU 1, with one of the double's settings changed.
  DrivenProcess peer_with(const char* setting, int value, WorldOptions shared,
                          const World& world) const {
    DrivenProcess process;
    process.run("set", setting, value);
    shared.device = cuda(1);
    admit(process, shared, world);
    return process;
  }

  static PeerStatus other(const World& world) { return status_of(world, other_rank(world)); }
  static RouteBytes on_nccl(const World& world) { return other(world).counters.bytes[Route::nccl]; }
  [[nodiscard]] std::size_t warnings(std::string_view text) const {
    return managers().front().warnings(text);
  }

 private:
  int worlds_ = 0;
};

TEST_F(NcclFallback, MessagesAreStagedWhileNcclConnectsAndKeepTheirOrderAcrossTheSwitch) {
  // NCCL hangs in its init, in its first launch, or in its first kernel.
  for (const char* budget : {"init_budget", "connect_budget", "nccl_budget"}) {
    SCOPED_TRACE(budget);
    const WorldOptions shared = between_machines();
    const World world = join_here(shared);
    DrivenProcess peer = peer_with(budget, 0, shared, world);
    talk(world, peer);
    until([&] { return peer.run("gauge", "held") > 0; });
    talk(world, peer);
    EXPECT_TRUE(carried_by(world, Route::tcp));
    EXPECT_FALSE(other(world).channels_connected);
    EXPECT_TRUE(contains(other(world).gpu_route_reason, "until it has connected"));

    std::vector<Work<void>> sends;
    const auto post_each_way = [&](int first) {
      for (const std::size_t bytes : {large, small}) {
        sends.push_back(world.send(numbered_on_gpu(first, bytes), 1));
        peer.post(0, first++, bytes);
      }
    };
    post_each_way(0);
    peer.run("set", budget, -1);
    peer.run("await_channels");
    until([&] { return other(world).channels_connected; });
    post_each_way(2);
    for (int number = 0; number < 4; ++number) {
      EXPECT_EQ(number_on_gpu(world.recv(1)), number);
      EXPECT_EQ(peer.receive(0), number);
    }
    for (Work<void>& send : sends) finish(send);
    EXPECT_EQ(on_nccl(world).sent, large + small);
    EXPECT_EQ(on_nccl(world).received, large + small);
    EXPECT_EQ(other(world).counters.losses, 0);
  }
}

TEST_F(NcclFallback, AReplacementDeliversBeforeItsNcclHasConnected) {
  WorldOptions shared = between_machines();
  shared.connect_early = true;
  const World world = join_here(shared);
  for (const int init_budget : {-1, 0, 0}) {
    DrivenProcess peer = peer_with("init_budget", init_budget, shared, world);
    if (init_budget != 0) until([&] { return other(world).channels_connected; });
    Work<Message> pending = world.recv(1, {.tag = 1});
    talk(world, peer);
    EXPECT_EQ(other(world).channels_connected, init_budget != 0);
    peer.kill();
    EXPECT_TRUE(is(failure(pending), Errc::peer_lost));
  }
}

TEST_F(NcclFallback, AnNcclThatCannotConnectCostsNoSessionAndIsTriedAgainLater) {
  for (const int rank : {0, 1}) {
    const WorldOptions shared = between_machines();
    const World world = join_here(shared, rank);
    DrivenProcess peer = peer_with("nccl_unreachable", 1, shared, world);
    const std::size_t warned = warnings("No route to host");
    talk(world, peer);
    until([&] { return !other(world).gpu_route; });
    EXPECT_TRUE(carried_by(world, Route::tcp));
    EXPECT_TRUE(other(world).channels_connected);
    EXPECT_TRUE(contains(other(world).gpu_route_reason, "No route to host"));
    until([&] { return warnings("No route to host") > warned; });
    until([&] { return peer.run("gauge", "communicators") == 0; });

    peer.run("set", "nccl_unreachable", 0);
    until([&] {
      Work<void> send = world.send(numbered_on_gpu(3, small), other_rank(world));
      EXPECT_EQ(peer.receive(rank), 3);
      finish(send);
      return on_nccl(world).sent > 0;
    });
    EXPECT_EQ(other(world).gpu_route, Route::nccl);
    EXPECT_EQ(other(world).counters.losses, 0);
  }
}

TEST_F(NcclFallback, AnNcclThatHangsIsGivenUp) {
  if (std::getenv("MANYWORLD_TEST_FULL") == nullptr) GTEST_SKIP() << "it takes half a minute";
  const WorldOptions shared = between_machines();
  const World world = join_here(shared);
  DrivenProcess peer = peer_with("nccl_budget", 0, shared, world);
  talk(world, peer);
  EXPECT_FALSE(world.recv(1, {.timeout = 30s}).wait());
  until([&] { return !other(world).gpu_route; });
  EXPECT_TRUE(contains(other(world).gpu_route_reason, "did not connect in 30"));
  talk(world, peer);
  EXPECT_TRUE(carried_by(world, Route::tcp));
  EXPECT_EQ(other(world).counters.losses, 0);
}

TEST_F(NcclFallback, TheBackendNcclStagesNothing) {
  const WorldOptions shared = between_machines(Backend::nccl);
  const World world = join_here(shared);
  DrivenProcess peer = peer_with("nccl_unreachable", 1, shared, world);
  EXPECT_TRUE(is(failure(world.send(numbered_on_gpu(1, small), 1)), Errc::peer_lost));
  EXPECT_EQ(other(world).counters.messages_sent, 0);
}

TEST_F(NcclFallback, ACollectiveThatNcclCannotConnectIsStagedAndSoAreOthersUntilARankIsReplaced) {
  for (const char* fault : {"nccl_unreachable", "nccl_connect_fails"}) {
    SCOPED_TRACE(fault);
    const WorldOptions shared = between_machines();
    const World world = join_here(shared);
    const auto expect_sum = [&](DrivenProcess& peer) {
      const Tensor tensor = Tensor::full({1000}, 1.0F).to(gpu);
      peer.run("post_sum", 2, 1000);
      finish(world.all_reduce(tensor));
      EXPECT_TRUE(same_values(tensor.to(cpu), Tensor::full({1000}, 3.0F)));
      EXPECT_EQ(peer.run("summed"), 3);
    };
    DrivenProcess peer = peer_with(fault, 1, shared, world);
    for (int i = 0; i < 2; ++i) expect_sum(peer);
    EXPECT_EQ(on_nccl(world).sent, 0);

    const Peer old = world.peer(1);
    peer.kill();
    await_end(old);
    peer = peer_with(fault, 0, shared, world);
    peer.run("regroup");
    finish(world.regroup());
    expect_sum(peer);
    EXPECT_GT(on_nccl(world).sent, 0);
  }
  EXPECT_EQ(warnings("No route to host"), 1U);
  EXPECT_EQ(warnings("ibv_modify_qp"), 1U);
}

}  // namespace
}  // namespace manyworld::test
