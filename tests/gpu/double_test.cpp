// Shows that the double misbehaves as the real libraries do, so that passing on it means something.
#include <cuda.h>
#include <gtest/gtest.h>
#include <nccl.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <future>
#include <semaphore>
#include <stdexcept>
#include <thread>
#include <vector>

extern "C" void gpu_double_set(const char* name, std::int64_t value);
extern "C" std::int64_t gpu_double_get(const char* name);

namespace {

using namespace std::chrono_literals;

constexpr std::size_t size = std::size_t{2} << 20U;
constexpr auto moment = 30ms;

/// Takes a CUresult or an ncclResult_t.
void check(int result) {
  if (result != 0) throw std::runtime_error("a call failed with " + std::to_string(result));
}

void until(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + 30s;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) throw std::runtime_error("it never held");
    std::this_thread::sleep_for(200us);
  }
}

void use_device(int index) {
  CUcontext context = nullptr;
  check(cuInit(0));
  check(cuDevicePrimaryCtxRetain(&context, index));
  check(cuCtxSetCurrent(context));
}

/// A stream and two buffers on one device, and perhaps a rank of a communicator.
struct Side {
  explicit Side(int index) : device(index) {
    use_device(device);
    check(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    check(cuMemAlloc(&out, size));
    check(cuMemAlloc(&in, size));
    check(cuMemsetD8Async(out, 7, size, stream));
    check(cuStreamSynchronize(stream));
  }

  ncclResult_t init(const ncclUniqueId& id, int rank) {
    use_device(device);
    peer = 1 - rank;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return ncclCommInitRankConfig(&comm, 2, id, rank, &config);
  }
  ncclResult_t send(std::size_t bytes = size) const {
    return ncclSend(reinterpret_cast<void*>(out), bytes, ncclUint8, peer, comm, stream);
  }
  ncclResult_t receive() const {
    return ncclRecv(reinterpret_cast<void*>(in), size, ncclUint8, peer, comm, stream);
  }
  void exchange() const {
    check(ncclGroupStart());
    check(send());
    check(receive());
    ASSERT_EQ(ncclGroupEnd(), ncclInProgress);
  }
  ncclResult_t all_reduce() const {
    return ncclAllReduce(reinterpret_cast<void*>(out), reinterpret_cast<void*>(in), size, ncclUint8,
                         ncclSum, comm, stream);
  }
  [[nodiscard]] ncclResult_t state() const {
    ncclResult_t result = ncclSuccess;
    check(ncclCommGetAsyncError(comm, &result));
    return result;
  }
  ncclResult_t await_call() const {
    until([this] { return state() != ncclInProgress; });
    return state();
  }
  [[nodiscard]] bool stays_busy() const {
    std::this_thread::sleep_for(moment);
    return cuStreamQuery(stream) == CUDA_ERROR_NOT_READY;
  }
  void fill(CUdeviceptr buffer, unsigned char value) const {
    check(cuMemsetD8Async(buffer, value, size, stream));
  }
  /// How many bytes of `in` have this value, once the stream has finished.
  [[nodiscard]] std::size_t received(char value) const {
    std::vector<char> bytes(size);
    check(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(bytes.data()), in, size, stream));
    check(cuStreamSynchronize(stream));
    return static_cast<std::size_t>(std::ranges::count(bytes, value));
  }
  void hold(std::binary_semaphore& latch) const {
    const auto wait = [](void* held) { static_cast<std::binary_semaphore*>(held)->acquire(); };
    check(cuLaunchHostFunc(stream, wait, &latch));
  }
  void abort() const {
    use_device(device);
    check(ncclCommAbort(comm));
  }

  int device;
  int peer = 0;
  CUstream stream = nullptr;
  CUdeviceptr out = 0;
  CUdeviceptr in = 0;
  ncclComm_t comm = nullptr;
};

ncclUniqueId new_id() {
  ncclUniqueId id{};
  check(ncclGetUniqueId(&id));
  return id;
}

/// Two ranks that have met, and unless `lazy` have connected both directions.
struct Pair {
  explicit Pair(bool lazy = false) {
    const ncclUniqueId id = new_id();
    a.init(id, 0);
    b.init(id, 1);
    await_call();
    if (lazy) return;
    a.exchange();
    b.exchange();
    await_call();
    if (a.received(7) != size || b.received(7) != size) throw std::runtime_error("wrong bytes");
  }
  void await_call() const {
    check(a.await_call());
    check(b.await_call());
  }

  Side a{0};
  Side b{1};
};

bool stays_blocked(const std::future<void>& call) {
  return call.wait_for(2 * moment) == std::future_status::timeout;
}

class Double : public ::testing::Test {
 protected:
  Double() { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

TEST_F(Double, TheCpuCannotTouchDeviceMemory) {
  const Side side(0);
  EXPECT_DEATH(*reinterpret_cast<volatile char*>(side.in) = 1, "");
}

TEST_F(Double, CallsCheckTheirContextBoundsAndMemory) {
  const Side side(0);
  CUdeviceptr address = 0;
  EXPECT_EQ(cuMemcpyAsync(side.in + 1, side.out, size, side.stream), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemAlloc(&address, std::size_t{1} << 40U), CUDA_ERROR_OUT_OF_MEMORY);
  check(cuCtxSetCurrent(nullptr));
  EXPECT_EQ(cuMemAlloc(&address, 1), CUDA_ERROR_INVALID_CONTEXT);
}

TEST_F(Double, AFreeWaitsForEveryStream) {
  const Side side(0);
  std::binary_semaphore latch(0);
  side.hold(latch);
  auto freeing = std::async(std::launch::async, [&] {
    use_device(0);
    check(cuMemFree(side.out));
  });
  EXPECT_TRUE(stays_blocked(freeing));
  latch.release();
  freeing.get();
}

TEST_F(Double, WorkOnUnmappedMemoryFailsTheTest) {
  const auto fill_after_unmap = [] {
    const Side side(0);
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CUmemGenericAllocationHandle handle = 0;
    CUdeviceptr address = 0;
    check(cuMemCreate(&handle, size, &properties, 0));
    check(cuMemAddressReserve(&address, size, 0, 0, 0));
    check(cuMemMap(address, size, 0, handle, 0));
    check(cuMemSetAccess(address, size, &access, 1));
    std::binary_semaphore latch(0);
    side.hold(latch);
    side.fill(address, 1);
    const std::jthread releaser([&] {
      until([] { return gpu_double_get("pending_frees") > 0; });
      latch.release();
    });
    check(cuMemUnmap(address, size));
  };
  EXPECT_DEATH(fill_after_unmap(), "freed or unmapped");
}

TEST_F(Double, TwoRanksOnOneGpuAreRefused) {
  Side a(0);
  Side b(0);
  const ncclUniqueId id = new_id();
  EXPECT_EQ(a.init(id, 0), ncclInProgress);
  EXPECT_EQ(b.init(id, 1), ncclInProgress);
  EXPECT_EQ(a.await_call(), ncclInvalidUsage);
  EXPECT_EQ(b.await_call(), ncclInvalidUsage);
}

TEST_F(Double, MisuseOfACommunicatorFailsTheTest) {
  const Pair pair;
  CUevent event = nullptr;
  check(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  EXPECT_DEATH((pair.b.send(), pair.b.send()), "before the previous call");
  EXPECT_DEATH((pair.b.send(), cuEventRecord(event, pair.b.stream)), "not polled");
  EXPECT_DEATH(std::thread([&] { pair.b.await_call(); }).join(), "another thread");
  EXPECT_DEATH((pair.b.abort(), pair.b.await_call()), "was aborted");
}

TEST_F(Double, TheFirstTransferNeedsThePeer) {
  const Pair pair(/*lazy=*/true);
  EXPECT_EQ(pair.a.send(), ncclInProgress);
  std::this_thread::sleep_for(moment);
  EXPECT_EQ(pair.a.state(), ncclInProgress);
  pair.b.receive();
  pair.await_call();
  EXPECT_EQ(pair.b.received(7), size);
}

TEST_F(Double, CrossedSendsWaitForEverWithNoErrorUntilAnAbortFreesThem) {
  const Pair pair;
  pair.a.send();
  pair.b.send();
  pair.await_call();
  pair.a.receive();
  pair.b.receive();
  pair.await_call();
  for (const Side* side : {&pair.a, &pair.b}) {
    EXPECT_TRUE(side->stays_busy());
    EXPECT_EQ(side->state(), ncclSuccess);
  }
  for (const Side* side : {&pair.a, &pair.b}) {
    side->abort();
    EXPECT_EQ(cuStreamQuery(side->stream), CUDA_SUCCESS);
  }
}

TEST_F(Double, SizesAreNotChecked) {
  const Pair pair;
  pair.a.fill(pair.a.out, 8);
  pair.a.send(size - 100);
  pair.b.receive();
  pair.await_call();
  check(cuStreamSynchronize(pair.b.stream));
  EXPECT_EQ(pair.b.state(), ncclSuccess);
  EXPECT_GE(pair.b.received(8), size - 100);
}

TEST_F(Double, AnAbortedSenderMakesItsReceiverSucceedWithStaleBytes) {
  const Pair pair;
  pair.a.fill(pair.a.out, 8);
  gpu_double_set("nccl_budget", 0);
  pair.a.send();
  pair.b.receive();
  pair.await_call();
  until([] { return gpu_double_get("held") == 1; });
  pair.a.abort();
  gpu_double_set("nccl_budget", -1);
  EXPECT_EQ(pair.b.received(7), size);
  EXPECT_EQ(pair.b.state(), ncclSuccess);
}

TEST_F(Double, TheFirstCollectiveNeedsEveryRank) {
  const Pair pair;
  EXPECT_EQ(pair.a.all_reduce(), ncclInProgress);
  std::this_thread::sleep_for(moment);
  EXPECT_EQ(pair.a.state(), ncclInProgress);
  pair.b.all_reduce();
  pair.await_call();
  EXPECT_EQ(pair.a.received(14), size);
  EXPECT_EQ(pair.b.received(14), size);
}

TEST_F(Double, AnAbortedRankMakesTheOthersCollectiveSucceedWithAWrongResult) {
  const Pair pair;
  pair.b.fill(pair.b.out, 1);
  gpu_double_set("nccl_budget", 0);
  pair.a.all_reduce();
  pair.b.all_reduce();
  pair.await_call();
  until([] { return gpu_double_get("held") == 1; });
  pair.b.abort();
  gpu_double_set("nccl_budget", -1);
  use_device(0);
  EXPECT_LT(pair.a.received(8), size);
  EXPECT_EQ(pair.a.state(), ncclSuccess);
}

TEST_F(Double, AKernelQueuedAtAbortStillRunsAndLeavesPartialData) {
  const Pair pair;
  std::binary_semaphore latch(0);
  pair.b.fill(pair.b.in, 0);
  pair.b.hold(latch);
  pair.b.receive();
  pair.await_call();
  const std::jthread opener([&] {
    std::this_thread::sleep_for(moment);
    latch.release();
  });
  pair.b.abort();
  EXPECT_GT(pair.b.received(7), 0U);
  EXPECT_GT(pair.b.received(0), 0U);
}

TEST_F(Double, AWaitingKernelBlocksAbortsInitsAndFirstLaunches) {
  std::array<std::future<void>, 3> calls;
  std::binary_semaphore formed(0);
  std::binary_semaphore stuck(0);
  calls[0] = std::async(std::launch::async, [&] {
    const Pair other;
    formed.release();
    stuck.acquire();
    other.a.abort();
  });
  formed.acquire();
  const Pair pair;
  pair.a.receive();
  pair.await_call();
  stuck.release();
  calls[1] = std::async(std::launch::async, [] {
    use_device(0);
    ncclComm_t comm = nullptr;
    check(ncclCommInitRank(&comm, 1, new_id(), 0));
  });
  calls[2] = std::async(std::launch::async, [] {
    use_device(0);
    CUmodule module = nullptr;
    CUfunction kernel = nullptr;
    check(cuModuleLoadData(&module, ".entry idle() { ret; }"));
    check(cuModuleGetFunction(&kernel, module, "idle"));
    check(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr));
  });
  for (const auto& call : calls) EXPECT_TRUE(stays_blocked(call));
  pair.b.send();
  pair.await_call();
  for (auto& call : calls) call.get();
}

TEST_F(Double, APendingFreeHoldsUpTheDestructionOfAnEventButAPoolsFreeWaitsForNothing) {
  const Side side(0);
  const Side idle(0);
  CUevent event = nullptr;
  check(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  CUmemoryPool pool = nullptr;
  CUdeviceptr pooled = 0;
  check(cuMemPoolCreate(&pool, &properties));
  check(cuMemAllocFromPoolAsync(&pooled, size, pool, idle.stream));
  std::binary_semaphore latch(0);
  side.hold(latch);
  check(cuMemFreeAsync(pooled, idle.stream));
  check(cuStreamSynchronize(idle.stream));

  auto free = std::async(std::launch::async, [&] {
    use_device(0);
    check(cuMemFree(idle.out));
  });
  until([] { return gpu_double_get("pending_frees") == 1; });
  auto destroy = std::async(std::launch::async, [&] {
    use_device(0);
    check(cuEventDestroy(event));
  });
  EXPECT_TRUE(stays_blocked(destroy));
  latch.release();
  free.get();
  destroy.get();
}

TEST_F(Double, AnotherThreadSpoilsACaptureUnlessItIsRelaxedAndWaitsOnlyForItsOwnWork) {
  const Side capturing(0);
  const Side other(0);
  const auto spoils = [&](CUstreamCaptureMode mode, const std::function<CUresult()>& call) {
    check(cuStreamBeginCapture(capturing.stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    const CUresult result = std::async(std::launch::async, [&] {
                              use_device(0);
                              check(cuThreadExchangeStreamCaptureMode(&mode));
                              return call();
                            }).get();
    CUgraph graph = nullptr;
    const bool spoilt = cuStreamEndCapture(capturing.stream, &graph) != CUDA_SUCCESS;
    EXPECT_EQ(result, spoilt ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS);
    return spoilt;
  };
  const auto query = [&] { return cuStreamQuery(other.stream); };
  EXPECT_TRUE(spoils(CU_STREAM_CAPTURE_MODE_GLOBAL, query));
  EXPECT_FALSE(spoils(CU_STREAM_CAPTURE_MODE_RELAXED, query));
  EXPECT_TRUE(spoils(CU_STREAM_CAPTURE_MODE_RELAXED, [] { return cuCtxSynchronize(); }));
}

}  // namespace
