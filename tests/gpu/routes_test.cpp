// Which route GPU tensors take, and when its channel connects.
#include "gpu/suite.hpp"

namespace manyworld::test {
namespace {

class GpuChoice : public GpuTest {
 protected:
  /// Forms a world in which `peer` has `device`, talks, and proves the route from the counters.
  /// Returns the reason that `status()` gives.
  std::string expect_route(WorldOptions shared, DrivenProcess peer, Device device,
                           std::optional<Route> route) {
    shared.connect_early = true;
    const World world = join_here(shared);
    shared.device = device;
    peer.join(shared, 1);
    peer.wait_ready();
    peer.run("await_channels");
    until([&] { return status_of(world, 1).channels_connected; });
    talk(world, peer);
    const PeerStatus status = status_of(world, 1);
    EXPECT_EQ(status.gpu_route, route);
    EXPECT_TRUE(carried_by(world, route.value_or(status.route)));
    EXPECT_FALSE(status.gpu_route_reason.empty());
    return status.gpu_route_reason;
  }

  WorldOptions automatic() { return gpu_options(Backend::automatic); }
  /// Options with no shared memory, as between two machines.
  WorldOptions apart() {
    WorldOptions result = automatic();
    result.shared_memory = false;
    return result;
  }
};

TEST_F(GpuChoice, OneGpuTakesCudaIpcAndNeedsNoNccl) {
  expect_route(automatic(),
               DrivenProcess(Environment{{"LD_LIBRARY_PATH", folder_without("libnccl")}}), gpu,
               Route::cuda_ipc);
}

TEST_F(GpuChoice, TwoGpusTakeCudaIpcIfTheyArePeers) {
  if (gpus() < 2) GTEST_SKIP() << "it needs two GPUs";
  int peers = 0;
  CALL_CUDA(cuDeviceCanAccessPeer, &peers, 0, 1);
  expect_route(automatic(), DrivenProcess(), cuda(1), peers != 0 ? Route::cuda_ipc : Route::nccl);
}

TEST_F(GpuChoice, GpusThatAreNotPeersTakeNccl) {
  REQUIRE_DOUBLE();
  expect_route(automatic(), DrivenProcess(Environment{{"GPU_DOUBLE_PEER_ACCESS", "0"}}), cuda(1),
               Route::nccl);
}

TEST_F(GpuChoice, AGpuThatThePeerCannotSeeTakesNccl) {
  REQUIRE_DOUBLE();
  expect_route(automatic(), DrivenProcess(Environment{{"CUDA_VISIBLE_DEVICES", "1"}}), cuda(0),
               Route::nccl);
}

TEST_F(GpuChoice, ADriverThatCannotShareMemoryTakesNccl) {
  REQUIRE_DOUBLE();
  expect_route(automatic(), DrivenProcess(Environment{{"GPU_DOUBLE_SHAREABLE_MEMORY", "0"}}),
               cuda(1), Route::nccl);
}

TEST_F(GpuChoice, MembersThatShareNoMemoryTakeNccl) {
  expect_route(apart(), start_process(), cuda(1 % gpus()), Route::nccl);
}

TEST_F(GpuChoice, OneGpuTakesNcclIfTheHostIdsDiffer) {
  expect_route(gpu_options(Backend::nccl), DrivenProcess(Environment{{"NCCL_HOSTID", "another"}}),
               gpu, Route::nccl);
}

TEST_F(GpuChoice, OneGpuWithNoSharedMemoryIsStaged) {
  EXPECT_TRUE(contains(expect_route(apart(), DrivenProcess(), gpu, std::nullopt), "same GPU"));
}

TEST_F(GpuChoice, AGpuIsKnownByItsIdentityAndNotByItsIndex) {
  REQUIRE_DOUBLE();
  DrivenProcess peer(Environment{{"CUDA_VISIBLE_DEVICES", "1,0"}});
  EXPECT_TRUE(contains(expect_route(apart(), std::move(peer), cuda(1), std::nullopt), "same GPU"));
}

TEST_F(GpuChoice, DifferentNcclVersionsAreStaged) {
  REQUIRE_DOUBLE();
  DrivenProcess peer(Environment{{"GPU_DOUBLE_NCCL_VERSION", "22705"}});
  EXPECT_TRUE(contains(expect_route(apart(), std::move(peer), cuda(1), std::nullopt), "2.27.5"));
}

TEST_F(GpuChoice, DifferentLimitsOnThreadBlocksAreStaged) {
  WorldOptions shared = apart();
  shared.nccl_collective_max_ctas = 8;
  EXPECT_TRUE(contains(expect_route(shared, start_process(), cuda(1 % gpus()), std::nullopt),
                       "nccl_collective_max_ctas differ: 8 and 0"));
}

TEST_F(GpuChoice, MessagesAndCollectivesEachHaveTheirLimitOnThreadBlocks) {
  REQUIRE_DOUBLE();
  for (const int collective_limit : {0, 16}) {
    WorldOptions shared = gpu_options(Backend::nccl);
    shared.nccl_message_max_ctas = 3;
    shared.nccl_collective_max_ctas = collective_limit;
    shared.connect_early = true;
    const std::int64_t before = read_double("nccl_max_ctas");
    const std::vector<World> ranks = form(shared);
    until([&] { return status_of(ranks[0], 1).channels_connected; });
    EXPECT_EQ(read_double("nccl_max_ctas") - before, 2 * 3);
    Work<void> sum = ranks[0].all_reduce(Tensor::zeros({1}).to(cuda(0)));
    finish(ranks[1].all_reduce(Tensor::zeros({1}).to(cuda(1))));
    finish(sum);
    EXPECT_EQ(read_double("nccl_max_ctas") - before, 2 * (3 + collective_limit));
  }
}

TEST_F(GpuChoice, APeerWithNoNcclIsStaged) {
  DrivenProcess peer = start_process({{"LD_LIBRARY_PATH", folder_without("libnccl")}});
  EXPECT_TRUE(contains(expect_route(apart(), std::move(peer), gpu, std::nullopt), "libnccl"));
}

#if defined(MANYWORLD_TEST_GLOO)
TEST_F(GpuChoice, TheBackendGlooIsStagedThroughGloo) {
  const WorldOptions shared = gpu_options(Backend::gloo);
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);
  EXPECT_TRUE(carried_by(world, Route::gloo));
}
#endif

TEST_F(GpuChoice, AMemberWithNoGpuGetsHostTensorsAndNeverLoadsCuda) {
  WorldOptions shared = automatic();
  const World world = join_here(shared);
  DrivenProcess peer;
  shared.device.reset();
  peer.join(shared, 1);
  for (const std::size_t bytes : {small, large}) {
    Work<void> send = world.send(numbered_on_gpu(1, bytes), 1);
    EXPECT_EQ(peer.run("echo", 0), 0);
    finish(send);
    const Message back = finish(world.recv(1));
    EXPECT_EQ(back.tensors.at(0).device(), cpu);
    EXPECT_EQ(number_in(back), 1);
  }
  EXPECT_TRUE(carried_by(world, Route::shm));
  EXPECT_EQ(peer.run("has_loaded", "libcuda") + peer.run("has_loaded", "libnccl"), 0);

  peer.run("warm_up", 0);
  EXPECT_EQ(peer.run("has_loaded", "libcuda") + peer.run("has_loaded", "libnccl"), 2);
}

TEST_F(GpuChoice, TheBackendNcclTakesTheCurrentDeviceAndLeavesHostTensorsToTheLink) {
  WorldOptions shared = gpu_options(Backend::nccl);
  shared.device.reset();
  const Device current = cuda(gpus() - 1);
  const World world = (OnGpu(current.index), join_here(shared));
  DrivenProcess peer = start_process();
  shared.device = gpu;
  peer.join(shared, 1);
  Work<void> send = world.send(numbered(1, large), 1);
  EXPECT_EQ(peer.run("echo", 0), 0);
  EXPECT_EQ(number_in(world.recv(1)), 1);
  finish(send);
  EXPECT_TRUE(carried_by(world, Route::shm));

  peer.post(0, 2, large);
  EXPECT_EQ(finish(world.recv(1)).tensors.at(0).device(), current);
}

TEST_P(GpuRoutes, AChannelConnectsAtItsFirstMessageOrEarlyIfAsked) {
  if (!GetParam().gpu_route) GTEST_SKIP() << "staging has no channel";
  const WorldOptions lazy_options = route_options("lazy");
  const World lazy = join_here(lazy_options);
  DrivenProcess lazy_peer = start_peer(lazy_options, lazy);

  WorldOptions early_options = route_options("early");
  early_options.connect_early = true;
  const World early = join_here(early_options);
  for (int life = 0; life < 2; ++life) {
    DrivenProcess peer = start_peer(early_options, early);
    until([&] { return status_of(early, 1).channels_connected; });
    Work<Message> pending = early.recv(1, {.tag = 1});
    talk(early, peer);
    peer.kill();
    EXPECT_TRUE(is(failure(pending), Errc::peer_lost));
  }

  EXPECT_FALSE(status_of(lazy, 1).channels_connected);
  talk(lazy, lazy_peer);
  EXPECT_TRUE(status_of(lazy, 1).channels_connected);
}

TEST_F(GpuTest, WarmingUpRunsNcclAndKeepsNothing) {
  warm_up(cpu).value();
  warm_up(gpu).value();
  const std::size_t free = free_gpu_bytes();
  DrivenProcess fresh;
  fresh.run("warm_up", 0);
  if (on_double()) {
    EXPECT_EQ(fresh.run("gauge", "communicators"), 0);
  }
  EXPECT_TRUE(fresh.exit().success());
  warm_up(gpu).value();
  until([&] { return free_gpu_bytes() >= free; });

  DrivenProcess(Environment{{"LD_LIBRARY_PATH", folder_without("libnccl")}}).run("warm_up", 0);
}

}  // namespace
}  // namespace manyworld::test
