// While worlds run, memory is reused and given back without a free that waits for the GPU, and only
// memory that the program has had is fenced.
#include <array>
#include <map>
#include <thread>

#include "gpu/suite.hpp"

namespace manyworld::test {
namespace {

/// Says how far the double's gauges have moved since it was made.
class GaugeChanges {
 public:
  GaugeChanges() {
    for (const char* gauge : {"allocations", "frees", "synchronizing_frees", "destroyed_handles",
                              "fences", "event_records"}) {
      start_[gauge] = read_double(gauge);
    }
  }

  std::int64_t operator[](const std::string& gauge) const {
    return read_double(gauge) - start_.at(gauge);
  }

 private:
  std::map<std::string, std::int64_t> start_;
};

/// Both ranks are in this process, so the gauges count both.
class GpuMemory : public GpuRoutes {
 protected:
  static constexpr std::size_t bytes = 512 * kib;

  void SetUp() override {
    GpuRoutes::SetUp();
    REQUIRE_DOUBLE();
    shared_ = route_options();
    shared_.pool_limit = 8 * bytes;  // So each dropped message is a whole batch for the fence.
  }

  void TearDown() override {
    if (on_double()) set_double("injected_error", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }

  void connect() {
    receiver_ = join(shared_, 0);
    if (shared_.backend == Backend::nccl) shared_.device = cuda(1);
    sender_ = join(shared_, 1);
    await_peer(receiver_, 1);
    await_peer(sender_, 0);
    for (const int number : {1, 2}) sources_[number] = numbered(number, bytes).to(*shared_.device);
  }

  Message pass(const TensorList& tensors) {
    Work<void> send = sender_.send(tensors, 0);
    Message message = finish(receiver_.recv(1));
    finish(send);
    return message;
  }
  Tensor pass(int number) { return pass(sources_.at(number)).tensors.at(0); }

  std::size_t spare_bytes() { return owner(receiver_).manager().status().memory.spare_bytes; }
  void await_spare(Where where = Where::here()) {
    until([&] { return spare_bytes() >= bytes; }, where);
  }

  /// Drops a received tensor that a kernel has yet to read, and receives another meanwhile.
  void expect_safe_drop(bool record) {
    const Tensor seen = blank(bytes).to(gpu);
    Tensor first = pass(1);
    SlowKernel kernel;
    kernel.then_copy(seen, first);
    if (record) record_stream(first.view({4}, {}, 8), kernel.stream()).value();
    first = {};
    const Tensor second = pass(2);
    EXPECT_EQ(spare_bytes(), 0U);
    kernel.finish();
    EXPECT_EQ(number_on_gpu(seen), 1);
    EXPECT_EQ(number_on_gpu(second), 2);
    await_spare();
  }

  WorldOptions shared_;
  World receiver_;
  World sender_;
  std::map<int, Tensor> sources_;
};

INSTANTIATE_TEST_SUITE_P(, GpuMemory, ::testing::ValuesIn(gpu_routes()),
                         ::testing::PrintToStringParamName());

TEST_P(GpuMemory, AMessageOf1024TensorsMakesNoAllocationAndNoFreeInSteadyState) {
  constexpr std::int64_t count = 1024;
  constexpr std::int64_t each = bytes / count;
  connect();
  std::vector<Tensor> tensors;
  tensors.reserve(static_cast<std::size_t>(count));
  for (std::int64_t i = 0; i < count; ++i)
    tensors.push_back(sources_[1].view({each}, {}, i * each));
  const auto round = [&] {
    Message message = pass(tensors);
    ASSERT_EQ(message.tensors.size(), tensors.size());
    for (const std::size_t i : {0, 511, 1023}) {
      EXPECT_TRUE(same_values(message.tensors[i], tensors[i]));
    }
    message = {};
    await_spare();
  };
  round();
  const GaugeChanges changes;
  round();
  round();
  EXPECT_EQ(changes["allocations"], 0);
  EXPECT_EQ(changes["frees"], 0);
  EXPECT_EQ(changes["destroyed_handles"], 0);
}

TEST_P(GpuMemory, WhatIsNotKeptGoesBackWithoutASynchronizingFree) {
  shared_.pool_limit = 0;
  connect();
  const Tensor opens_the_channel = pass(1);
  const std::size_t free = free_gpu_bytes();
  const GaugeChanges changes;
  for (int round = 0; round < 4; ++round) EXPECT_EQ(number_on_gpu(pass(2)), 2);
  Tensor::empty({static_cast<std::int64_t>(gib)}, uint8, gpu);
  until([&] { return free_gpu_bytes() >= free; });
  EXPECT_GE(changes["frees"], 5);
  EXPECT_EQ(changes["synchronizing_frees"], 0);
  EXPECT_EQ(changes["destroyed_handles"], 0);
}

TEST_P(GpuMemory, AProgramThatUsesItsOwnBuffersMeetsNoFence) {
  connect();
  const Tensor buffer = blank(2 * bytes).to(gpu);
  const Tensor contiguous = buffer.view({bytes});
  const Tensor rows = buffer.view({2, bytes / 2}, {bytes, 1});
  const Tensor source_rows = sources_[1].view({2, bytes / 2});
  const Allocator own = [&](const TensorSpec& /*spec*/) { return Tensor(contiguous); };
  const GaugeChanges changes;
  for (int round = 0; round < 3; ++round) {
    // It lands in the pool first, since the buffer is strided.
    Work<void> send = sender_.send(source_rows, 0);
    finish(receiver_.recv_into(rows, 1));
    finish(send);
    send = sender_.send(sources_[2], 0);
    EXPECT_EQ(number_on_gpu(receiver_.recv(1, {.allocator = own})), 2);
    finish(send);
    EXPECT_EQ(number_on_gpu(numbered_on_gpu(3, bytes)), 3);
  }
  EXPECT_EQ(changes["fences"], 0);
}

TEST_P(GpuMemory, ADroppedTensorIsReusedOnlyAfterTheWorkOfEveryStream) {
  connect();
  expect_safe_drop(false);
}

TEST_P(GpuMemory, TheFenceWorksOnADriverWithoutEventsForAContext) {
  set_double("context_events", 0);
  connect();
  expect_safe_drop(false);
  set_double("context_events", 1);
}

TEST_P(GpuMemory, TheFenceCanBeNarrowedToRecordedStreams) {
  shared_.fence_recorded_streams_only = true;
  connect();
  const GaugeChanges changes;
  expect_safe_drop(true);

  until([&] { return spare_bytes() >= 2 * bytes; });
  const SlowKernel unrelated;
  pass(1);
  until([&] { return spare_bytes() >= 2 * bytes; });
  EXPECT_EQ(changes["fences"], 0);
}

TEST_P(GpuMemory, AFailedFenceIsMadeAgain) {
  connect();
  set_double("failing_fences", 2);
  pass(1);
  await_spare();

  const Tensor takes_the_spare = pass(1);
  set_double("injected_error", CUDA_ERROR_UNKNOWN);
  set_double("failing_fences", 1);
  const GaugeChanges changes;
  pass(1);
  until([&] { return changes["fences"] == 1; });
  EXPECT_EQ(spare_bytes(), 0U);
  until([&] {
    pass(1);
    return spare_bytes() >= bytes;
  });
}

TEST_P(GpuMemory, TransientErrorsFailNothing) {
  connect();
  const std::array settings{"failing_waits", "failing_records", "failing_allocations"};
  for (const CUresult error :
       {CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD}) {
    set_double("injected_error", error);
    for (const char* setting : settings) set_double(setting, 4);
    EXPECT_EQ(number_on_gpu(pass(1)), 1);
  }
  for (const char* setting : settings) set_double(setting, 0);
  EXPECT_EQ(status_of(receiver_, 1).counters.losses, 0U);
}

TEST_P(GpuMemory, TheLastWorldToLeaveTakesEverythingAlong) {
  const std::int64_t pinned = pinned_bytes_of_open_gpu();
  connect();
  const std::size_t free = free_gpu_bytes();
  EXPECT_EQ(number_on_gpu(pass(1)), 1);
  Tensor::empty({kib}, uint8, gpu);
  finish(sender_.leave());
  finish(receiver_.leave());
  until([&] { return free_gpu_bytes() >= free && read_double("pinned_bytes") <= pinned; });
}

TEST_P(GpuMemory, WhatWorldsLeaveInsideAPauseIsReturnedAfterIt) {
  connect();
  const std::size_t free = free_gpu_bytes();
  Tensor received = pass(1);
  GpuPause pause = pause_gpu(gpu).value();
  received = {};
  finish(sender_.leave());
  finish(receiver_.leave());
  pause.end();
  until([&] { return free_gpu_bytes() >= free; });
}

TEST_F(GpuTest, ADroppedTensorOfTheProgramsOwnOutlivesItsKernels) {
  const World world = join_here(gpu_options(Backend::tcp));
  const Tensor seen = blank(small).to(gpu);
  Tensor whole_batch = Tensor::empty({64 * mib}, uint8, gpu);
  whole_batch.view({small}).copy_from(numbered(1));
  SlowKernel kernel;
  kernel.then_copy(seen, whole_batch.view({small}));
  whole_batch = {};
  const Tensor next = Tensor::empty({64 * mib}, uint8, gpu);
  next.view({small}).copy_from(numbered(2));
  std::this_thread::sleep_for(moment);
  kernel.finish();
  EXPECT_EQ(number_on_gpu(seen), 1);
}

TEST_F(GpuTest, AGpuWithoutPoolsReusesItsMemory) {
  REQUIRE_DOUBLE();
  const WorldOptions shared = gpu_options(Backend::tcp);
  const World world = join_here(shared);
  DrivenProcess peer = start_process({{"GPU_DOUBLE_MEMORY_POOLS", "0"}});
  admit(peer, shared, world);
  const int frees = peer.run("gauge", "frees");
  for (int round = 0; round < 3; ++round) talk(world, peer);
  EXPECT_EQ(peer.run("gauge", "frees"), frees);
  peer.run("leave");
  EXPECT_GT(peer.run("gauge", "synchronizing_frees"), 0);
}

TEST_F(GpuTest, AnIdleStreamNeedsNoEvent) {
  REQUIRE_DOUBLE();
  const Tensor tensor = numbered_on_gpu(1, small);
  const GaugeChanges changes;
  EXPECT_EQ(number_on_gpu(tensor), 1);
  EXPECT_EQ(changes["event_records"], 0);
}

TEST_F(GpuTest, AStreamIsRecordedOnlyForManyworldsOwnMemory) {
  const Tensor own = numbered_on_gpu(1, small);
  EXPECT_TRUE(record_stream(own, {}));
  EXPECT_TRUE(record_stream(numbered(1), {}));
  EXPECT_TRUE(is(record_stream({}, {}).error(), Errc::invalid_argument));

  const OnGpu current;
  CUdeviceptr address = 0;
  CALL_CUDA(cuMemAlloc, &address, small);
  const Error error =
      record_stream(Tensor::borrow(reinterpret_cast<void*>(address), {small}, uint8, {}, gpu), {})
          .error();
  EXPECT_TRUE(is(error, Errc::invalid_argument));
  EXPECT_TRUE(contains(error.cause, "did not allocate"));
  CALL_CUDA(cuMemFree, address);

  if (gpus() == 1) return;
  const OnGpu other(1);
  CUstream foreign = nullptr;
  CALL_CUDA(cuStreamCreate, &foreign, CU_STREAM_NON_BLOCKING);
  EXPECT_TRUE(is(record_stream(own, {foreign}).error(), Errc::invalid_argument));
  EXPECT_TRUE(is(thrown_by([&] { (void)own.to(cpu, {foreign}); }), Errc::invalid_argument));
  CALL_CUDA(cuStreamDestroy, foreign);
}

}  // namespace
}  // namespace manyworld::test
