// A long kernel, or a world that ends during one, does not delay other worlds.
#include <array>
#include <atomic>
#include <future>
#include <thread>

#include "gpu/suite.hpp"

namespace manyworld::test {
namespace {

TEST_F(GpuTest, AReceiveThatWaitsForItsStreamHoldsUpNoOtherTag) {
  const auto [host, member] = form_pair(gpu_options(Backend::automatic));
  const Tensor tensor = numbered_on_gpu(1);
  const Tensor buffer = numbered_on_gpu(2);
  SlowKernel kernel;
  Work<void> first = member.send(tensor, 0, {.tag = 1});
  await_queued(host, 1, 1);
  Work<Message> waiting = host.recv_into(buffer, 1, {.tag = 1, .stream = kernel.stream()});
  Work<void> second = member.send(tensor, 0, {.tag = 2});
  Work<Message> other = host.recv(1, {.tag = 2});
  EXPECT_TRUE(other.wait_for(patience));
  EXPECT_FALSE(waiting.done());

  kernel.finish();
  EXPECT_EQ(number_on_gpu(other), 1);
  EXPECT_EQ(number_on_gpu(waiting), 1);
}

TEST_F(GpuTest, FreeingBehindAKernelHoldsUpNeitherTheCallerNorAHostDeleter) {
  const auto [host, member] = form_pair(options());
  Tensor on_gpu = numbered_on_gpu(1);
  SlowKernel kernel;
  auto dropped = std::async(std::launch::async, [&] { on_gpu = {}; });
  EXPECT_EQ(dropped.wait_for(patience), std::future_status::ready);

  const Tensor payload = numbered(2, large);
  const auto released = std::make_shared<std::atomic<bool>>(false);
  std::shared_ptr<void> owner(payload.data(), [released](void*) { *released = true; });
  member.send(Tensor::adopt(payload.data(), std::move(owner), payload.spec().shape, uint8), 0)
      .detach();
  EXPECT_EQ(number_in(host.recv(1)), 2);
  until([&] { return released->load(); });
  kernel.finish();
}

TEST_F(GpuTest, APeerThatLeavesDuringALongKernelHoldsUpNoBusyNcclWorld) {
  REQUIRE_DOUBLE();
  const WorldOptions staying = gpu_options(Backend::nccl, "staying");
  const WorldOptions going = gpu_options(Backend::nccl, "going");
  const World healthy = join_here(staying);
  const World other = join_here(going);
  DrivenProcess healthy_peer = start_peer(staying, healthy);
  DrivenProcess other_peer = start_peer(going, other);
  talk(healthy, healthy_peer);
  talk(other, other_peer);
  const std::array buffers{numbered_on_gpu(0), numbered_on_gpu(0)};
  healthy_peer.run("set", "nccl_budget", 0);
  for (const int number : {1, 2}) healthy_peer.post(0, number, large);
  Work<Message> first = healthy.recv_into(buffers[0], 1);
  until([] { return read_double("nccl_kernels") == 1; });

  SlowKernel kernel;
  other_peer.kill();
  until([] { return read_double("stopped_communicators") == 1; });
  Work<Message> second = healthy.recv_into(buffers[1], 1);
  until([] { return read_double("nccl_kernels") == 2; });
  healthy_peer.run("set", "nccl_budget", -1);
  EXPECT_TRUE(second.wait_for(patience));
  kernel.finish();
  EXPECT_EQ(number_on_gpu(first), 1);
  EXPECT_EQ(number_on_gpu(second), 2);
}

TEST_F(GpuTest, EightNcclWorldsThatNeverFinishLeaveRoomForANinth) {
  REQUIRE_DOUBLE();
  constexpr int crowd = 8;
  DrivenProcess slow = start_process();
  std::vector<World> worlds;
  for (int i = 0; i < crowd; ++i) {
    const WorldOptions shared = gpu_options(Backend::nccl, "crowd" + std::to_string(i));
    admit(slow, shared, worlds.emplace_back(join_here(shared)));
    talk(worlds.back(), slow);
  }
  const WorldOptions shared = gpu_options(Backend::nccl, "ninth");
  const World ninth = join_here(shared);
  DrivenProcess peer = start_peer(shared, ninth);
  talk(ninth, peer);

  const Tensor buffer = numbered_on_gpu(0);
  slow.run("set", "nccl_budget", 0);
  std::vector<Work<Message>> stuck;
  for (const World& world : worlds) {
    slow.run("use", world.name());
    slow.post(0, 1, large);
    stuck.push_back(world.recv(1));
  }
  until([&] { return read_double("nccl_kernels") == crowd; });
  peer.post(0, 2, large);
  Work<Message> receive = ninth.recv_into(buffer, 1);
  EXPECT_TRUE(receive.wait_for(patience));

  slow.run("set", "nccl_budget", -1);
  EXPECT_EQ(number_on_gpu(receive), 2);
  for (Work<Message>& each : stuck) EXPECT_EQ(number_on_gpu(each), 1);
}

}  // namespace
}  // namespace manyworld::test
