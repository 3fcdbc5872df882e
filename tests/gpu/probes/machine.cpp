// The first checks on a machine: what it has, and whether a message gets through on each route.
#include <dlfcn.h>
#include <nccl.h>

#include <array>

#include "gpu/probes/probe.hpp"

namespace manyworld::test {
namespace {

using Machine = GpuTest;

std::string library_of(const void* function) {
  Dl_info library{};
  return ::dladdr(function, &library) != 0 ? library.dli_fname : "an unknown file";
}

TEST_F(Machine, HasAGpuAndNccl) {
  found("Manyworld", library_of(reinterpret_cast<const void*>(&gpu_count)));
  int version = 0;
  CALL_CUDA(cuDriverGetVersion, &version);
  found("CUDA " + std::to_string(version), library_of(cuda_symbol("cuInit")));
  for (int index = 0; index < gpus(); ++index) {
    const OnGpu current(index);
    std::array<char, 256> name{};
    std::size_t free = 0;
    std::size_t total = 0;
    CALL_CUDA(cuDeviceGetName, name.data(), static_cast<int>(name.size()), index);
    CALL_CUDA(cuMemGetInfo, &free, &total);
    found(to_string(cuda(index)), std::string(name.data()) + ", " + std::to_string(free / mib) +
                                      " of " + std::to_string(total / mib) + " MiB free");
  }
  ASSERT_EQ(NCCL_FUNCTION(ncclGetVersion)(&version), ncclSuccess);
  found("NCCL " + std::to_string(version), library_of(nccl_symbol("ncclGetVersion")));
  found("warm_up", in_microseconds(TimedCall([] { warm_up(gpu).value(); }).finish()));
}

TEST_P(GpuRoutes, OneMessageGoesEachWay) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);
  EXPECT_TRUE(carried_by(world, GetParam().payload));
  found(GetParam().name, status_of(world, 1).gpu_route_reason);
}

}  // namespace
}  // namespace manyworld::test
