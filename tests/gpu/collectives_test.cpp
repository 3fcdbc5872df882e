// Collectives of GPU tensors: which route they take, the order of streams, and lost ranks.
#include <array>
#include <future>

#include "gpu/suite.hpp"
#include "support/every_collective.hpp"

namespace manyworld::test {
namespace {

constexpr std::int64_t sum_elements = mib / 2;

Tensor filled(float value) { return Tensor::full({sum_elements}, value).to(gpu); }

bool holds(const Tensor& tensor, float value) {
  return same_values(tensor.to(cpu), Tensor::full({sum_elements}, value));
}

/// This process is rank 0 of three.
class GpuCollectives : public GpuTest {
 protected:
  WorldOptions trio(Backend backend) {
    WorldOptions result = gpu_options(backend, "trio" + std::to_string(++worlds_));
    result.size = 3;
    return result;
  }

  /// A rank that NCCL accepts beside the others, even if they must share a GPU.
  DrivenProcess start_rank(WorldOptions shared, int rank) const {
    Environment environment;
    if (gpus() < shared.size) environment["NCCL_HOSTID"] = std::to_string(rank);
    DrivenProcess process(environment);
    shared.device = cuda(rank % gpus());
    process.join(shared, rank);
    return process;
  }

  static DrivenProcess start_on(WorldOptions shared, int rank, Device device) {
    DrivenProcess process;
    shared.device = device;
    process.join(shared, rank);
    return process;
  }

  static void check_all(const World& world, Device device, DrivenProcess& one,
                        DrivenProcess& other) {
    auto first = std::async(std::launch::async, [&] { one.run("every_collective"); });
    auto second = std::async(std::launch::async, [&] { other.run("every_collective"); });
    check_every_collective(world, device);
    first.get();
    second.get();
  }

  static bool used_nccl(const World& world) {
    return status_of(world, 1).counters.bytes.contains(Route::nccl);
  }

 private:
  int worlds_ = 0;
};

/// Sums 1 here with 2 on each other rank.
void expect_sum(const World& world, const std::vector<DrivenProcess*>& processes) {
  for (DrivenProcess* process : processes) process->run("post_sum", 2, sum_elements);
  const Tensor tensor = filled(1);
  finish(world.all_reduce(tensor));
  const int expected = 2 * world.size() - 1;
  EXPECT_TRUE(holds(tensor, static_cast<float>(expected)));
  for (DrivenProcess* process : processes) EXPECT_EQ(process->run("summed"), expected);
}

TEST_F(GpuCollectives, RunOnNcclIfEveryPairCanUseIt) {
  for (const Backend backend : {Backend::nccl, Backend::automatic}) {
    const WorldOptions shared = trio(backend);
    const World world = join_here(shared);
    DrivenProcess one = start_rank(shared, 1);
    DrivenProcess other = start_rank(shared, 2);
    check_all(world, gpu, one, other);
    EXPECT_TRUE(used_nccl(world));
    if (!on_double()) continue;
    EXPECT_GT(other.run("gauge", "nccl_collectives"), 0);
    EXPECT_EQ(other.run("gauge", "communicators"), 1);
  }
}

TEST_F(GpuCollectives, AreStagedIfAnyOnePairCannotUseNccl) {
  // Rank 2 shares the host's GPU, or rank 1's, or has none.
  for (const Device device : {gpu, cuda(1 % gpus()), cpu}) {
    const WorldOptions shared = trio(Backend::automatic);
    const World world = join_here(shared);
    DrivenProcess one = start_on(shared, 1, cuda(1 % gpus()));
    DrivenProcess other = start_on(shared, 2, device);
    check_all(world, gpu, one, other);
    EXPECT_FALSE(used_nccl(world));
  }
}

TEST_F(GpuCollectives, AreStagedWhileOneRanksTensorsAreOnTheCpu) {
  const WorldOptions shared = trio(Backend::nccl);
  const World world = join_here(shared);
  DrivenProcess one = start_rank(shared, 1);
  DrivenProcess other = start_rank(shared, 2);
  check_all(world, cpu, one, other);
  expect_sum(world, {&one, &other});
  EXPECT_TRUE(used_nccl(world));
}

#if defined(MANYWORLD_TEST_GLOO)
TEST_F(GpuCollectives, AreStagedThroughGlooIfTheBackendAsks) {
  const WorldOptions shared = trio(Backend::gloo);
  const World world = join_here(shared);
  DrivenProcess one = start_rank(shared, 1);
  DrivenProcess other = start_rank(shared, 2);
  check_all(world, gpu, one, other);
  EXPECT_TRUE(status_of(world, 1).counters.bytes.contains(Route::gloo));
}
#endif

TEST_F(GpuCollectives, OnlyTheReductionsThatNcclLacksAreStaged) {
  if (gpus() < 2) GTEST_SKIP() << "it needs two GPUs";
  struct Reduction {
    DType dtype;
    ReduceOp op;
    bool on_nccl;
  };
  using enum ReduceOp;
  const auto [first, second] = form_pair(gpu_options(Backend::nccl));
  const std::array worlds{first, second};
  const auto nccl_bytes = [&] { return status_of(worlds[0], 1).counters.bytes[Route::nccl].sent; };
  for (const Reduction reduction : std::initializer_list<Reduction>{{int8, min, true},
                                                                    {uint64, product, true},
                                                                    {bfloat16, average, true},
                                                                    {float16, max, true},
                                                                    {boolean, sum, true},
                                                                    {boolean, bit_and, true},
                                                                    {complex64, sum, true},
                                                                    {int16, sum, false},
                                                                    {int32, bit_or, false},
                                                                    {boolean, bit_xor, false},
                                                                    {complex128, product, false}}) {
    SCOPED_TRACE(to_string(reduction.dtype) + " " + std::string(to_string(reduction.op)));
    const auto result_on = [&](Device zero, Device one) {
      std::array tensors{Tensor::empty({64}, reduction.dtype),
                         Tensor::empty({64}, reduction.dtype)};
      // Bytes that make finite, normal numbers of every floating dtype.
      const std::size_t base = reduction.dtype == boolean ? 0 : 0x3e;
      for (std::size_t i = 0; i < tensors[0].nbytes(); ++i) {
        tensors[0].bytes()[i] = static_cast<std::byte>(base + i / 3 % 2);
        tensors[1].bytes()[i] = static_cast<std::byte>(base + i / 5 % 2);
      }
      tensors = {tensors[0].to(zero), tensors[1].to(one)};
      Work<void> theirs = worlds[1].all_reduce(tensors[1], reduction.op);
      finish(worlds[0].all_reduce(tensors[0], reduction.op));
      finish(theirs);
      return tensors[1].to(cpu);
    };
    const Tensor expected = result_on(cpu, cpu);
    const auto before = nccl_bytes();
    EXPECT_TRUE(same_values(result_on(cuda(0), cuda(1)), expected));
    EXPECT_EQ(nccl_bytes() > before, reduction.on_nccl);
  }
}

/// Two pieces of `whole`, which lie end to end unless they are `swapped`.
std::vector<Tensor> halves_of(const Tensor& whole, bool swapped) {
  const std::int64_t half = whole.numel() / 2;
  const auto piece = [&](std::int64_t index) {
    return Tensor::borrow(static_cast<float*>(whole.data()) + index * half, {half}, float32, {},
                          whole.device());
  };
  return {piece(swapped ? 1 : 0), piece(swapped ? 0 : 1)};
}

TEST_F(GpuCollectives, AllGatherAndReduceScatterAreOneCallIfEveryRanksPiecesLieEndToEnd) {
  REQUIRE_DOUBLE();
  const auto [first, second] = form_pair(gpu_options(Backend::nccl));
  for (const bool swapped : {false, true}) {
    const std::int64_t before = read_double("nccl_whole_calls");
    const std::array wholes{Tensor::full({2 * sum_elements}, 1.0F).to(cuda(0)),
                            Tensor::full({2 * sum_elements}, 2.0F).to(cuda(1))};
    const std::array pieces{halves_of(wholes[0], false), halves_of(wholes[1], swapped)};
    // One rank works in place, and the other does not.
    const Tensor apart = filled(5).to(cuda(1));
    Work<void> theirs = second.all_gather(apart, pieces[1]);
    finish(first.all_gather(pieces[0][0], pieces[0]));
    finish(theirs);
    for (const auto& gathered : pieces) EXPECT_TRUE(holds(gathered[0], 1) && holds(gathered[1], 5));

    theirs = second.reduce_scatter(pieces[1], apart);
    finish(first.reduce_scatter(pieces[0], pieces[0][0]));
    finish(theirs);
    EXPECT_TRUE(holds(pieces[0][0], 2) && holds(apart, 10));
    EXPECT_EQ(read_double("nccl_whole_calls") - before, swapped ? 0 : 4);
  }
}

TEST_P(GpuRoutes, ACollectiveWaitsForItsStreamWithNoKernelInFlight) {
  const WorldOptions shared = route_options();
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  expect_sum(world, {&peer});
  for (const auto in : {SlowKernel::In::own_stream, SlowKernel::In::default_stream}) {
    const Tensor tensor = filled(1);
    const Tensor result = filled(5);
    peer.run("post_sum", 2, sum_elements);
    SlowKernel kernel(in);
    kernel.then_copy(tensor, result);
    Work<void> sum = world.all_reduce(tensor, ReduceOp::sum, {.stream = kernel.stream()});
    EXPECT_FALSE(sum.wait_for(moment));
    EXPECT_TRUE(!on_double() || peer.run("gauge", "nccl_kernels") == 0);

    kernel.finish();
    finish(sum);
    EXPECT_TRUE(holds(tensor, 7));
    EXPECT_EQ(peer.run("summed"), 7);
  }
}

/// Where a rank is stopped: before the collective, and on the double, which has hooks for that,
/// also in the init, the first launch and the kernel.
std::vector<std::string> moments() {
  if (!on_double()) return {""};
  return {"", "init_budget", "connect_budget", "nccl_budget"};
}

/// Has `victim` enter a sum and stop at `budget`. Returns this rank's part in that sum.
Work<void> stall_sum(const World& world, const Tensor& tensor, DrivenProcess& victim,
                     const std::string& budget) {
  if (budget.empty()) return world.all_reduce(tensor);
  victim.run("set", budget, 0);
  victim.run("post_sum", 2, sum_elements);
  Work<void> sum = world.all_reduce(tensor);
  until([&] { return victim.run("gauge", "held") == 1; });
  return sum;
}

TEST_F(GpuCollectives, ARankKilledAtAnyMomentFailsAllAndIsReplaced) {
  for (const std::string& budget : moments()) {
    SCOPED_TRACE(budget);
    const WorldOptions shared = trio(Backend::nccl);
    const World world = join_here(shared);
    DrivenProcess witness = start_rank(shared, 1);
    DrivenProcess victim = start_rank(shared, 2);
    witness.wait_ready();
    finish(world.wait_ready());
    const Tensor tensor = filled(1);
    witness.run("post_sum", 2, sum_elements);
    Work<void> sum = stall_sum(world, tensor, victim, budget);
    victim.kill();
    EXPECT_TRUE(is(failure(sum), Errc::peer_lost));
    EXPECT_TRUE(is(witness.ask("summed").error(), Errc::peer_lost));

    tensor.copy_from(filled(9));
    DrivenProcess replacement = start_rank(shared, 2);
    witness.run("regroup");
    Work<void> regrouped = world.regroup();
    expect_sum(world, {&witness, &replacement});
    finish(regrouped);
    EXPECT_TRUE(holds(tensor, 9)) << "it was written after its collective ended";
    if (!on_double()) continue;
    until([&] {
      return witness.run("gauge", "communicators") ==
             1 + witness.run("gauge", "stopped_communicators");
    });
  }
}

TEST_F(GpuCollectives, AHostThatFreezesAtAnyMomentIsLostAndRegroupsWhenItWakes) {
  warm_up(gpu).value();
  for (const std::string& budget : moments()) {
    SCOPED_TRACE(budget);
    WorldOptions shared = gpu_options(Backend::nccl, "frozen" + budget);
    shared.timeout = short_timeout;
    const World world = join_here(shared, 1);
    DrivenProcess victim = start_peer(shared, world);
    // Its first collective would count as a regroup.
    if (budget.empty()) expect_sum(world, {&victim});
    const Tensor tensor = filled(1);
    Work<void> sum = stall_sum(world, tensor, victim, budget);
    victim.freeze();
    EXPECT_TRUE(is(failure(sum), Errc::peer_lost));

    tensor.copy_from(filled(9));
    victim.thaw();
    budget.empty() ? victim.run("post_sum", 2, sum_elements) : victim.run("set", budget, -1);
    EXPECT_FALSE(victim.ask("summed"));
    victim.run("regroup");
    finish(world.regroup());
    expect_sum(world, {&victim});
    EXPECT_TRUE(holds(tensor, 9)) << "it was written after its collective ended";
  }
}

TEST_F(GpuCollectives, AnAbortedRankFailsTheOthersWhoDoNotWaitForTheirOwnAbort) {
  REQUIRE_DOUBLE();
  const WorldOptions shared = gpu_options(Backend::nccl);
  const World world = join_here(shared);
  DrivenProcess peer = start_peer(shared, world);
  expect_sum(world, {&peer});
  const Tensor tensor = filled(1);
  Work<void> sum = stall_sum(world, tensor, peer, "nccl_budget");
  until([] { return read_double("nccl_kernels") == 1; });
  // The communicator cannot be freed while this runs.
  SlowKernel kernel;
  peer.run("cancel_sum");
  EXPECT_FALSE(outcome(sum));
  EXPECT_EQ(read_double("nccl_kernels"), 0);
  EXPECT_GE(read_double("communicators"), 1);

  kernel.finish();
  peer.run("set", "nccl_budget", -1);
  peer.run("regroup");
  finish(world.regroup());
  expect_sum(world, {&peer});
}

}  // namespace
}  // namespace manyworld::test
