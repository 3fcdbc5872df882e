// GPU peers that die, freeze or stall, at the worst moments.
#include <array>
#include <future>

#include "gpu/suite.hpp"
#include "support/proxy.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

constexpr std::size_t bulk = 8 * mib;
constexpr std::uint8_t mark = 0x5A;

void await_held(DrivenProcess& peer, int count = 1) {
  until([&] { return peer.run("gauge", "held") == count; });
}

/// Stops a peer's transfers half-way, and freezes it. Real hardware has no hook for that, and nor
/// does the link, so there the peer is frozen when the transfers are offered but not yet matched.
class Stall {
 public:
  Stall(DrivenProcess& peer, const RouteCase& route)
      : peer_(peer), exact_(on_double() && route.gpu_route) {
    exact_ ? set_budgets(bulk / 2) : peer.freeze();
  }

  void await(int transfers = 1) const {
    if (!exact_) return;
    await_held(peer_, transfers);
    peer_.freeze();
  }

  void lift() const {
    peer_.thaw();
    if (exact_) set_budgets(-1);
  }

 private:
  void set_budgets(std::int64_t bytes) const {
    for (const char* budget : {"nccl_budget", "copy_budget"}) peer_.run("set", budget, bytes);
  }

  DrivenProcess& peer_;
  bool exact_;
};

/// Has `peer` offer a tensor of `bulk` bytes, and returns a buffer for it.
Tensor await_offer(const World& world, DrivenProcess& peer) {
  peer.run("use", world.name());
  peer.post(world.rank(), 1, bulk);
  await_queued(world, other_rank(world), 1);
  return blank(bulk).to(gpu);
}

void await_aborts(std::int64_t communicators_left) {
  if (on_double()) until([&] { return read_double("communicators") == communicators_left; });
}

TEST_P(GpuRoutes, ASenderThatDiesInMidTransferIsReplaced) {
  for (const int rank : {0, 1}) {
    const WorldOptions shared = route_options("as" + std::to_string(rank));
    const World world = join_here(shared, rank);
    DrivenProcess peer = start_peer(shared, world);
    talk(world, peer);
    const Tensor buffer = await_offer(world, peer);
    const Stall stall(peer, GetParam());
    Work<Message> receive = world.recv_into(buffer, 1 - rank);
    stall.await();
    peer.kill();
    EXPECT_TRUE(is(failure(receive), Errc::peer_lost, world, 1 - rank));

    buffer.copy_from(Tensor::full({buffer.numel()}, mark));
    DrivenProcess replacement = start_peer(shared, world);
    talk(world, replacement);
    EXPECT_TRUE(all_bytes_are(buffer.to(cpu), mark)) << "it was written after its receive ended";
  }
}

TEST_P(GpuRoutes, AReceiverThatDiesInMidTransferIsReplaced) {
  for (const int rank : {0, 1}) {
    const WorldOptions shared = route_options("as" + std::to_string(rank));
    const World world = join_here(shared, rank);
    DrivenProcess peer = start_peer(shared, world);
    talk(world, peer);
    const Tensor tensor = numbered_on_gpu(1, bulk);
    peer.post_receive(rank, bulk);
    const Stall stall(peer, GetParam());
    Work<void> send = world.send(tensor, 1 - rank);
    Work<Message> answer = world.recv(1 - rank);
    stall.await();
    peer.kill();
    // Staging memory or a socket may have taken all of the tensor, and then the send has succeeded.
    if (const Result<void> sent = outcome(send); !sent || GetParam().gpu_route == Route::nccl) {
      EXPECT_TRUE(is(sent.error(), Errc::peer_lost, world, 1 - rank));
    }
    EXPECT_TRUE(is(failure(answer), Errc::peer_lost, world, 1 - rank));

    DrivenProcess replacement = start_peer(shared, world);
    talk(world, replacement);
  }
}

TEST_P(GpuRoutes, ASenderThatFreezesInMidTransferIsLostAndWritesNothingWhenItWakes) {
  WorldOptions impatient = route_options();
  impatient.timeout = short_timeout;
  warm_up(gpu).value();
  const World world = join_here(impatient);
  DrivenProcess peer = start_peer(impatient, world);
  talk(world, peer);
  const Peer session = world.peer(1);
  const Tensor buffer = await_offer(world, peer);
  const Stall stall(peer, GetParam());
  Work<Message> receive = world.recv_into(buffer, 1);
  stall.await();
  EXPECT_TRUE(is(failure(receive), Errc::peer_lost, world, 1));

  buffer.copy_from(Tensor::full({buffer.numel()}, mark));
  stall.lift();
  await_peer(world, 1, session);
  peer.wait_ready();
  // The peer learns of the loss once, from its old send or from this.
  if (peer.ask("finish")) {
    peer.post(0, 0, small);
    EXPECT_FALSE(peer.ask("finish"));
  }
  talk(world, peer);
  EXPECT_TRUE(all_bytes_are(buffer.to(cpu), mark));
}

TEST_P(GpuRoutes, TwoWorldsStuckOnOneProcessFailInEitherOrderAndAThirdGoesOn) {
  const WorldOptions healthy_options = route_options("healthy");
  const World healthy = join_here(healthy_options);
  DrivenProcess healthy_peer = start_peer(healthy_options, healthy);
  talk(healthy, healthy_peer);

  for (const std::string ending : {"both", "first", "second"}) {
    SCOPED_TRACE(ending);
    DrivenProcess victim = start_process();
    std::vector<World> worlds;
    for (const char* name : {"-left", "-right"}) {
      const WorldOptions shared = route_options(ending + name);
      admit(victim, shared, worlds.emplace_back(join_here(shared)));
      talk(worlds.back(), victim);
    }
    const std::array buffers{await_offer(worlds[0], victim), await_offer(worlds[1], victim)};
    const Stall stall(victim, GetParam());
    std::array receives{worlds[0].recv_into(buffers[0], 1), worlds[1].recv_into(buffers[1], 1)};
    stall.await(2);

    if (ending != "both") {
      // Its abort cannot return while the other world's kernel waits, but its receive must end.
      const std::size_t early = ending == "first" ? 0 : 1;
      worlds[early].evict(1).value();
      EXPECT_TRUE(receives[early].wait_for(patience));
      EXPECT_FALSE(receives[1 - early].done());
    }
    victim.kill();
    for (Work<Message>& receive : receives) EXPECT_TRUE(is(failure(receive), Errc::peer_lost));
    talk(healthy, healthy_peer);
  }
  EXPECT_EQ(status_of(healthy, 1).counters.losses, 0U);
  await_aborts(GetParam().gpu_route == Route::nccl ? 1 : 0);
}

TEST_P(GpuRoutes, NothingWaitsForAnIdlePeerWhileAnotherIsAbortedAndReplaced) {
  const WorldOptions idle_options = route_options("idle");
  const World idle = join_here(idle_options);
  DrivenProcess idle_peer = start_peer(idle_options, idle);
  talk(idle, idle_peer);
  const Tensor unasked = numbered_on_gpu(1);
  Work<Message> pending = idle.recv_into(blank(large).to(gpu), 1);
  Work<void> offered = idle.send(unasked, 1);

  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);
  Work<Message> lost = world.recv(1);
  peer.kill();
  EXPECT_TRUE(is(failure(lost), Errc::peer_lost));
  await_aborts(GetParam().gpu_route == Route::nccl ? 1 : 0);
  DrivenProcess replacement = start_peer(shared, world);
  talk(world, replacement);
  auto kernel = std::async(std::launch::async, run_a_new_kernel);
  EXPECT_EQ(kernel.wait_for(patience), std::future_status::ready);

  EXPECT_FALSE(pending.done() || offered.done());
  idle_peer.post(0, 2, large);
  EXPECT_EQ(number_on_gpu(pending), 2);
  EXPECT_EQ(idle_peer.receive(0), 1);
}

TEST_P(GpuRoutes, APeerThatDiesWhileTheChannelConnectsIsReplaced) {
  if (!GetParam().gpu_route) GTEST_SKIP() << "staging has no channel";
  // At NCCL's init, its lazy connections and its first kernel; or before the peer has done
  // anything.
  std::vector<std::string> moments{""};
  if (on_double() && GetParam().gpu_route == Route::nccl) {
    moments.insert(moments.end(), {"init_budget", "connect_budget", "nccl_budget"});
  }
  const Tensor tensor = numbered_on_gpu(1);
  for (const int rank : {0, 1}) {
    for (const std::string& budget : moments) {
      SCOPED_TRACE(budget + " as rank " + std::to_string(rank));
      const WorldOptions shared = route_options(budget + std::to_string(rank));
      const World world = join_here(shared, rank);
      DrivenProcess peer = start_peer(shared, world);
      peer.post_receive(rank, large);
      budget.empty() ? peer.freeze() : (void)peer.run("set", budget, 0);
      Work<void> send = world.send(tensor, 1 - rank);
      if (!budget.empty()) await_held(peer);
      EXPECT_FALSE(send.wait_for(moment));
      peer.kill();
      EXPECT_TRUE(is(failure(send), Errc::peer_lost, world, 1 - rank));

      DrivenProcess replacement = start_peer(shared, world);
      talk(world, replacement);
    }
  }
  await_aborts(0);
}

TEST_P(GpuRoutes, APeerWhoseGpuStallsWhileItsProcessLivesIsLostAfterTheTransferTimeout) {
  REQUIRE_DOUBLE();
  if (!GetParam().gpu_route) GTEST_SKIP() << "staging has no channel";
  const WorldOptions shared = route_options();
  WorldOptions impatient = shared;
  impatient.transfer_timeout = short_timeout;
  const World world = join_here(impatient);
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);
  const Tensor buffer = await_offer(world, peer);
  const Stall stall(peer, GetParam());
  EXPECT_TRUE(is(failure(world.recv_into(buffer, 1)), Errc::peer_lost, world, 1));
  await_aborts(0);
}

TEST_F(GpuTest, AnAbortedSenderNeverMakesItsReceiverSucceed) {
  REQUIRE_DOUBLE();
  const Port& port = reserve_port();
  Proxy proxy(port.number());
  WorldOptions shared = gpu_options(Backend::nccl);
  shared.address = port.address();
  shared.shared_memory = false;
  const World world = join_here(shared);
  shared.address = proxy.address();
  DrivenProcess peer = start_peer(shared, world);
  talk(world, peer);
  const Tensor buffer = await_offer(world, peer);
  peer.run("set", "nccl_budget", bulk / 2);
  Work<Message> receive = world.recv_into(buffer, 1);
  await_held(peer);

  // With the link silent, all that this side sees is a kernel that has ended well.
  proxy.set(Proxy::Mode::silent);
  peer.run("evict", 0);
  until([] { return read_double("nccl_kernels") == 0; });
  EXPECT_FALSE(receive.wait_for(3 * moment));
  proxy.set(Proxy::Mode::cut);
  EXPECT_TRUE(is(failure(receive), Errc::peer_lost, world, 1));
}

TEST_F(GpuTest, OperationsFailAndAReplacementTalksWhileTheAbortStillRuns) {
  REQUIRE_DOUBLE();
  // The aborting side is a process of its own, so the test need not wait for the abort to end.
  const WorldOptions shared = gpu_options(Backend::nccl);
  DrivenProcess survivor(Environment{{"GPU_DOUBLE_ABORT_MS", std::to_string(long_timeout / 1ms)}});
  survivor.join(shared, 0);
  WorldOptions others = shared;
  others.device = cuda(1);
  DrivenProcess victim;
  victim.join(others, 1);
  survivor.wait_ready();
  victim.post(0, 1, bulk);
  victim.run("set", "nccl_budget", bulk / 2);
  survivor.post_receive(1, bulk);
  await_held(victim);
  victim.kill();
  EXPECT_TRUE(is(survivor.ask("received").error(), Errc::peer_lost));

  DrivenProcess replacement;
  replacement.join(others, 1);
  replacement.post(0, 2, large);
  survivor.wait_ready();
  EXPECT_EQ(survivor.receive(1), 2);
}

TEST_P(GpuRoutes, AProcessExitsCleanlyWhileItsTransferIsStuck) {
  WorldOptions shared = route_options();
  shared.timeout = short_timeout;
  DrivenProcess leaver;
  leaver.join(shared, 0);
  WorldOptions others = shared;
  if (shared.backend == Backend::nccl) others.device = cuda(1 % gpus());
  DrivenProcess frozen = start_process();
  frozen.join(others, 1);
  for (const int number : {1, 2}) frozen.post(0, number, bulk);
  EXPECT_EQ(leaver.receive(1), 1);
  const Stall stall(frozen, GetParam());
  leaver.post_receive(1, bulk);
  stall.await();
  EXPECT_TRUE(leaver.exit().success());
}

TEST_P(GpuRoutes, KillsAndRejoinsLeakNothingAndLeavingReturnsTheGpuMemory) {
  const std::int64_t pinned = pinned_bytes_of_open_gpu();
  WorldOptions shared = route_options();
  const Tensor buffer = blank(bulk).to(gpu);
  const auto live_once = [&](const World& world) {
    DrivenProcess peer = start_peer(shared, world);
    talk(world, peer);
    await_offer(world, peer);
    const Stall stall(peer, GetParam());
    Work<Message> receive = world.recv_into(buffer, 1);
    stall.await();
    peer.kill();
    EXPECT_TRUE(is(failure(receive), Errc::peer_lost));
  };
  // The driver and NCCL keep some of what their first use takes.
  const World first = join_here(shared);
  live_once(first);
  finish(first.leave());
  const std::size_t free = free_gpu_bytes();
  const std::size_t threads = thread_count();
  const std::size_t descriptors = open_descriptors().size();
  const std::int64_t handles = on_double() ? read_double("events") + read_double("streams") : 0;

  constexpr int cycles = 8;
  const World world = join_here(shared);
  for (int cycle = 0; cycle < cycles; ++cycle) live_once(world);
  finish(world.leave());
  if (on_double()) {
    // A real GPU's figure also counts other processes, whose memory the driver frees late.
    EXPECT_GE(free_gpu_bytes(), free);
    EXPECT_EQ(read_double("communicators"), 0);
    until([&] { return read_double("pinned_bytes") <= pinned; });
    // As many are kept as were ever in use at once, which is not more with each cycle.
    EXPECT_LT(read_double("events") + read_double("streams") - handles, cycles);
  }
  until([&] { return free_gpu_bytes() >= free; });
  until([&] { return open_descriptors().size() <= descriptors; });
  until([&] { return thread_count() <= threads; });
}

}  // namespace
}  // namespace manyworld::test
