// The capture of a CUDA graph breaks no world, and no world spoils a capture.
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

}  // namespace
}  // namespace manyworld::test
