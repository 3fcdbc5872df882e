// Which calls of the driver wait for a running kernel, and what waiting costs.
#include <algorithm>
#include <array>
#include <ctime>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "gpu/probes/probe.hpp"

namespace manyworld::test {
namespace {

using NamedCall = std::pair<std::string, std::function<void()>>;

constexpr std::size_t block_bytes = 4 * mib;

CUevent make_event(unsigned flags = CU_EVENT_DISABLE_TIMING) {
  CUevent event = nullptr;
  CALL_CUDA(cuEventCreate, &event, flags);
  return event;
}

CUdeviceptr allocate_block() {
  CUdeviceptr memory = 0;
  CALL_CUDA(cuMemAlloc, &memory, block_bytes);
  return memory;
}

void* allocate_pinned_block() {
  void* memory = nullptr;
  CALL_CUDA(cuMemHostAlloc, &memory, block_bytes, 0);
  return memory;
}

bool has_fired(CUevent event) {
  const CUresult state =
      reinterpret_cast<decltype(&cuEventQuery)>(cuda_symbol("cuEventQuery"))(event);
  if (state != CUDA_ERROR_NOT_READY) check_cuda(state, "cuEventQuery");
  return state == CUDA_SUCCESS;
}

/// Makes the call while a kernel runs, and while `free` is waiting for that kernel if it is given.
std::string during_a_kernel(const std::function<void()>& call,
                            const std::function<void()>& free = {}) {
  SlowKernel kernel;
  std::optional<TimedCall> freeing;
  std::string note;
  if (free && freeing.emplace(free).finding() != "waits") note = ", but the free did not wait";
  const TimedCall timed(call);
  const std::string finding = timed.finding();
  kernel.finish();
  timed.finish();
  if (freeing) freeing->finish();
  return finding + note;
}

void probe_behind_frees(const NamedCall& call) {
  const auto& [name, function] = call;
  const CUdeviceptr memory = allocate_block();
  found(name + " behind cuMemFree",
        during_a_kernel(function, [&] { CALL_CUDA(cuMemFree, memory); }));
  // This is the free that NCCL's abort makes.
  void* const pinned = allocate_pinned_block();
  found(name + " behind cuMemFreeHost",
        during_a_kernel(function, [&] { CALL_CUDA(cuMemFreeHost, pinned); }));
}

TEST_F(Probe, S1_CallsBehindAFreeThatWaitsForAKernel) {
  const OnGpu current;
  const ProbeStream stream;
  CUfunction idle = load_idle_kernel();
  launch(idle, stream.get());
  const CUdeviceptr from = allocate_block();
  const CUdeviceptr to = allocate_block();
  CUevent event = make_event();
  CALL_CUDA(cuEventRecord, event, stream.get());
  std::vector spare_events{make_event(), make_event()};

  const std::vector<NamedCall> calls{
      {"cuLaunchKernel", [&] { launch(idle, stream.get()); }},
      {"cuMemcpyAsync", [&] { CALL_CUDA(cuMemcpyAsync, to, from, block_bytes, stream.get()); }},
      {"cuEventCreate", [] { make_event(); }},
      {"cuEventRecord", [&] { CALL_CUDA(cuEventRecord, event, stream.get()); }},
      {"cuEventQuery", [&] { has_fired(event); }},
      {"cuEventDestroy",
       [&] {
         CALL_CUDA(cuEventDestroy, spare_events.back());
         spare_events.pop_back();
       }},
      {"cuMemAlloc", allocate_block},
      {"cuMemHostAlloc", allocate_pinned_block}};
  for (const NamedCall& call : calls) probe_behind_frees(call);
}

TEST_F(Probe, S1_StreamOrderedMemoryDuringAKernel) {
  if (!driver_has("cuMemAllocAsync")) GTEST_SKIP() << "the driver lacks cuMemAllocAsync";
  const OnGpu current;
  const ProbeStream stream;
  const NamedCall call{"cuMemAllocAsync and cuMemFreeAsync", [&] {
                         CUdeviceptr memory = 0;
                         CALL_CUDA(cuMemAllocAsync, &memory, block_bytes, stream.get());
                         CALL_CUDA(cuMemFreeAsync, memory, stream.get());
                       }};
  found(call.first + " during a kernel", during_a_kernel(call.second));
  probe_behind_frees(call);
}

TEST_F(Probe, S2_MappingStagingMemoryDuringAKernel) {
  const OnGpu current;
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  std::size_t bytes = 0;
  CALL_CUDA(cuMemGetAllocationGranularity, &bytes, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM);
  CUmemGenericAllocationHandle memory = 0;
  CUdeviceptr address = 0;

  const std::vector<NamedCall> calls{
      {"cuMemCreate", [&] { CALL_CUDA(cuMemCreate, &memory, bytes, &properties, 0); }},
      {"cuMemAddressReserve", [&] { CALL_CUDA(cuMemAddressReserve, &address, bytes, 0, 0, 0); }},
      {"cuMemMap", [&] { CALL_CUDA(cuMemMap, address, bytes, 0, memory, 0); }},
      {"cuMemSetAccess", [&] { CALL_CUDA(cuMemSetAccess, address, bytes, &access, 1); }},
      {"cuMemUnmap", [&] { CALL_CUDA(cuMemUnmap, address, bytes); }},
      {"cuMemRelease", [&] { CALL_CUDA(cuMemRelease, memory); }},
      {"cuMemAddressFree", [&] { CALL_CUDA(cuMemAddressFree, address, bytes); }}};
  for (const auto& [name, call] : calls) found(name + " during a kernel", during_a_kernel(call));
}

/// Streams share a few hardware queues, so some of these share one with any busy stream.
class ManyStreams {
 public:
  ManyStreams() {
    launch(idle_, nullptr);
    CALL_CUDA(cuCtxSynchronize, );
  }

  /// How many do not get a kernel through now.
  [[nodiscard]] std::string count_held_up() const {
    std::vector<CUevent> events;
    for (const ProbeStream& stream : streams_) {
      launch(idle_, stream.get());
      CALL_CUDA(cuEventRecord, events.emplace_back(make_event()), stream.get());
    }
    std::this_thread::sleep_for(blocked_after());
    return std::to_string(std::ssize(events) - std::ranges::count_if(events, has_fired)) + " of " +
           std::to_string(events.size());
  }

 private:
  CUfunction idle_ = load_idle_kernel();
  std::array<ProbeStream, 40> streams_;
};

TEST_F(Probe, S3_StreamsThatABusyStreamHoldsUp) {
  const OnGpu current;
  const ManyStreams others;
  const Tensor from = numbered_on_gpu(1);
  const Tensor to = numbered_on_gpu(2);
  {
    const SlowKernel kernel;
    found("streams held up by a kernel", others.count_held_up());
    kernel.then_copy(to, from);
    found("streams held up by a kernel with a copy behind it", others.count_held_up());
  }
  EXPECT_EQ(number_on_gpu(to), 1);

  Latch latch;
  const ProbeStream blocked;
  const CUhostFn wait = [](void* held) { static_cast<const Latch*>(held)->pass(); };
  CALL_CUDA(cuLaunchHostFunc, blocked.get(), wait, &latch);
  found("streams held up by a host function", others.count_held_up());
  latch.open();
}

TEST_F(Probe, S5_AnEventInAnIdleStream) {
  constexpr int tries = 100;
  const OnGpu current;
  const ProbeStream stream;
  CUevent event = make_event();
  int fired_at_once = 0;
  Duration total{};
  for (int i = 0; i < tries; ++i) {
    const ProbeClock::time_point start = ProbeClock::now();
    CALL_CUDA(cuEventRecord, event, stream.get());
    fired_at_once += has_fired(event) ? 1 : 0;
    while (!has_fired(event)) ASSERT_LT(ProbeClock::now() - start, patience);
    total += ProbeClock::now() - start;
  }
  found("fired by the first query", std::to_string(fired_at_once) + " of " + std::to_string(tries));
  found("mean time from record to fired", in_microseconds(total / tries));
}

TEST_F(Probe, S8_TheCpuThatAWaitTakes) {
  const OnGpu current;
  const Tensor tensor = numbered_on_gpu(1, small);
  const auto wait_for_event = [](unsigned flags) {
    CUevent event = make_event(flags);
    CALL_CUDA(cuEventRecord, event, nullptr);
    CALL_CUDA(cuEventSynchronize, event);
  };
  const std::vector<NamedCall> waits{
      {"cuStreamSynchronize", [] { CALL_CUDA(cuStreamSynchronize, nullptr); }},
      {"cuCtxSynchronize", [] { CALL_CUDA(cuCtxSynchronize, ); }},
      {"cuEventSynchronize", [&] { wait_for_event(CU_EVENT_DEFAULT); }},
      {"cuEventSynchronize, blocking", [&] { wait_for_event(CU_EVENT_BLOCKING_SYNC); }},
      {"Tensor::to", [&] { std::ignore = tensor.to(cpu); }}};
  for (const auto& [name, wait] : waits) {
    SlowKernel kernel(SlowKernel::In::default_stream);
    const TimedCall waiting(wait);
    const std::clock_t before = std::clock();
    EXPECT_EQ(waiting.finding(), "waits") << name;
    const Duration used = 1us * ((std::clock() - before) * 1'000'000 / CLOCKS_PER_SEC);
    kernel.finish();
    waiting.finish();
    found(name, std::to_string(100 * used / blocked_after()) + "% of a core");
  }
}

}  // namespace
}  // namespace manyworld::test
