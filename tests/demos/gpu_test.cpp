// The demos with `--backend nccl`.
#include <csignal>

#include "demo.hpp"
#include "support/gpus.hpp"

namespace manyworld::test {
namespace {

class GpuDemo : public ::testing::Test {
 protected:
  /// Runs with `variables`, and on the double unless the real GPUs are under test.
  [[nodiscard]] Words command(const Program& program, const Words& variables,
                              const Words& flags) const {
    Words start{"env", "-u", "NCCL_HOSTID", "-u", "NCCL_SOCKET_IFNAME"};
    start.push_back("LD_LIBRARY_PATH=" + child_library_path());
    return start + variables + program.on(port_) +
           Words{"--backend",  "nccl", "--worldsize", "3",
                 "--interval", "0.01", "--timeout",   seconds(long_timeout)} +
           flags;
  }

  [[nodiscard]] const Port& port() const { return port_; }

  void expect_healing_on_one_gpu(const Program& program) const {
    const Words one_gpu{"CUDA_VISIBLE_DEVICES=0"};
    Demo demo(command(program, one_gpu, {}));
    demo.await(program.received(1));
    demo.await(program.received(2));
    EXPECT_EQ(demo.count_text("uses cuda:0. Ranks share a GPU"), 3U);
    EXPECT_EQ(demo.count_text("NCCL_HOSTID=manyworld/rank2 NCCL_SOCKET_IFNAME=lo"), 1U);

    ::kill(demo.pid_of(1), SIGKILL);
    demo.await(program.received(2), demo.await(program.aborted(1, 1)), 3);
    const Demo replacement(command(program, one_gpu, as_rank(1)));
    demo.await(program.received(1), demo.await(program.reconnected(1, 1)), 3);
  }

 private:
  Port port_;
};

TEST_F(GpuDemo, SingleWorldHealsOnOneGpu) { expect_healing_on_one_gpu(single_world()); }
TEST_F(GpuDemo, MultiWorldHealsOnOneGpu) { expect_healing_on_one_gpu(multi_world()); }

TEST_F(GpuDemo, RanksTakeTheGpusInTurnAndTheUsersSettingsAreKept) {
  Demo demo(command(multi_world(),
                    {"GPU_DOUBLE_DEVICES=2", "NCCL_HOSTID=mine", "NCCL_SOCKET_IFNAME==lo"}, {}));
  demo.await(multi_world().received(1));
  demo.await(multi_world().received(2));
  EXPECT_EQ(demo.count_text("Rank 1 uses cuda:1"), 1U);
  EXPECT_EQ(demo.count_text("Rank 2 uses cuda:0"), 1U);
  EXPECT_EQ(demo.count_text("NCCL_HOSTID=mine/rank2 NCCL_SOCKET_IFNAME==lo"), 1U);
}

TEST_F(GpuDemo, NcclCarriesTheTensorFromAGpuOfTheSendersOwn) {
  load_gpus();
  WorldManager manager({.log_level = LogLevel::error});
  const World world = manager.join({.name = "world2",
                                    .size = 2,
                                    .address = port().address(),
                                    .backend = Backend::nccl,
                                    .timeout = long_timeout,
                                    .device = cuda(0)});
  Demo sender(command(multi_world(), {}, as_rank(2)));
  sender.await("Rank 2 uses cuda:2");

  const Tensor tensor = finish(world.recv(1)).tensors.at(0);
  EXPECT_EQ(tensor.device(), cuda(0));
  EXPECT_EQ(to_string(tensor.to({})), "tensor([2.])");
  const std::map<Route, RouteBytes> bytes = world.status().peers.at(0).counters.bytes;
  ASSERT_EQ(bytes.size(), 1U);
  EXPECT_EQ(bytes.begin()->first, Route::nccl);
}

TEST_F(GpuDemo, RanksThatMayBeOnOtherMachinesLeaveNcclAlone) {
  // It reaches the loopback interface, but the demo cannot tell that from its text.
  const Words sender = as_rank(1) + Words{"--addr", "::ffff:127.0.0.1"};
  Demo(command(multi_world(), {"GPU_DOUBLE_DEVICES=1", "MANYWORLD_TOKEN=a secret"}, sender))
      .await("Rank 1 uses cuda:0");
  Demo(command(multi_world(), {"GPU_DOUBLE_DEVICES=1"}, sender + Words{"--one-machine"}))
      .await_text("Ranks share a GPU");
}

TEST_F(GpuDemo, NoGpuOrNoNcclIsAnError) {
  for (const Words& flags : {Words{}, Words{"--chaos"}}) {
    Demo no_gpu(command(multi_world(), {"CUDA_VISIBLE_DEVICES="}, flags));
    EXPECT_EQ(no_gpu.await_exit().code, 1);
    EXPECT_EQ(no_gpu.count_text("error: --backend nccl needs a GPU"), 1U);

    Demo old_nccl(command(multi_world(), {"GPU_DOUBLE_NCCL_VERSION=21000"}, flags));
    EXPECT_EQ(old_nccl.await_exit().code, 1);
    EXPECT_GE(old_nccl.count_text("has version 2.10.0"), 1U);
  }
}

TEST_F(GpuDemo, ChaosPassesRandomFaultsWithFlatMemory) {
  Demo demo(command(multi_world(), {"GPU_DOUBLE_DEVICES=1"},
                    {"--chaos", "--faults", "4", "--seed", "1", "--bytes", "64KiB", "--interval",
                     "0.001", "--timeout", seconds(2 * short_timeout)}));
  ASSERT_EQ(demo.await_exit().code, 0);
  EXPECT_EQ(demo.count_text("streaming, by nccl"), 1U);
  EXPECT_EQ(demo.count_text("with SIGKILL"), 2U);
  EXPECT_EQ(demo.count_text("with SIGSTOP"), 2U);
  EXPECT_EQ(demo.count_text("Healed after"), 4U);
  EXPECT_EQ(demo.count_text("Memory in use on cuda:0"), 1U);
  EXPECT_EQ(demo.count_text("GPU memory stayed flat"), 1U);
}

}  // namespace
}  // namespace manyworld::test
