// GPU tensors through a pool, with buffers that are reused and streams that are busy.
#include "fixture.hpp"
#include "gpu/driver.hpp"
#include "support/gpus.hpp"

namespace manyworld::test {
namespace {

/// A stream that copies a tensor once it is released. Unlike a SlowKernel's, it exists after that.
class HeldStream {
 public:
  HeldStream(const Tensor& to, const Tensor& from) {
    const OnGpu current;
    CALL_CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
    CALL_CUDA(
        cuLaunchHostFunc, stream_, [](void* latch) { static_cast<Latch*>(latch)->pass(); },
        &latch_);
    CALL_CUDA(cuMemcpyAsync, reinterpret_cast<CUdeviceptr>(to.data()),
              reinterpret_cast<CUdeviceptr>(from.data()), to.nbytes(), stream_);
  }
  HeldStream(const HeldStream&) = delete;
  HeldStream& operator=(const HeldStream&) = delete;
  ~HeldStream() {
    release();
    const OnGpu current;
    CALL_CUDA(cuStreamSynchronize, stream_);
    CALL_CUDA(cuStreamDestroy, stream_);
  }

  [[nodiscard]] Stream stream() const { return {stream_}; }
  void release() const { latch_.open(); }

 private:
  CUstream stream_ = nullptr;
  Latch latch_;
};

class GpuServing : public Serving {
 protected:
  static constexpr Device gpu = cuda(0);
  static constexpr int requests = 12;

  void SetUp() override { load_gpus(); }
  static WorldOptions on_gpu() { return {.device = gpu}; }
};

TEST_F(GpuServing, EachRankOfAGroupGetsTheRequestOnItsOwnDevice) {
  lead({.world = on_gpu()});
  const Port group_port;
  const std::array devices{gpu, cuda(load_gpus() - 1), Device()};
  std::array<WorldManager, devices.size()> managers;
  for (int rank = 0; rank < std::ssize(devices); ++rank) {
    const Device device = devices.at(rank);
    const World world = managers.at(rank).join({.name = "shards",
                                                .rank = rank,
                                                .size = devices.size(),
                                                .address = group_port.address(),
                                                .timeout = long_timeout,
                                                .device = device});
    add(
        [&, device](Message request) {
          runs += request.tensors.at(0).device() == device && number_in(request) == 7 ? 1 : 0;
          return request;
        },
        {.world = on_gpu(), .group = world});
  }
  EXPECT_EQ(number_in(finish(pool->submit({{numbered(7, 100 * kib).to(gpu)}}))), 7);
  EXPECT_EQ(runs, 3);
  runners.clear();
}

TEST_F(GpuServing, CallerAndHandlerMayBothReuseTheirBuffers) {
  lead({.world = on_gpu()});
  const Tensor output = blank(100 * kib).to(gpu);
  add(
      [&, output](const Message& request) {
        latch.pass();
        output.copy_from(request.tensors.at(0));
        return Message{{output}};
      },
      {.world = on_gpu()});

  const Tensor input = blank(100 * kib).to(gpu);
  std::vector<Work<Message>> works(requests);
  for (int i = 0; i < requests; ++i) {
    input.copy_from(numbered(i, 100 * kib));
    works[i] = pool->submit({{input}});
  }
  latch.open();
  for (int i = 0; i < requests; ++i) {
    const Message result = finish(works[i]);
    EXPECT_EQ(result.tensors.at(0).device(), gpu);
    EXPECT_EQ(number_in(result), i);
  }
}

TEST_F(GpuServing, SubmitCopiesAfterTheStreamsWorkAndBorrowingDoesNotWaitForIt) {
  lead({.world = on_gpu()});
  add(echo, {.world = on_gpu()});
  finish(pool->submit({{numbered(0).to(gpu)}}));
  const Tensor input = numbered(1).to(gpu);
  const Tensor computed = numbered(2).to(gpu);
  const HeldStream held(input, computed);

  Work<Message> borrowed = pool->submit({{input}}, {.stream = held.stream(), .borrow = true});
  auto copying = std::async(std::launch::async,
                            [&] { return pool->submit({{input}}, {.stream = held.stream()}); });
  EXPECT_EQ(copying.wait_for(moment), std::future_status::timeout);
  held.release();
  EXPECT_EQ(number_in(borrowed), 2);
  EXPECT_EQ(number_in(copying.get()), 2);
}

TEST_F(GpuServing, ASendThatFailsAfterSubmitHasReturnedFailsItsRequest) {
  if (!on_double()) GTEST_SKIP() << "it needs the double";
  lead({.world = on_gpu()});
  add(echo, {.world = on_gpu()});
  finish(pool->submit({{numbered(0).to(gpu)}}));
  // It has more elements than the GPU has memory, and is packed on a worker.
  const Tensor huge = numbered(1).to(gpu).view({100 * static_cast<std::int64_t>(gib)}, {0});
  EXPECT_TRUE(is(failure(pool->submit({{huge}}, {.borrow = true})), Errc::resource_exhausted));
  EXPECT_TRUE(is(failure(pool->submit({{huge}})), Errc::resource_exhausted));
  EXPECT_EQ(pool->status().replicas_lost, 0);
}

TEST_F(GpuServing, AnOutputIsCopiedAfterItsStreamsWorkAndBeforeTheNextCall) {
  lead({.world = on_gpu()});
  const Tensor output = numbered(1).to(gpu);
  const Tensor computed = numbered(2).to(gpu);
  const HeldStream held(output, computed);
  add_with(
      [&](Replica& self, const Message&) {
        if (++runs == 1) self.use_stream(held.stream());
        if (runs == 2) output.copy_from(numbered(3));
        return Message{{output}};
      },
      {.world = on_gpu()});

  Work<Message> first = pool->submit({});
  Work<Message> second = pool->submit({});
  until([&] { return runs != 0; });
  EXPECT_FALSE(first.wait_for(moment));
  EXPECT_EQ(runs, 1);
  held.release();
  EXPECT_EQ(number_in(first), 2);
  EXPECT_EQ(number_in(second), 3);
}

}  // namespace
}  // namespace manyworld::test
