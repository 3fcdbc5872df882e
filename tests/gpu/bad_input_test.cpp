// Each thing that can be wrong with a GPU set-up is a typed error that names its cause, and the
// process and its other worlds go on.
#include <fstream>

#include "gpu/suite.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

::testing::AssertionResult is(const Result<int>& result, Errc code, std::string_view cause) {
  if (result) return ::testing::AssertionFailure() << "it succeeded";
  const auto typed = test::is(result.error(), code);
  return typed ? contains(result.error().cause, cause) : typed;
}
using test::is;

/// Takes all of the GPU's free memory, to the last MiB.
std::vector<Tensor> exhaust_gpu() {
  std::vector<Tensor> hoard;
  for (std::size_t bytes = free_gpu_bytes(); bytes >= mib;) {
    try {
      hoard.push_back(Tensor::empty({static_cast<std::int64_t>(bytes)}, uint8, gpu));
    } catch (const Exception& error) {
      EXPECT_TRUE(is(error.error(), Errc::resource_exhausted));
      bytes /= 2;
    }
  }
  return hoard;
}

class GpuBadInput : public GpuTest {
 protected:
  /// Shows that `process` can still be a member of a world on the CPU.
  void expect_alive(DrivenProcess& process) {
    const WorldOptions shared = options(2, "other");
    const World world = join(shared, 0);
    process.join(shared, 1);
    process.post(0, 1, large);
    EXPECT_EQ(number_in(world.recv(1)), 1);
  }

  void expect_no_gpu(const Environment& environment, std::string_view cause) {
    DrivenProcess process(environment);
    EXPECT_TRUE(is(process.ask("gpu_count"), Errc::unavailable, cause));
    EXPECT_TRUE(is(process.ask("warm_up", 0), Errc::unavailable, cause));
    for (const Backend backend : {Backend::automatic, Backend::nccl}) {
      EXPECT_TRUE(is(process.try_join(gpu_options(backend), 0), Errc::unavailable, cause));
    }
    expect_alive(process);
  }

  void expect_no_nccl(const Environment& environment, std::string_view cause) {
    DrivenProcess process(environment);
    EXPECT_TRUE(is(process.try_join(gpu_options(Backend::nccl), 0), Errc::unavailable, cause));
    const WorldOptions shared = gpu_options(Backend::automatic);
    const World world = join_here(shared);
    admit(process, shared, world);
    talk(world, process);
  }

  /// The member that dials is turned away, and the host then admits a good one.
  void expect_incompatible(const Environment& environment, Device device, std::string_view cause) {
    WorldOptions shared = gpu_options(Backend::nccl);
    const World world = join_here(shared);
    DrivenProcess process(environment);
    shared.device = device;
    process.join(shared, 1);
    EXPECT_TRUE(is(process.ask("closed"), Errc::incompatible, cause));
    expect_alive(process);
    DrivenProcess good = start_peer(shared, world);
    talk(world, good);
  }
};

TEST_F(GpuBadInput, NoDriver) {
  expect_no_gpu({{"LD_LIBRARY_PATH", folder_without("libcuda")}}, "libcuda.so.1");
}

TEST_F(GpuBadInput, NoVisibleGpu) { expect_no_gpu({{"CUDA_VISIBLE_DEVICES", ""}}, "NO_DEVICE"); }

TEST_F(GpuBadInput, ADriverThatDoesNotStart) {
  REQUIRE_DOUBLE();
  expect_no_gpu({{"GPU_DOUBLE_INIT_ERROR", std::to_string(CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)}},
                "DRIVER_MISMATCH");
}

TEST_F(GpuBadInput, NoNccl) {
  expect_no_nccl({{"LD_LIBRARY_PATH", folder_without("libnccl")}}, "libnccl.so.2");
}

TEST_F(GpuBadInput, NcclCommIdIsSet) {
  expect_no_nccl({{"NCCL_COMM_ID", reserve_port().address()}}, "NCCL_COMM_ID");
}

TEST_F(GpuBadInput, NcclCommBlockingIsSet) {
  expect_no_nccl({{"NCCL_COMM_BLOCKING", "1"}}, "NCCL_COMM_BLOCKING");
}

TEST_F(GpuBadInput, NcclLaunchOrderImplicitIsSet) {
  expect_no_nccl({{"NCCL_LAUNCH_ORDER_IMPLICIT", "1"}}, "NCCL_LAUNCH_ORDER_IMPLICIT");
}

TEST_F(GpuBadInput, AHarmfulSettingIsInOneOfNcclsFiles) {
  const TemporaryDirectory home;
  const std::string file = home.path() + "/.nccl.conf";
  std::ofstream(file) << "#NCCL_COMM_ID=127.0.0.1:1\nNCCL_COMM_BLOCKING=0x1\r\n";
  const std::string cause = "NCCL_COMM_BLOCKING is set in " + file;
  expect_no_nccl({{"NCCL_CONF_FILE", file}}, cause);
  const WorldOptions shared = gpu_options(Backend::nccl);
  Environment at_home{{"HOME", home.path()}, {"NCCL_CONF_FILE", ""}};
  EXPECT_TRUE(is(DrivenProcess(at_home).try_join(shared, 0), Errc::unavailable, cause));
  at_home["NCCL_COMM_BLOCKING"] = "0";
  EXPECT_TRUE(DrivenProcess(at_home).try_join(shared, 0));
}

TEST_F(GpuBadInput, TheNamedNcclIsMissing) {
  expect_no_nccl({{"MANYWORLD_NCCL_LIBRARY", "/no/such/libnccl.so"}}, "/no/such/libnccl.so");
}

TEST_F(GpuBadInput, ALimitOnThreadBlocksIsOutOfRangeOrDiffers) {
  for (const auto& [name, option] :
       {std::pair{"nccl_message_max_ctas", &WorldOptions::nccl_message_max_ctas},
        std::pair{"nccl_collective_max_ctas", &WorldOptions::nccl_collective_max_ctas}}) {
    WorldOptions shared = gpu_options(Backend::nccl, name);
    for (const int wrong : {-1, 65}) {
      shared.*option = wrong;
      const Error error = thrown_by([&] { join_here(shared); });
      EXPECT_TRUE(is(error, Errc::invalid_argument, name));
    }
    shared.*option = 64;
    const World world = join_here(shared);
    DrivenProcess with_defaults = start_process();
    shared.device = cuda(1 % gpus());
    with_defaults.join(shared, 1);
    EXPECT_TRUE(is(with_defaults.ask("closed"), Errc::incompatible, name));
  }
}

TEST_F(GpuBadInput, TwoNcclRanksOnMigSlicesOfOneCard) {
  REQUIRE_DOUBLE();
  const auto send_between = [&](int first, int second, const char* version) {
    const Environment sliced{{"GPU_DOUBLE_SLICES_PER_CARD", "2"},
                             {"GPU_DOUBLE_NCCL_VERSION", version}};
    WorldOptions shared = gpu_options(Backend::nccl);
    DrivenProcess host(sliced);
    DrivenProcess member(sliced);
    shared.device = cuda(first);
    host.join(shared, 0);
    shared.device = cuda(second);
    member.join(shared, 1);
    host.post(1, 7);
    return member.ask("receive", 0);
  };
  EXPECT_TRUE(is(send_between(0, 1, "22907"), Errc::incompatible, "MIG slices of one card"));
  EXPECT_EQ(send_between(1, 2, "22907").value(), 7);
  EXPECT_EQ(send_between(0, 1, "23003").value(), 7);
}

TEST_F(GpuBadInput, AnNcclThatIsTooOld) {
  REQUIRE_DOUBLE();
  expect_no_nccl({{"GPU_DOUBLE_NCCL_VERSION", "22605"}}, "version 2.26.5, and NCCL 2.27.3");
  DrivenProcess oldest(Environment{{"GPU_DOUBLE_NCCL_VERSION", "22703"}});
  EXPECT_TRUE(oldest.try_join(gpu_options(Backend::nccl), 0));
}

TEST_F(GpuBadInput, DifferentNcclVersions) {
  REQUIRE_DOUBLE();
  expect_incompatible({{"GPU_DOUBLE_NCCL_VERSION", "22705"}}, cuda(1), "2.27.5");
}

TEST_F(GpuBadInput, TwoNcclRanksOnOneGpu) { expect_incompatible({}, gpu, "same GPU"); }

TEST_F(GpuBadInput, ADeviceThatDoesNotExist) {
  const auto [host, member] = form_pair(options(2, "other"));
  float value = 0;
  for (const Device missing : {cuda(gpus()), cuda(-1)}) {
    WorldOptions wrong = gpu_options(Backend::automatic);
    wrong.device = missing;
    const Tensor tensor = Tensor::borrow(&value, {1}, float32, {}, missing);
    for (const Error& error :
         {thrown_by([&] { join_here(wrong); }),
          thrown_by([&] { Tensor::empty({1}, float32, missing); }), warm_up(missing).error(),
          failure(host.send(tensor, 1)), failure(host.recv_into(tensor, 1))}) {
      EXPECT_TRUE(is(error, Errc::invalid_argument));
      EXPECT_TRUE(contains(error.cause, to_string(missing)));
    }
  }
  talk(host, member);
}

TEST_P(GpuRoutes, APointerThatIsNotOnItsTensorsGpuIsRefused) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  const Tensor on_host = blank(large);
  const Tensor on_gpu = numbered_on_gpu(1);
  const auto claim = [](const Tensor& memory, Device device) {
    return Tensor::borrow(memory.data(), {memory.numel()}, uint8, {}, device);
  };
  std::vector<std::pair<Tensor, std::string>> cases{{claim(on_host, gpu), "host memory"}};
  if (gpus() > 1) cases.emplace_back(claim(on_gpu, cuda(1)), "cuda:0");
  for (const auto& each : cases) {
    const Tensor& wrong = each.first;
    for (const Error& error :
         {failure(world.send({on_gpu, wrong}, 1)), failure(world.recv_into(wrong, 1)),
          thrown_by([&] { (void)wrong.to(cpu); })}) {
      EXPECT_TRUE(is(error, Errc::invalid_argument));
      EXPECT_TRUE(contains(error.cause, each.second));
    }
  }
  talk(world, peer);
}

TEST_P(GpuRoutes, WithNoGpuMemoryAReceiveFailsAndItsMessageStays) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  const auto [host, member] = form_pair(options(2, "other"));
  DrivenProcess peer = start_peer(shared, world);
  peer.post(0, 1, large);
  const Message kept_from_the_pool = finish(world.recv(1));
  for (const int number : {2, 3}) peer.post(0, number, large);
  await_queued(world, 1, 2);
  {
    const std::vector<Tensor> hoard = exhaust_gpu();
    const Error error = failure(world.recv(1));
    EXPECT_TRUE(is(error, Errc::resource_exhausted, world, 1));
    EXPECT_TRUE(contains(error.cause, "GPU memory"));
    talk(host, member);
  }
  EXPECT_EQ(number_on_gpu(world.recv(1)), 2);
  EXPECT_EQ(number_on_gpu(world.recv(1)), 3);
  EXPECT_EQ(status_of(world, 1).counters.losses, 0U);
}

TEST_P(GpuRoutes, WithNoGpuMemoryForItsChannelASendFailsAndTheWorldHeals) {
  if (!GetParam().gpu_route) GTEST_SKIP() << "staging has no channel";
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  const Tensor tensor = numbered_on_gpu(1);
  peer.post_receive(0, large);
  {
    const std::vector<Tensor> hoard = exhaust_gpu();
    const Error error = failure(world.send(tensor, 1));
    EXPECT_TRUE(is(error, Errc::resource_exhausted, world, 1));
    EXPECT_TRUE(contains(error.cause, "memory"));
  }
  EXPECT_FALSE(peer.ask("received"));
  peer.wait_ready();
  await_peer(world, 1);
  talk(world, peer);
}

}  // namespace
}  // namespace manyworld::test
