// Operations keep the order of the program's streams, and never make the program wait for them.
#include <future>
#include <thread>

#include "gpu/suite.hpp"

namespace manyworld::test {
namespace {

TEST_P(GpuRoutes, ASendReadsItsTensorAfterTheStreamsWorkAndKeepsItsPlace) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);
  for (const auto in : {SlowKernel::In::own_stream, SlowKernel::In::default_stream}) {
    for (const std::size_t bytes : {small, large}) {
      const Tensor tensor = numbered_on_gpu(1, bytes);
      const Tensor result = numbered_on_gpu(2, bytes);
      peer.post_receive(0, bytes);
      SlowKernel kernel(in);
      kernel.then_copy(tensor, result);
      Work<void> send = world.send(tensor, 1, {.stream = kernel.stream()});
      Work<void> later = world.send(numbered(3), 1);
      EXPECT_FALSE(send.wait_for(moment));

      kernel.finish();
      EXPECT_EQ(peer.run("received"), 2);
      EXPECT_EQ(peer.receive(0), 3);
      finish(send);
      finish(later);
    }
  }
}

TEST_P(GpuRoutes, AReceiveWritesItsBufferAfterTheStreamsWork) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  for (const std::size_t bytes : {small, large}) {
    const Tensor buffer = numbered_on_gpu(1, bytes);
    const Tensor seen = numbered_on_gpu(2, bytes);
    peer.post(0, 3, bytes);
    await_queued(world, 1, 1);
    SlowKernel kernel;
    kernel.then_copy(seen, buffer);
    kernel.then_copy(buffer, seen);
    Work<Message> receive = world.recv_into(buffer, 1, {.stream = kernel.stream()});
    EXPECT_FALSE(receive.wait_for(moment));

    kernel.finish();
    EXPECT_EQ(number_on_gpu(receive), 3);
    EXPECT_EQ(number_on_gpu(seen), 1);
  }
}

TEST_P(GpuRoutes, ABusyStreamHoldsUpNoOperationOnAnother) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);
  const Tensor tensor = numbered_on_gpu(1);
  const Tensor buffer = blank(large).to(gpu);
  SlowKernel kernel;
  Work<void> held = world.send(tensor, 1, {.tag = 1, .stream = kernel.stream()});
  Work<void> send = world.send(tensor, 1);
  EXPECT_EQ(peer.receive(0), 1);
  finish(send);
  peer.post(0, 2, large);
  EXPECT_EQ(number_on_gpu(world.recv_into(buffer, 1)), 2);
  peer.post(0, 3, large);
  EXPECT_EQ(number_on_gpu(world.recv(1)), 3);

  held.cancel();
  EXPECT_TRUE(is(failure(held), Errc::cancelled));
}

TEST_P(GpuRoutes, OperationsThatWaitForTheirStreamStillTimeOutAndFail) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);
  const Tensor tensor = numbered_on_gpu(1);
  const Tensor buffer = numbered_on_gpu(2);
  peer.post(0, 3, large);
  await_queued(world, 1, 1);
  peer.freeze();  // A message that had arrived whole could still be received after the kill.
  SlowKernel kernel;
  const Stream busy = kernel.stream();
  EXPECT_TRUE(is(failure(world.send(tensor, 1, {.timeout = 5ms, .stream = busy})), Errc::timeout));

  Work<void> send = world.send(tensor, 1, {.stream = busy});
  Work<Message> receive = world.recv_into(buffer, 1, {.stream = busy});
  peer.kill();
  EXPECT_TRUE(is(failure(send), Errc::peer_lost, world, 1));
  EXPECT_TRUE(is(failure(receive), Errc::peer_lost, world, 1));
  kernel.finish();
  std::this_thread::sleep_for(moment);
  EXPECT_EQ(number_on_gpu(buffer), 2);
}

TEST_P(GpuRoutes, ADroppedTensorIsNotReusedWhileAKernelReadsIt) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  const Tensor seen = blank(large).to(gpu);
  for (const int number : {1, 2}) peer.post(0, number, large);
  Message first = finish(world.recv(1));
  SlowKernel kernel;
  kernel.then_copy(seen, first.tensors.at(0));
  first = {};

  const Message second = finish(world.recv(1));
  kernel.finish();
  EXPECT_EQ(number_on_gpu(seen), 1);
  EXPECT_EQ(number_on_gpu(second.tensors.at(0)), 2);
}

// It takes seconds, so all routes share the wait.
TEST_F(GpuTest, AKernelThatOutlastsEveryTimeoutIsNoFreeze) {
  struct Case {
    World world;
    DrivenProcess peer;
    Tensor buffer = numbered_on_gpu(0);
    Work<void> send{};
    Work<Message> receive{};
  };
  std::vector<Case> cases;
  for (const RouteCase& each : gpu_routes()) {
    WorldOptions impatient = gpu_options(each.backend, each.name);
    impatient.timeout = short_timeout;
    impatient.transfer_timeout = 2 * short_timeout;
    DrivenProcess peer = start_process();
    peer.run("warm_up", each.backend == Backend::nccl ? 1 % gpus() : 0);
    warm_up(gpu).value();
    const World world = join_here(impatient);
    impatient.transfer_timeout.reset();
    admit(peer, impatient, world);
    talk(world, peer);
    peer.post_receive(0, large);
    peer.post(0, 3, large);
    cases.push_back({world, std::move(peer)});
  }
  const Tensor tensor = numbered_on_gpu(1);
  const Tensor result = numbered_on_gpu(2);
  SlowKernel kernel;
  kernel.then_copy(tensor, result);
  for (Case& each : cases) {
    each.send = each.world.send(tensor, 1, {.stream = kernel.stream()});
    each.receive = each.world.recv_into(each.buffer, 1, {.stream = kernel.stream()});
  }
  EXPECT_FALSE(cases.front().send.wait_for(3 * short_timeout));
  kernel.finish();

  for (Case& each : cases) {
    SCOPED_TRACE(each.world.name());
    EXPECT_EQ(each.peer.run("received"), 2);
    finish(each.send);
    EXPECT_EQ(number_on_gpu(each.receive), 3);
    EXPECT_EQ(status_of(each.world, 1).counters.losses, 0U);
  }
}

TEST_F(GpuTest, CopiesWaitForTheirStream) {
  const Tensor tensor = numbered_on_gpu(1);
  const Tensor result = numbered_on_gpu(2);
  SlowKernel kernel(SlowKernel::In::default_stream);
  kernel.then_copy(tensor, result);
  auto copy = std::async(std::launch::async, [&] { return tensor.to(cpu); });
  EXPECT_EQ(copy.wait_for(moment), std::future_status::timeout);
  kernel.finish();
  EXPECT_EQ(number_in(copy.get()), 2);
}

}  // namespace
}  // namespace manyworld::test
