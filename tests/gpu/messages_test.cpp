// What GPU messages can hold, and which device their tensors arrive on.
#include <algorithm>

#include "gpu/suite.hpp"

namespace manyworld::test {
namespace {

constexpr std::uint8_t untouched = 0xEE;

Tensor canvas(const Shape& shape, DType dtype, Device device) {
  const Tensor tensor = Tensor::empty(shape, dtype);
  fill_bytes(tensor, untouched);
  return tensor.to(device);
}

/// Has the peer receive `tensors` and send them back. Returns how many it got on its GPU.
int bounce(const World& world, DrivenProcess& peer, const TensorList& tensors) {
  Work<void> send = world.send(tensors, 1);
  const int on_gpu = peer.run("echo", 0);
  finish(send);
  return on_gpu;
}

TEST_P(GpuRoutes, TensorsOfAnySizeTakeTheRouteAndLandOnTheGpu) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  std::uint64_t total = 0;
  // The last takes more than one round of NCCL, and more than both slots of CUDA IPC.
  for (const std::size_t bytes : {std::size_t{4}, 64 * kib + 1, large, small, 129 * mib + 1}) {
    EXPECT_EQ(bounce(world, peer, numbered_on_gpu(7, bytes)), 1);
    EXPECT_EQ(number_on_gpu(world.recv(1)), 7) << bytes;
    total += bytes;
  }
  const PeerStatus status = status_of(world, 1);
  EXPECT_EQ(status.gpu_route, GetParam().gpu_route);
  ASSERT_TRUE(carried_by(world, GetParam().payload));
  EXPECT_EQ(status.counters.bytes.at(GetParam().payload).sent, total);
  EXPECT_EQ(status.counters.bytes.at(GetParam().payload).received, total);
}

TEST_P(GpuRoutes, BothSidesSendLargeTensorsAtOnce) {
  constexpr std::size_t bytes = 16 * mib;
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  const Tensor tensor = numbered_on_gpu(1, bytes);
  for (int round = 0; round < 3; ++round) {
    peer.post(0, 2, bytes);
    Work<void> send = world.send(tensor, 1);
    await_queued(world, 1, 1);
    peer.post_receive(0, bytes);
    EXPECT_EQ(number_on_gpu(world.recv(1)), 2);
    EXPECT_EQ(peer.run("received"), 1);
    finish(send);
  }
  EXPECT_TRUE(carried_by(world, GetParam().payload));
}

TEST_P(GpuRoutes, EachTensorOfAMixedMessageLandsOnTheKindOfDeviceThatItLeft) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  for (const auto& [cpu_bytes, gpu_bytes] : {std::pair{small, large}, {large, small}, {8, 8}}) {
    const std::vector<Tensor> sent{numbered(1, cpu_bytes), numbered_on_gpu(2, gpu_bytes),
                                   Tensor::empty({0, 3}, int8, gpu), numbered(3),
                                   patterned({}, float64, 4).to(gpu)};
    EXPECT_EQ(bounce(world, peer, sent), 3);
    const Message message = finish(world.recv(1));
    ASSERT_EQ(message.tensors.size(), sent.size());
    for (std::size_t i = 0; i < sent.size(); ++i) {
      EXPECT_EQ(message.tensors[i].device(), sent[i].device()) << i;
      EXPECT_TRUE(same_values(message.tensors[i].to(cpu), sent[i].to(cpu))) << i;
    }
  }
}

TEST_P(GpuRoutes, ABufferMayBeOnEitherDeviceWhereverTheTensorCameFrom) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  int number = 0;
  for (const std::size_t bytes : {small, large}) {
    for (const Device from : {cpu, gpu}) {
      for (const Device to : {cpu, gpu}) {
        const Tensor buffer = blank(bytes).to(to);
        Work<Message> receive = world.recv_into(buffer, 1);
        bounce(world, peer, numbered(++number, bytes).to(from));
        EXPECT_EQ(finish(receive).tensors.at(0).data(), buffer.data());
        EXPECT_EQ(number_in(buffer.to(cpu)), number);
      }
    }
  }
}

TEST_P(GpuRoutes, TensorsMayBeOnAnotherGpuThanTheWorlds) {
  if (gpus() < 2) GTEST_SKIP() << "it needs two GPUs";
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  const Tensor buffer = blank(large).to(cuda(1));
  EXPECT_EQ(bounce(world, peer, numbered(1, large).to(cuda(1))), 1);
  finish(world.recv_into(buffer, 1));
  EXPECT_EQ(number_in(buffer.to(cpu)), 1);
}

// The expected values come from the same views of host memory, and whole tensors alone are copied
// between devices, so the library's strided GPU copies do not judge themselves.
TEST_P(GpuRoutes, StridedTensorsAreSentAndFilledWithNothingAroundThemTouched) {
  struct Layout {
    Strides strides;
    std::int64_t offset;
  };
  constexpr std::int64_t n = 12;
  constexpr std::int64_t row = 2 * n + 3;
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  const Tensor source = patterned({3, n + 2, row}, int32, 1);
  const Tensor source_on_gpu = source.to(gpu);
  const Shape shape{2, n, n};
  const std::int64_t plane = (n + 2) * row;
  const std::vector<Layout> buffers{{{plane, row, 1}, 1},
                                    {{plane, row, 2}, row},
                                    {{plane, 1, row}, 0},
                                    {{-plane, row, -1}, plane + n}};
  std::vector<Layout> sends = buffers;
  sends.push_back({{0, 0, 1}, 5});
  sends.push_back({{1, row, 0}, 5});

  for (const Layout& from : sends) {
    for (const Layout& to : buffers) {
      const Tensor base = canvas({3, n + 2, row}, int32, gpu);
      bounce(world, peer, source_on_gpu.view(shape, from.strides, from.offset));
      finish(world.recv_into(base.view(shape, to.strides, to.offset), 1));

      const Tensor result = base.to(cpu);
      const Tensor filled = result.view(shape, to.strides, to.offset);
      EXPECT_TRUE(same_values(source.view(shape, from.strides, from.offset), filled));
      for (const std::ptrdiff_t offset : element_offsets(filled)) {
        std::fill_n(static_cast<std::uint8_t*>(filled.data()) + offset, 4, untouched);
      }
      EXPECT_TRUE(all_bytes_are(result, untouched));
    }
  }
}

TEST_P(GpuRoutes, AnAllocatorIsAskedForTheDeviceAndMustKeepToIt) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  const Tensor arena = blank(large).to(gpu);
  const Tensor host_memory = blank(large);
  const Allocator right = [arena](const TensorSpec& spec) {
    EXPECT_EQ(spec.device, gpu);
    return arena.view(spec.shape);
  };
  const Allocator on_cpu = [](const TensorSpec& spec) {
    return Tensor::empty(spec.shape, spec.dtype);
  };
  const Allocator lying = [host_memory](const TensorSpec& spec) {
    return Tensor::borrow(host_memory.data(), spec.shape, spec.dtype, {}, gpu);
  };
  for (const std::size_t bytes : {small, large}) {
    peer.post(0, 1, bytes);
    EXPECT_TRUE(is(failure(world.recv(1, {.allocator = on_cpu})), Errc::resource_exhausted));
    EXPECT_TRUE(contains(failure(world.recv(1, {.allocator = lying})).cause, "host memory"));
    const Tensor received = finish(world.recv(1, {.allocator = right})).tensors.at(0);
    EXPECT_EQ(received.data(), arena.data());
    EXPECT_EQ(number_on_gpu(received), 1);
  }
}

TEST_P(GpuRoutes, TheCallersCurrentContextStaysAsItWas) {
  const auto use_the_library = [this](const char* name) {
    const WorldOptions shared = route_options(name);
    const World world = join_here(shared);
    DrivenProcess peer = start_peer(shared, world);
    talk(world, peer);
    const Tensor buffer = blank(large).to(gpu);
    peer.post(0, 1, large);
    finish(world.recv_into(buffer, 1));
    finish(world.leave());
    warm_up(gpu).value();
  };
  const CUcontext none = current_context();
  use_the_library("first");
  EXPECT_EQ(current_context(), none);

  const OnGpu last(gpus() - 1);
  const CUcontext chosen = current_context();
  use_the_library("second");
  EXPECT_EQ(current_context(), chosen);
}

}  // namespace
}  // namespace manyworld::test
