// The copy kernel and its fallback, and what a message of many tensors costs in calls of the
// driver.
#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "gpu/suite.hpp"

namespace manyworld::test {
namespace {

/// The copies and launches of this process on the double.
std::int64_t calls_so_far() { return read_double("copy_calls") + read_double("launches"); }

/// A view of some shape in a flat tensor: permuted, with gaps, partly reversed and misaligned.
struct RandomLayout {
  RandomLayout(const Shape& shape, std::mt19937& random) : strides(shape.size()) {
    std::vector<std::size_t> order(shape.size());
    std::iota(order.rbegin(), order.rend(), 0);
    if (random() % 2 == 0) std::ranges::shuffle(order, random);
    for (const std::size_t d : order) {
      if (random() % 4 == 0) extent += 1 + static_cast<std::int64_t>(random() % 2);
      const bool reversed = random() % 6 == 0;
      strides[d] = reversed ? -extent : extent;
      if (reversed) offset += (shape[d] - 1) * extent;
      extent *= shape[d];
    }
    const std::int64_t margin = random() % 3 == 0 ? 1 : 16;
    offset += margin;
    extent += 2 * margin;
  }

  Strides strides;
  std::int64_t offset = 0;
  std::int64_t extent = 1;
};

/// The CPU makes the same copy, and only flat tensors move otherwise, which takes no kernel.
void expect_copied(const Shape& shape, DType dtype, Device to, Device from, std::mt19937& random) {
  const RandomLayout in(shape, random);
  const RandomLayout out(shape, random);
  const Tensor source = patterned({in.extent}, dtype, 1);
  const Tensor expected = patterned({out.extent}, dtype, 2);
  const Tensor target = expected.to(to);
  expected.view(shape, out.strides, out.offset)
      .copy_from(source.view(shape, in.strides, in.offset));
  target.view(shape, out.strides, out.offset)
      .copy_from(source.to(from).view(shape, in.strides, in.offset));
  EXPECT_TRUE(same_values(target.to(cpu), expected))
      << to_string(TensorSpec{shape, dtype, from}) << " to " << to_string(to) << ", strides "
      << ::testing::PrintToString(in.strides) << " and " << ::testing::PrintToString(out.strides);
}

void expect_random_layouts_copied(Device one, Device other, int rounds, std::uint32_t longest) {
  std::mt19937 random(18);
  for (int round = 0; round < rounds; ++round) {
    for (const DType dtype : {uint8, int16, int32, int64, complex128}) {
      Shape shape(1 + random() % 4);
      for (std::int64_t& size : shape) size = 1 + static_cast<std::int64_t>(random() % longest);
      expect_copied(shape, dtype, one, other, random);
      expect_copied(shape, dtype, other, one, random);
    }
  }
}

class CopyKernel : public GpuTest {};

TEST_F(CopyKernel, AnyLayoutIsCopiedWithNothingAroundItTouched) {
  expect_random_layouts_copied(gpu, gpu, 10, 12);
  expect_random_layouts_copied(gpu, cpu, 10, 12);
}

TEST_F(CopyKernel, RowsAndPlanesMayBeLongerThanATileAndThanThePinnedMemory) {
  std::mt19937 random(5);
  for (const Shape& shape : {Shape{3, 70001}, Shape{5000, 2, 3}, Shape{70, 70, 64}}) {
    expect_copied(shape, int32, cpu, gpu, random);
    expect_copied(shape, int32, gpu, cpu, random);
  }
}

TEST_F(CopyKernel, ThereMayBeMoreBlocksThanOneLaunchTakes) {
  constexpr std::int64_t count = 9000;
  std::vector<std::int64_t> backwards(count);
  std::iota(backwards.rbegin(), backwards.rend(), 0);
  const Tensor pool = patterned({count, 8}, int32, 1);
  EXPECT_TRUE(
      same_values(blocks(pool.to(gpu), backwards).to(cpu), blocks(pool, backwards).clone()));
}

TEST_F(CopyKernel, AnyLayoutIsCopiedBetweenTwoGpus) {
  if (gpus() < 2) GTEST_SKIP() << "it needs two GPUs";
  expect_random_layouts_copied(gpu, cuda(1), 3, 8);
}

TEST_F(CopyKernel, ATransposedTensorTakesOneLaunch) {
  REQUIRE_DOUBLE();
  const Tensor from = patterned({200, 300}, int16, 1).to(gpu);
  const Tensor to = Tensor::empty({300 * 200}, int16, gpu).view({200, 300}, {1, 200});
  const std::int64_t before = calls_so_far();
  to.copy_from(from);
  EXPECT_EQ(calls_so_far() - before, 1);
}

// A GPU loads the kernel once, when it opens, so these take GPUs that no other test opens.
TEST_F(CopyKernel, AKernelThatDoesNotCompileOrFailsItsTrialIsDoneWithout) {
  REQUIRE_DOUBLE();
  const auto open_with = [](const char* setting, std::int64_t value, Device device) {
    set_double(setting, value);
    Tensor::empty({1}, uint8, device);
    set_double(setting, 1 - value);
    return device;
  };
  for (const Device device :
       {open_with("ptx_compiler", 0, cuda(6)), open_with("idle_kernels", 1, cuda(7))}) {
    const std::int64_t launches = read_double("launches");
    expect_random_layouts_copied(device, device, 2, 5);
    expect_random_layouts_copied(device, cpu, 2, 5);
    EXPECT_EQ(read_double("launches"), launches);
  }
}

/// GPU tensors of these sizes, a byte apart in one allocation.
struct ManyTensors {
  ManyTensors(const std::vector<std::int64_t>& sizes, int number)
      : all(patterned({std::reduce(sizes.begin(), sizes.end(), std::ssize(sizes))}, uint8, number)
                .to(gpu)) {
    std::int64_t offset = 0;
    for (const std::int64_t size : sizes) {
      each.push_back(all.view({size}, {1}, offset));
      offset += size + 1;
    }
  }

  Tensor all;
  std::vector<Tensor> each;
};

void echo_into(const World& world, DrivenProcess& peer, const std::vector<Tensor>& from,
               const std::vector<Tensor>& to) {
  Work<void> send = world.send(from, 1);
  peer.run("echo", 0);
  finish(send);
  finish(world.recv_into(to, 1));
}

void expect_equal_tensors(const ManyTensors& from, const ManyTensors& to) {
  const Tensor sent = from.all.to(cpu);
  const Tensor received = to.all.to(cpu);
  std::int64_t offset = 0;
  for (const Tensor& tensor : from.each) {
    const Shape shape{tensor.numel()};
    ASSERT_TRUE(same_values(sent.view(shape, {1}, offset), received.view(shape, {1}, offset)))
        << offset;
    offset += tensor.numel() + 1;
  }
}

TEST_P(GpuRoutes, AMessageOfManySmallTensorsTakesOneLaunchOnEachSide) {
  REQUIRE_DOUBLE();
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);
  const std::vector<std::int64_t> sizes(1024, 600);
  const ManyTensors from(sizes, 1);
  const ManyTensors to(sizes, 2);

  const std::int64_t calls = calls_so_far();
  echo_into(world, peer, from.each, to.each);
  EXPECT_EQ(calls_so_far() - calls, 2);
  expect_equal_tensors(from, to);
}

TEST_P(GpuRoutes, SmallAndLargeTensorsShareAMessageWithAPeerThatHasNoKernel) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer =
      start_process({{"GPU_DOUBLE_PTX_COMPILER", "0"}, {"CUDA_DISABLE_PTX_JIT", "1"}});
  admit(peer, shared, world);
  // On NCCL, three runs of small tensors are more than there are buffers to pack them in.
  std::vector<std::int64_t> sizes;
  for (const std::int64_t run : {20, 3, 40, 17}) {
    for (std::int64_t i = 0; i < run; ++i) sizes.push_back(i * run);
    sizes.push_back((std::int64_t{1} << 20U) + 15);
  }
  sizes.pop_back();
  const ManyTensors from(sizes, 1);
  const ManyTensors to(sizes, 2);
  echo_into(world, peer, from.each, to.each);
  expect_equal_tensors(from, to);
  EXPECT_TRUE(carried_by(world, GetParam().payload));
}

TEST_P(GpuRoutes, AReceiveWhosePeerDiesEndsOnlyOnceTheKernelHasLetGoOfItsBuffers) {
  REQUIRE_DOUBLE();
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);
  const std::vector<std::int64_t> sizes(64, 4000);
  const ManyTensors from(sizes, 1);
  const ManyTensors to(sizes, 2);
  Work<void> send = world.send(from.each, 1);
  peer.run("echo", 0);
  finish(send);

  const Peer session = world.peer(1);
  set_double("copy_budget", 0);
  Work<Message> receive = world.recv_into(to.each, 1);
  until([] { return read_double("held") > 0; });
  peer.kill();
  await_end(session);
  EXPECT_FALSE(receive.wait_for(moment));
  set_double("copy_budget", -1);
  // A staged message had arrived whole.
  if (outcome(receive)) expect_equal_tensors(from, to);

  DrivenProcess replacement = start_peer(shared, world);
  Work<void> again = world.peer(1).send(from.each);
  replacement.run("echo", 0);
  finish(again);
  finish(world.peer(1).recv_into(to.each));
  expect_equal_tensors(from, to);
}

class CudaIpc : public GpuTest {};

TEST_F(CudaIpc, GrowsItsMemoryWithoutWaitingForTheProgramsKernels) {
  REQUIRE_DOUBLE();
  const WorldOptions shared = gpu_options(Backend::automatic);
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);
  const Tensor from = numbered_on_gpu(3, 3 * mib);
  const Tensor to = blank(3 * mib).to(gpu);
  const SlowKernel kernel;
  echo_into(world, peer, {from}, {to});
  EXPECT_EQ(number_on_gpu(to), 3);
  EXPECT_TRUE(carried_by(world, Route::cuda_ipc));
}

TEST_F(CudaIpc, HandsOverTheMessagesThatWaitTogether) {
  REQUIRE_DOUBLE();
  constexpr int count = 8;
  const WorldOptions shared = gpu_options(Backend::automatic);
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);
  std::vector<Tensor> buffers;
  for (int number = 0; number < count; ++number) {
    peer.post(0, number, 64 * kib);
    buffers.push_back(blank(64 * kib).to(gpu));
  }
  await_queued(world, 1, count);

  // The peer's first copy is held until it has seen every accept, which the last message follows.
  peer.run("set", "copy_budget", 0);
  const std::int64_t before = calls_so_far();
  std::vector<Work<Message>> receives;
  receives.reserve(buffers.size());
  for (const Tensor& buffer : buffers) receives.push_back(world.recv_into(buffer, 1));
  finish(world.send(numbered(9), 1));
  EXPECT_EQ(peer.receive(0), 9);
  peer.run("set", "copy_budget", -1);
  for (Work<Message>& receive : receives) finish(receive);
  EXPECT_LE(calls_so_far() - before, 2);
  int number = 0;
  for (const Tensor& buffer : buffers) EXPECT_EQ(number_on_gpu(buffer), number++);
}

}  // namespace
}  // namespace manyworld::test
