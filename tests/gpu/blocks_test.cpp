// Blocks on a GPU are gathered and scattered by one launch, whatever their number.
#include <vector>

#include "gpu/suite.hpp"

namespace manyworld::test {
namespace {

constexpr std::int64_t cache_blocks = 40;

std::vector<Tensor> cache_layers(int count, int first_number) {
  std::vector<Tensor> layers;
  layers.reserve(static_cast<std::size_t>(count));
  for (int i = 0; i < count; ++i) {
    layers.push_back(patterned({2, cache_blocks, 96}, bfloat16, first_number + i).to(gpu));
  }
  return layers;
}

std::vector<std::int64_t> every_other_block(std::int64_t first) {
  std::vector<std::int64_t> index;
  for (std::int64_t block = first; block < cache_blocks; block += 2) index.push_back(block);
  return index;
}

/// Only whole pools are copied between devices, so the kernel does not judge itself.
void expect_moved(const std::vector<Tensor>& from, const std::vector<Tensor>& to) {
  for (std::size_t i = 0; i < from.size(); ++i) {
    EXPECT_TRUE(same_values(blocks(from[i].to(cpu), every_other_block(0), 1).clone(),
                            blocks(to[i].to(cpu), every_other_block(1), 1).clone()))
        << i;
  }
}

TEST_P(GpuRoutes, BlocksCostNoCallOfTheDriverEach) {
  REQUIRE_DOUBLE();
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);
  constexpr int layers = 6;
  const std::vector<Tensor> from = cache_layers(layers, 0);
  const std::vector<Tensor> to = cache_layers(layers, layers);

  const std::int64_t before = read_double("copy_calls") + read_double("launches");
  Work<void> send = world.send(blocks(from, every_other_block(0), 1), 1);
  EXPECT_EQ(peer.run("echo", 0), layers);
  finish(send);
  finish(world.recv_into(blocks(to, every_other_block(1), 1), 1));
  // One launch each way. CUDA IPC also copies the layers to and from its staging memory.
  EXPECT_EQ(read_double("copy_calls") + read_double("launches") - before,
            GetParam().payload == Route::cuda_ipc ? 4 : 2);
  expect_moved(from, to);
}

TEST_P(GpuRoutes, BlocksOnTheCpuAndOnTheGpuShareAMessage) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  for (const std::size_t on_cpu : {1U, 2U}) {
    std::vector<Tensor> from = cache_layers(3, 0);
    std::vector<Tensor> to = cache_layers(3, 3);
    for (std::size_t i = 0; i < on_cpu; ++i) {
      from[i] = from[i].to(cpu);
      to[2 - i] = to[2 - i].to(cpu);
    }
    Work<void> send = world.send(blocks(from, every_other_block(0), 1), 1);
    EXPECT_EQ(peer.run("echo", 0), 3 - static_cast<int>(on_cpu));
    finish(send);
    finish(world.recv_into(blocks(to, every_other_block(1), 1), 1));
    expect_moved(from, to);
  }
}

}  // namespace
}  // namespace manyworld::test
