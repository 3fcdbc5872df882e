// What two processes that share a GPU do to each other, and which of NCCL's settings are refused.
#include <algorithm>
#include <fstream>
#include <map>
#include <vector>

#include "gpu/probes/probe.hpp"
#include "process/scratch.hpp"

namespace manyworld::test {
namespace {

std::string verdict(const Result<int>& answer) {
  return answer ? "succeeds" : answer.error().message();
}

TEST_F(Probe, S4_APeerWhileThisProcessHoldsAllGpuMemory) {
  const WorldOptions shared = gpu_options(Backend::automatic);
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);

  const OnGpu current;
  const auto allocate = reinterpret_cast<decltype(&cuMemAlloc)>(cuda_symbol("cuMemAlloc_v2"));
  std::vector<CUdeviceptr> hoard;
  for (std::size_t bytes = 64 * gib; bytes >= 2 * mib; bytes /= 2) {
    for (CUdeviceptr memory = 0; allocate(&memory, bytes) == CUDA_SUCCESS;) hoard.push_back(memory);
  }
  EXPECT_FALSE(hoard.empty());
  CUdeviceptr tiny = 0;
  found("64 more bytes here", allocate(&tiny, small) == CUDA_SUCCESS ? "succeeds" : "fails");
  found("64 bytes in the peer", verdict(peer.ask("post", 0, 3, small, 1)));
  found("64 MiB in the peer", verdict(peer.ask("post", 0, 3, 64 * mib, 1)));

  for (const CUdeviceptr memory : hoard) CALL_CUDA(cuMemFree, memory);
  peer.post(0, 4, large);
  EXPECT_EQ(number_on_gpu(world.recv(1)), 4);
}

/// The median, which includes a command to the peer.
Duration round_trip(const World& world, DrivenProcess& peer, const Tensor& out, const Tensor& in) {
  std::vector<Duration> trips(on_double() ? 3 : 101);
  for (Duration& trip : trips) {
    const ProbeClock::time_point start = ProbeClock::now();
    Work<Message> receive = world.recv_into(in, 1);
    Work<void> send = world.send(out, 1);
    peer.run("echo", 0);
    finish(receive);
    trip = ProbeClock::now() - start;
    finish(send);
  }
  std::ranges::sort(trips);
  return trips[trips.size() / 2];
}

TEST_F(Probe, S7_ARoundTripOf64KiBOnOneGpu) {
  for (const Backend backend : {Backend::automatic, Backend::tcp}) {
    const std::string route = backend == Backend::tcp ? "staged" : "cuda_ipc";
    const WorldOptions shared = gpu_options(backend, route);
    const World world = join_here(shared);
    DrivenProcess peer = start_peer(shared, world);
    const Tensor out = numbered_on_gpu(1, 64 * kib);
    const Tensor in = numbered_on_gpu(2, 64 * kib);
    found(route + " on an idle GPU", in_microseconds(round_trip(world, peer, out, in)));
    SlowKernel kernel;
    found(route + " during a kernel", in_microseconds(round_trip(world, peer, out, in)));
    kernel.finish();
    EXPECT_EQ(number_on_gpu(in), 1);
  }
}

TEST_F(Probe, S9_NcclSettingsThatWouldChainOrBlockCommunicators) {
  const tools::TemporaryDirectory folder;
  const std::string file = folder.path() + "/nccl.conf";
  for (const std::string name : {"NCCL_LAUNCH_ORDER_IMPLICIT", "NCCL_COMM_BLOCKING"}) {
    std::ofstream(file) << name << "=1\n";
    const std::map<std::string, Environment> places{{"the environment", {{name, "1"}}},
                                                    {"nccl.conf", {{"NCCL_CONF_FILE", file}}}};
    for (const auto& [place, environment] : places) {
      const Result<int> joined = start_process(environment).try_join(gpu_options(Backend::nccl), 0);
      EXPECT_TRUE(joined || is(joined.error(), Errc::unavailable));
      found(std::string("join with ").append(name).append("=1 in ").append(place), verdict(joined));
    }
  }
}

}  // namespace
}  // namespace manyworld::test
