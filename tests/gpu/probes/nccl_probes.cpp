// When NCCL's abort frees its memory, and so waits for the GPU.
#include <nccl.h>

#include <thread>

#include "gpu/probes/probe.hpp"

namespace manyworld::test {
namespace {

void require_nccl(ncclResult_t result) {
  if (result == ncclSuccess || result == ncclInProgress) return;
  give_up(std::string("NCCL failed: ") + NCCL_FUNCTION(ncclGetErrorString)(result));
}

/// A non-blocking communicator of one rank, as Manyworld configures its own.
ncclComm_t make_lone_communicator() {
  ncclUniqueId id{};
  require_nccl(NCCL_FUNCTION(ncclGetUniqueId)(&id));
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.size = offsetof(ncclConfig_t, netName) + sizeof config.netName;
  config.version = NCCL_VERSION(2, 17, 0);
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  require_nccl(NCCL_FUNCTION(ncclCommInitRankConfig)(&comm, 1, id, 0, &config));
  until([&] {
    ncclResult_t state = ncclSuccess;
    require_nccl(NCCL_FUNCTION(ncclCommGetAsyncError)(comm, &state));
    require_nccl(state);
    return state == ncclSuccess;
  });
  return comm;
}

/// NCCL's proxy thread looks at its abort flag twice a second.
Duration longest_abort() { return on_double() ? moment : 1500ms; }

TEST_F(Probe, S6_AnAbortWaitsForAKernelThatStartsAfterIt) {
  SlowKernel().finish();  // Loads it now.
  const Latch aborting;
  aborting.open();
  const TimedCall abort([&] {
    ncclComm_t comm = make_lone_communicator();
    aborting.pass();
    require_nccl(NCCL_FUNCTION(ncclCommAbort)(comm));
  });
  aborting.await_arrival();
  std::this_thread::sleep_for(longest_abort() / 50);
  SlowKernel kernel;
  std::this_thread::sleep_for(longest_abort());
  found("an abort, when a kernel starts just after it", abort.finding());
  kernel.finish();
  abort.finish();
}

// Manyworld stops a communicator by aborting it in a group that it leaves open.
TEST_F(Probe, S6_AnAbortInAnOpenGroupFreesNothingUntilTheGroupEnds) {
  const OnGpu current;
  ncclComm_t comm = make_lone_communicator();
  const ProbeStream stream;
  const Tensor tensor = Tensor::empty({1}, int32, gpu);
  const std::size_t free_before = free_gpu_bytes();
  const auto freed = [&] {
    const auto bytes = static_cast<std::int64_t>(free_gpu_bytes() - free_before);
    return std::to_string(bytes / static_cast<std::int64_t>(kib)) + " KiB freed";
  };

  SlowKernel kernel;
  ProbeClock::time_point start = ProbeClock::now();
  require_nccl(NCCL_FUNCTION(ncclGroupStart)());
  require_nccl(NCCL_FUNCTION(ncclCommAbort)(comm));
  found("an abort in an open group, during a kernel", in_microseconds(ProbeClock::now() - start));
  std::this_thread::sleep_for(longest_abort());
  const TimedCall other_work([&] {
    CALL_CUDA(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(tensor.data()), 0, 1, stream.get());
  });
  found("other work while the group is open", other_work.finding());
  kernel.finish();
  other_work.finish();
  found("before the group ends", freed());

  start = ProbeClock::now();
  require_nccl(NCCL_FUNCTION(ncclGroupEnd)());
  found("the end of the group", in_microseconds(ProbeClock::now() - start) + ", " + freed());
}

}  // namespace
}  // namespace manyworld::test
