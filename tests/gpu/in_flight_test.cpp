// NCCL peers that are killed or frozen while this process's kernel waits for them, also on
// hardware.
#include <future>

#include "gpu/suite.hpp"
#include "support/first_word.hpp"

namespace manyworld::test {
namespace {

enum class Blow { kill, freeze };

class KernelInFlight : public GpuTest, public ::testing::WithParamInterface<Blow> {
 protected:
  void SetUp() override {
    GpuTest::SetUp();
    shared_ = gpu_options(Backend::nccl);
    if (GetParam() == Blow::freeze) shared_.timeout = short_timeout;
    warm_up(gpu).value();
    world = join_here(shared_);
    replace_peer();
  }

  /// NCCL takes the peer for another host even if it has a GPU of its own, and so uses sockets.
  /// They take a quarter of a second for `bytes`, where NVLink would leave no time to strike.
  void replace_peer() {
    peer = start_process({{"NCCL_HOSTID", "remote"}});
    peer->run("warm_up", 1 % gpus());
    admit(*peer, shared_, world);
    talk(world, *peer);
  }

  /// The double is too fast to catch, so its peer pauses half-way.
  void slow_down_peer() {
    if (on_double()) peer->run("set", "nccl_budget", bytes / 2);
  }

  /// `has_arrived` reads memory that a kernel is writing, which a sanitizer takes for a fault.
  void await_first_bytes(const std::function<bool()>& has_arrived) {
    until(
        [&] { return sanitized && on_double() ? peer->run("gauge", "held") != 0 : has_arrived(); });
  }

  /// Call it once the first bytes have arrived. Proves that a kernel was in flight from the blow
  /// until the loss, and that the operation ends with that loss.
  template <class T>
  void strike(Work<T>& operation) {
    using Clock = std::chrono::steady_clock;
    const Clock::time_point struck = Clock::now();
    peer->freeze();
    auto idle = std::async(std::launch::async, [] {
      const OnGpu current;
      CALL_CUDA(cuCtxSynchronize, );
      return Clock::now();
    });
    if (GetParam() == Blow::kill) {
      std::ignore = idle.wait_for(moment);
      peer->kill();
    }
    EXPECT_TRUE(is(failure(operation), Errc::peer_lost));
    EXPECT_GE(idle.get() - struck, moment) << "no kernel was waiting for the peer";
    peer->kill();
  }

  const std::size_t bytes = on_double() ? 4 * mib : 512 * mib;
  World world;
  std::optional<DrivenProcess> peer;

 private:
  WorldOptions shared_;
};

INSTANTIATE_TEST_SUITE_P(, KernelInFlight, ::testing::Values(Blow::kill, Blow::freeze),
                         [](const auto& blow) {
                           return blow.param == Blow::kill ? "killed" : "frozen";
                         });

TEST_P(KernelInFlight, AReceiveFailsAndItsBufferIsLeftAlone) {
  const Tensor buffer = numbered_on_gpu(1, bytes);
  slow_down_peer();
  peer->post(0, 7, bytes);
  Work<Message> receive = world.recv_into(buffer, 1);
  await_first_bytes([&] { return first_word(buffer) == 7; });
  strike(receive);

  buffer.copy_from(numbered(9, bytes));
  replace_peer();
  EXPECT_EQ(number_on_gpu(buffer), 9) << "it was written after its receive ended";
}

TEST_P(KernelInFlight, ASendFailsAndAReplacementGetsTheTensorWhole) {
  constexpr int number = 0x51de;  // Not what new memory is likely to hold.
  const Tensor tensor = numbered_on_gpu(number, bytes);
  slow_down_peer();
  peer->post_receive(0, bytes);
  Work<void> send = world.send(tensor, 1);
  await_first_bytes([&] { return peer->run("first_word") == number; });
  strike(send);

  replace_peer();
  send = world.send(tensor, 1);
  EXPECT_EQ(peer->receive(0), number);
  finish(send);
}

}  // namespace
}  // namespace manyworld::test
