// The capture of a CUDA graph breaks no world, and no world spoils a capture.
#include <array>
#include <cstdlib>
#include <thread>
#include <utility>

#include "gpu/suite.hpp"

namespace manyworld::test {
namespace {

/// A stream on GPU 0 that captures in the global mode, as torch's does.
class CapturingStream {
 public:
  explicit CapturingStream(unsigned flags = CU_STREAM_NON_BLOCKING) {
    const OnGpu current;
    CALL_CUDA(cuStreamCreate, &stream_, flags);
    CALL_CUDA(cuStreamBeginCapture, stream_, CU_STREAM_CAPTURE_MODE_GLOBAL);
  }
  CapturingStream(const CapturingStream&) = delete;
  CapturingStream& operator=(const CapturingStream&) = delete;
  ~CapturingStream() {
    const OnGpu current;
    if (!ended_) (void)ends_well();
    CALL_CUDA(cuStreamDestroy, stream_);
  }

  [[nodiscard]] Stream stream() const { return {stream_}; }

  [[nodiscard]] bool ends_well() {
    const OnGpu current;
    ended_ = true;
    CUgraph graph = nullptr;
    const auto end =
        reinterpret_cast<decltype(&cuStreamEndCapture)>(cuda_symbol("cuStreamEndCapture"));
    if (end(stream_, &graph) != CUDA_SUCCESS) return false;
    CALL_CUDA(cuGraphDestroy, graph);
    return true;
  }

 private:
  CUstream stream_ = nullptr;
  bool ended_ = false;
};

TEST_P(GpuRoutes, MessagesFlowWhileAGraphIsCaptured) {
  WorldOptions shared = route_options();
  shared.fence_recorded_streams_only = true;
  shared.pool_limit = 0;  // So every message allocates and frees.
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);
  CapturingStream capture;
  for (int round = 0; round < 3; ++round) talk(world, peer);
  EXPECT_TRUE(capture.ends_well());
  EXPECT_EQ(status_of(world, 1).counters.losses, 0U);
}

TEST_P(GpuRoutes, TheFenceWaitsForAPauseToEnd) {
  WorldOptions shared = route_options();
  shared.pool_limit = 8 * large;
  const World world = join(shared, 0);
  DrivenProcess peer = start_peer(shared, world);
  const auto receive_and_drop = [&] {
    peer.post(0, 1, large);
    EXPECT_EQ(number_on_gpu(world.recv(1)), 1);
  };
  peer.post(0, 1, large);
  const Message connects = finish(world.recv(1));

  GpuPause pause = pause_gpu(gpu).value();
  CapturingStream capture;
  for (int round = 0; round < 2; ++round) receive_and_drop();
  std::this_thread::sleep_for(moment);
  EXPECT_TRUE(capture.ends_well());
  pause.end();
  until([&] { return owner(world).manager().status().memory.spare_bytes >= large; });
}

TEST_P(GpuRoutes, AnOperationOnACapturingStreamIsRefused) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  const Tensor tensor = numbered_on_gpu(1);
  CapturingStream capture;
  const Stream stream = capture.stream();
  for (const Error& error : {failure(world.send(tensor, 1, {.stream = stream})),
                             failure(world.recv_into(tensor, 1, {.stream = stream})),
                             failure(world.recv(1, {.stream = stream})),
                             failure(world.all_reduce(tensor, ReduceOp::sum, {.stream = stream})),
                             thrown_by([&] { (void)tensor.to(cpu, stream); })}) {
    EXPECT_TRUE(is(error, Errc::invalid_argument));
    EXPECT_TRUE(contains(error.cause, "capturing a CUDA graph"));
  }
  EXPECT_TRUE(capture.ends_well());
  talk(world, peer);
}

TEST_F(GpuTest, ASendOnTheDefaultStreamWaitsForTheCaptureOfABlockingStream) {
  const WorldOptions shared = gpu_options(Backend::tcp);
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  const Tensor tensor = numbered_on_gpu(1);
  CapturingStream capture(CU_STREAM_DEFAULT);
  Work<void> send = world.send(tensor, 1);
  EXPECT_FALSE(send.wait_for(moment));
  EXPECT_TRUE(capture.ends_well());
  EXPECT_EQ(peer.receive(0), 1);
  finish(send);
}

TEST_F(GpuTest, ATensorMayBeDroppedWhileItsRecordedStreamCaptures) {
  WorldOptions shared = gpu_options(Backend::tcp);
  shared.fence_recorded_streams_only = true;
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  peer.post(0, 1, large);
  Message message = finish(world.recv(1));
  CapturingStream capture;
  record_stream(message.tensors.at(0), capture.stream()).value();
  message = {};
  std::this_thread::sleep_for(moment);
  EXPECT_TRUE(capture.ends_well());
}

TEST_F(GpuTest, NcclSpoilsACaptureWhenItConnectsOutsideAPause) {
  REQUIRE_DOUBLE();
  const WorldOptions shared = gpu_options(Backend::nccl);
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  CapturingStream capture;
  peer.post(0, 1, large);
  EXPECT_TRUE(is(failure(world.recv(1)), Errc::peer_lost));
  EXPECT_FALSE(capture.ends_well());
}

TEST_F(GpuTest, InAPauseNcclConnectsAndFreesNothingAndConnectedSessionsGoOn) {
  // The long form outlasts the time that a channel or a collective gets to connect.
  const bool full = std::getenv("MANYWORLD_TEST_FULL") != nullptr;
  const auto form = [&](DrivenProcess& process, const char* name, int rank) {
    WorldOptions shared = gpu_options(Backend::nccl, name);
    if (full) shared.transfer_timeout = 2 * short_timeout;
    World world = join_here(shared, rank);
    admit(process, shared, world);
    return world;
  };
  DrivenProcess peer = start_process();
  DrivenProcess victim = start_process();
  const World doomed = form(victim, "doomed", 0);
  talk(doomed, victim);
  const std::array unconnected{form(peer, "lower", 0), form(peer, "higher", 1)};
  const World connected = form(peer, "connected", 0);
  talk(connected, peer);
  const Tensor summand = Tensor::full({1000}, 1.0F).to(gpu);

  GpuPause pause = pause_gpu(gpu).value();
  CapturingStream capture;
  Work<Message> lost = doomed.recv(1);
  victim.kill();
  EXPECT_TRUE(is(failure(lost), Errc::peer_lost));
  std::vector<Work<Message>> waiting;
  for (const World& world : unconnected) {
    peer.run("use", world.name());
    peer.post(world.rank(), 1, large);
    waiting.push_back(world.recv(other_rank(world)));
  }
  peer.run("use", connected.name());
  peer.run("post_sum", 2, summand.numel());
  Work<void> sum = connected.all_reduce(summand);
  peer.post(0, 2, large);
  EXPECT_EQ(number_on_gpu(connected.recv(1)), 2);
  // Long enough for NCCL to count as idle, so that a stopped communicator is due.
  EXPECT_FALSE(sum.wait_for(full ? 36s : 1100ms));
  for (const Work<Message>& receive : waiting) EXPECT_FALSE(receive.done());
  EXPECT_TRUE(capture.ends_well());

  pause.end();
  for (Work<Message>& receive : waiting) EXPECT_EQ(number_on_gpu(receive), 1);
  finish(sum);
  EXPECT_EQ(peer.run("summed"), 3);
  if (on_double()) until([] { return read_double("stopped_communicators") == 0; });
}

TEST_F(GpuTest, InAPauseOnlyACollectiveThatHasRunBeforeRuns) {
  const WorldOptions shared = gpu_options(Backend::nccl);
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  const Tensor known = Tensor::full({1000}, 1.0F).to(gpu);
  const Tensor larger = Tensor::full({100000}, 1.0F).to(gpu);
  const auto start_sum = [&](const Tensor& tensor) {
    peer.run("post_sum", 2, tensor.numel());
    return world.all_reduce(tensor);
  };
  finish(start_sum(known));
  EXPECT_EQ(peer.run("summed"), 3);

  GpuPause pause = pause_gpu(gpu).value();
  CapturingStream capture;
  finish(start_sum(known));
  EXPECT_EQ(peer.run("summed"), 5);
  Work<void> sum = start_sum(larger);
  EXPECT_FALSE(sum.wait_for(moment));
  EXPECT_TRUE(capture.ends_well());
  pause.end();
  finish(sum);
  EXPECT_EQ(peer.run("summed"), 3);
}

TEST_F(GpuTest, APauseWaitsForNcclToFinishConnecting) {
  REQUIRE_DOUBLE();
  const WorldOptions shared = gpu_options(Backend::nccl);
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  peer.run("set", "connect_budget", 0);
  peer.post(0, 1, large);
  Work<Message> receive = world.recv(1);
  until([&] { return peer.run("gauge", "held") == 1; });
  EXPECT_TRUE(is(pause_gpu(gpu, moment).error(), Errc::timeout));

  peer.run("set", "connect_budget", -1);
  const GpuPause pause = pause_gpu(gpu, patience).value();
  EXPECT_EQ(number_on_gpu(receive), 1);
}

TEST_F(GpuTest, APauseNeedsAGpuThatExists) {
  EXPECT_TRUE(is(pause_gpu(cuda(gpus())).error(), Errc::invalid_argument));
  EXPECT_TRUE(is(pause_gpu(cpu).error(), Errc::invalid_argument));
}

}  // namespace
}  // namespace manyworld::test
