// How collectives fail and resume: losses, mismatches, timeouts, goodbyes and bad arguments.
#include <atomic>

#include "process/child.hpp"
#include "support/fixture.hpp"
#include "support/proxy.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

using tools::Child;
using Ranks = std::vector<World>;
using Works = std::vector<Work<void>>;

constexpr std::int64_t many = 1'000'000;

Works on_all(const Ranks& ranks, const std::function<Work<void>(const World&)>& call) {
  Works works;
  for (const World& world : ranks) works.push_back(call(world));
  return works;
}

void regroup(const Ranks& ranks) {
  Works works = on_all(ranks, [](const World& world) { return world.regroup(); });
  finish(works);
}

/// Sums ones at two sizes, with `child` as one more rank if it is given.
void expect_sums(const Ranks& ranks, Child* child = nullptr) {
  for (const std::int64_t count : {std::int64_t{1}, many / 8}) {
    if (child != nullptr) child->write(std::to_string(count) + " 1 1\n");
    std::vector<Tensor> sums;
    Works works = on_all(ranks, [&](const World& world) {
      return world.all_reduce(sums.emplace_back(Tensor::full({count}, 1.0F)));
    });
    finish(works);
    for (const Tensor& sum : sums) EXPECT_EQ(sum.values<float>().back(), ranks[0].size());
    if (child == nullptr) continue;
    EXPECT_EQ(child->read_line(patience), std::to_string(ranks[0].size()));
  }
}

Child spawn(const WorldOptions& options, int rank) {
  const auto timeout =
      std::chrono::duration_cast<std::chrono::milliseconds>(options.timeout.value());
  return Child({.argv = {MANYWORLD_RANK, options.address, std::to_string(rank),
                         std::to_string(options.size), std::string(to_string(options.backend)),
                         std::to_string(options.inline_limit), std::to_string(timeout.count())}});
}

class CollectiveFaults : public RouteTest {
 protected:
  /// The other ranks of a world in which `victim` is a process.
  Ranks join_around(const WorldOptions& options, int victim) {
    Ranks ranks;
    for (int rank = 0; rank < options.size; ++rank) {
      if (rank != victim) ranks.push_back(join(options, rank));
    }
    for (const World& world : ranks) finish(world.wait_ready());
    return ranks;
  }

  /// Every survivor has failed for `victim`; a replacement makes the world work again.
  static void expect_recovery(const WorldOptions& options, const Ranks& ranks, int victim) {
    for (const World& world : ranks) {
      EXPECT_TRUE(is(failure(world.barrier()), Errc::peer_lost, world, victim));
      EXPECT_TRUE(contains(world.status().collectives_reason, "regroup()"));
    }
    talk(ranks[0], ranks[1]);
    Works regroups = on_all(ranks, [](const World& world) { return world.regroup(); });
    Child replacement = spawn(options, victim);
    expect_sums(ranks, &replacement);
    finish(regroups);
    for (const World& world : ranks) {
      EXPECT_EQ(world.status().collectives_reason, "");
      // The collective has reported the loss, so this does not.
      finish(world.send({}, victim));
    }
  }
};

TEST_P(CollectiveFaults, ARankKilledBeforeTheFirstCollectiveFailsIt) {
  for (int victim = 0; victim < 3; ++victim) {
    const WorldOptions shared = options(3);
    Child child = spawn(shared, victim);
    const Ranks ranks = join_around(shared, victim);
    Work<void> waiting = ranks[0].all_reduce(Tensor::zeros({many}));
    child.kill();
    EXPECT_TRUE(is(failure(waiting), Errc::peer_lost, ranks[0], victim));
    expect_recovery(shared, ranks, victim);
  }
}

TEST_P(CollectiveFaults, ARankKilledDuringOneFailsItForEverySurvivor) {
  for (int victim = 0; victim < 3; ++victim) {
    const WorldOptions shared = options(3);
    Child child = spawn(shared, victim);
    const Ranks ranks = join_around(shared, victim);
    // In its first large one it is connecting; later it is in mid-transfer.
    const int rounds_before = victim == 1 ? 0 : 2;
    child.write(std::to_string(many) + " 1 1000\n");
    std::vector<Tensor> sums;
    std::array<Works, 8> rounds;
    for (Works& round : rounds) {
      round = on_all(ranks, [&](const World& world) {
        return world.all_reduce(sums.emplace_back(Tensor::full({many}, 1.0F)));
      });
    }
    for (int round = 0; round < rounds_before; ++round) {
      ASSERT_TRUE(rounds[static_cast<std::size_t>(round)][0].wait_for(patience));
    }
    until([&] { return ranks[0].status().collectives_reason.empty(); });
    child.kill();
    for (std::size_t i = 0; i < sums.size(); ++i) {
      if (const Result<void> result = outcome(rounds[i / 2][i % 2])) {
        EXPECT_EQ(std::ranges::count(sums[i].values<float>(), 3.0F), many);
      } else {
        EXPECT_TRUE(is(result.error(), Errc::peer_lost, ranks[i % 2], victim));
      }
      fill_bytes(sums[i], 0x5a);
    }
    expect_recovery(shared, ranks, victim);
    for (const Tensor& sum : sums) EXPECT_TRUE(all_bytes_are(sum, 0x5a));
  }
}

TEST_P(CollectiveFaults, AFrozenRankIsGivenUpAndFailsTooWhenItWakes) {
  WorldOptions shared = options(3);
  shared.timeout = short_timeout;
  Child child = spawn(shared, 1);
  const Ranks ranks = join_around(shared, 1);
  expect_sums(ranks, &child);
  child.freeze();
  Works works =
      on_all(ranks, [](const World& world) { return world.all_reduce(Tensor::zeros({many})); });
  for (std::size_t i = 0; i < 2; ++i)
    EXPECT_TRUE(is(failure(works[i]), Errc::peer_lost, ranks[i], 1));
  // It is the same run, and has lost its peers too: it must not carry on where it was.
  child.thaw();
  child.write(std::to_string(many) + " 1 1\n");
  EXPECT_EQ(child.read_line(patience), "peer_lost");
}

TEST_P(CollectiveFaults, ACancelDoesNotWaitForARankThatFrozeInMidTransfer) {
  const WorldOptions shared = options(2);
  Child child = spawn(shared, 1);
  const World world = join_around(shared, 1)[0];
  Works works;
  const Tensor sum = Tensor::zeros({4 * many});
  child.write(std::to_string(4 * many) + " 0 1000\n");
  for (int round = 0; round < 1000; ++round) works.push_back(world.all_reduce(sum));
  finish(works[1]);
  child.freeze();
  works.back().cancel();
  EXPECT_TRUE(is(failure(works.back()), Errc::cancelled));
  fill_bytes(sum, 0x5a);
  child.thaw();
  EXPECT_EQ(child.read_line(patience), "cancelled");
  EXPECT_TRUE(all_bytes_are(sum, 0x5a));
  EXPECT_TRUE(world.status().ready);
}

TEST_P(CollectiveFaults, AReplacementIsNeverSummedWithAnotherStep) {
  const WorldOptions shared = options(3);
  Child child = spawn(shared, 2);
  const Ranks ranks = join_around(shared, 2);
  expect_sums(ranks, &child);
  const std::array old{ranks[0].peer(2), ranks[1].peer(2)};
  child.kill();
  child = spawn(shared, 2);
  child.write("1 100 1\n");
  for (std::size_t i = 0; i < 2; ++i) {
    await_peer(ranks[i], 2, old[i]);
    const Tensor step = Tensor::of({41.0F});
    const Error error = failure(ranks[i].all_reduce(step));
    EXPECT_TRUE(is(error, Errc::peer_lost, ranks[i], 2));
    EXPECT_EQ(error.peer, old[i]);
    EXPECT_EQ(step.values<float>()[0], 41);
  }
  regroup(ranks);
  Works works =
      on_all(ranks, [](const World& world) { return world.all_reduce(Tensor::of({1.0F})); });
  finish(works);
  EXPECT_EQ(child.read_line(patience), "102");
}

TEST_P(CollectiveFaults, EveryRankSeesBothCallsOfAMismatch) {
  struct Case {
    std::function<Work<void>(const World&, bool odd)> call;
    std::string usual;
    std::string odd;
  };
  const auto floats = [](std::int64_t count) { return Tensor::zeros({count}); };
  const std::vector<Case> cases{
      {[&](const World& w, bool odd) { return odd ? w.barrier() : w.all_reduce(floats(many)); },
       "all_reduce(1000000 x float32, sum)", "barrier()"},
      {[&](const World& w, bool odd) {
         return w.all_reduce(Tensor::zeros({4}, odd ? int32 : float32));
       },
       "4 x float32", "4 x int32"},
      {[&](const World& w, bool odd) { return w.broadcast(floats(odd ? many : 4), 0); }, "(4 x",
       "(1000000 x"},
      {[&](const World& w, bool odd) { return w.broadcast(floats(4), odd ? 1 : 0); }, "root 0",
       "root 1"},
      {[&](const World& w, bool odd) {
         return w.reduce(floats(4), 2, odd ? ReduceOp::max : ReduceOp::sum);
       },
       "sum", "max"},
      {[&](const World& w, bool odd) {
         return w.all_to_all({floats(odd ? 7 : 2), floats(2), floats(2)},
                             {floats(2), floats(2), floats(2)});
       },
       "and 2 from it", "7 elements for rank 0"}};
  const Ranks ranks = form(options(3));
  for (const Case& each : cases) {
    Works works =
        on_all(ranks, [&](const World& world) { return each.call(world, world.rank() == 1); });
    for (Work<void>& work : works) {
      const Error error = failure(work);
      EXPECT_TRUE(is(error, Errc::mismatch));
      EXPECT_TRUE(contains(error.cause, each.usual));
      EXPECT_TRUE(contains(error.cause, each.odd));
    }
    EXPECT_TRUE(is(failure(ranks[2].barrier()), Errc::mismatch));
    regroup(ranks);
    expect_sums(ranks);
  }
}

TEST_P(CollectiveFaults, AGoodbyeFailsOnlyWhatTheLeaverHadNotFinished) {
  for (const std::int64_t count : {std::int64_t{2}, many}) {
    const Ranks ranks = form(options(4));
    std::vector<Tensor> gathered(4);
    for (Tensor& each : gathered) each = Tensor::zeros({count}, int32);
    Works works = on_all(ranks, [&](const World& world) {
      return world.gather(Tensor::full({count}, world.rank()), gathered, 0);
    });
    Work<void> next = ranks[0].barrier();
    finish(works[1]);
    finish(ranks[1].leave());
    for (const std::size_t rank : {0U, 2U, 3U}) finish(works[rank]);
    for (std::size_t rank = 0; rank < 4; ++rank)
      EXPECT_EQ(gathered[rank].values<int>().back(), rank);
    EXPECT_TRUE(is(failure(next), Errc::peer_left, ranks[0], 1));
  }
}

TEST_P(CollectiveFaults, LeavingInMidTransferEndsItAndReturnsEverything) {
  const WorldOptions shared = options(3);
  const Ranks ranks = form(shared);
  expect_sums(ranks);
  Works works = on_all(ranks, [](const World& world) {
    world.all_reduce(Tensor::zeros({4 * many})).detach();
    return world.rank() == 2 ? Work<void>() : world.barrier();
  });
  // A leave fails if its rank's detached all_reduce is still running, which is a matter of timing.
  ASSERT_TRUE(ranks[1].leave().wait_for(patience));
  EXPECT_TRUE(is(failure(works[1]), Errc::closed));
  EXPECT_TRUE(is(failure(works[0]), Errc::peer_left, ranks[0], 1));
  EXPECT_TRUE(is(failure(ranks[1].regroup()), Errc::closed));
  finish(ranks[0].leave());
  ASSERT_TRUE(ranks[2].leave().wait_for(patience));
  const std::size_t descriptors = open_descriptors().size();
  const Ranks again{owner(ranks[0]).join(shared, 0), owner(ranks[1]).join(shared, 1),
                    owner(ranks[2]).join(shared, 2)};
  expect_sums(again);
  for (const World& world : again) finish(world.leave());
  EXPECT_EQ(open_descriptors().size(), descriptors);
}

INSTANTIATE_TEST_SUITE_P(, CollectiveFaults, ::testing::ValuesIn(every_route()),
                         ::testing::PrintToStringParamName());

class CollectiveRules : public WorldTest {};

TEST_F(CollectiveRules, ATimeoutNamesTheMissingRankAndFailsItForAll) {
  const Ranks ranks = form(options(3));
  expect_sums(ranks);
  Work<void> patient = ranks[0].barrier();
  const Error error = failure(ranks[1].barrier({.timeout = 100ms}));
  EXPECT_TRUE(is(error, Errc::timeout));
  EXPECT_TRUE(contains(error.cause, " 2"));
  EXPECT_TRUE(is(failure(patient), Errc::timeout, ranks[0], 1));
  until([&] { return !ranks[2].status().collectives_reason.empty(); });
  EXPECT_TRUE(is(failure(ranks[2].barrier()), Errc::timeout, ranks[2], 1));
  regroup(ranks);
  expect_sums(ranks);
}

TEST_F(CollectiveRules, RegroupIsABarrierThatCanTimeOutAndBeTriedAgain) {
  const Ranks ranks = form(options(3));
  expect_sums(ranks);
  Work<void> first = ranks[0].regroup();
  EXPECT_TRUE(is(failure(ranks[1].regroup({.timeout = moment})), Errc::timeout));
  const Error error = failure(ranks[2].barrier());
  EXPECT_TRUE(is(error, Errc::mismatch));
  EXPECT_TRUE(contains(error.cause, "called regroup()"));
  EXPECT_FALSE(first.done());
  regroup({ranks[1], ranks[2]});
  finish(first);
  expect_sums(ranks);
}

TEST_F(CollectiveRules, TheFirstCollectiveWaitsForRanksThatHaveNotStarted) {
  const WorldOptions shared = options(2);
  const World late = join(shared, 1);
  const Error error = failure(late.barrier({.timeout = moment}));
  EXPECT_TRUE(is(error, Errc::timeout, late, 0));
  Work<void> again = late.regroup();
  Work<void> behind = late.barrier();
  finish(join(shared, 0).barrier());
  finish(again);
  finish(behind);
}

TEST_F(CollectiveRules, AMemberThatNeverMetTheLostRankFailsToo) {
  WorldOptions shared = options(3);
  const World host = join(shared, 0);
  const World two = join(shared, 2);
  await_peer(two, 0);
  Work<void> waiting = two.barrier();
  // Rank 2 cannot reach it there.
  const Port& nobody = reserve_port();
  shared.advertise_address = nobody.address();
  const World one = join(shared, 1);
  await_peer(host, 1);
  host.evict(1).value();
  EXPECT_TRUE(is(failure(waiting), Errc::peer_lost, two, 1));
}

TEST_F(CollectiveRules, ACutBetweenTwoMembersEndsTheEpochForTheHostToo) {
  WorldOptions shared = options(3);
  shared.shared_memory = false;
  const Port& port = reserve_port();
  Proxy proxy(port.number());
  WorldOptions behind_proxy = shared;
  behind_proxy.listen_address = port.address();
  behind_proxy.advertise_address = proxy.address();
  const Ranks ranks{join(shared, 0), join(behind_proxy, 1), join(shared, 2)};
  expect_sums(ranks);
  Work<void> waiting = ranks[0].barrier();
  proxy.set(Proxy::Mode::cut);
  EXPECT_TRUE(is(failure(waiting), Errc::peer_lost));
  for (const World& world : {ranks[1], ranks[2]}) {
    until([&] { return !world.status().ready && !world.status().collectives_reason.empty(); });
  }
  Works regroups = on_all(ranks, [](const World& world) { return world.regroup(); });
  EXPECT_FALSE(regroups[0].wait_for(moment));
  proxy.set(Proxy::Mode::open);
  finish(regroups);
  expect_sums(ranks);
}

TEST_F(CollectiveRules, ALossIsReportedOnlyByOneWhoseErrorCanBeRead) {
  for (const bool read : {false, true}) {
    const WorldOptions shared = options();
    const Ranks ranks = form(shared);
    expect_sums(ranks);
    const Peer old = ranks[0].peer(1);
    finish(ranks[1].leave());
    await_end(old);
    const World replacement = join(shared, 1);
    await_peer(ranks[0], 1, old);
    ranks[0].barrier().detach();
    if (read) {
      EXPECT_TRUE(is(failure(ranks[0].barrier()), Errc::peer_left));
      ranks[0].barrier().detach();
    } else {
      EXPECT_TRUE(is(failure(ranks[0].send(Tensor::of({1.0F}), 1)), Errc::peer_left));
    }
    talk(ranks[0], replacement);
  }
}

TEST_F(CollectiveRules, RanksMayDifferInTheirInlineLimit) {
  WorldOptions shared = options(2);
  const World zero = join(shared, 0);
  shared.inline_limit = 0;
  expect_sums({zero, join(shared, 1)});
}

TEST_F(CollectiveRules, TooManyUnfinishedOnesFailTogether) {
  WorldOptions shared = options(2);
  shared.max_pending_sends = 2;
  const auto [zero, one] = form_pair(shared);
  Works works;
  for (int i = 0; i < 3; ++i) works.push_back(zero.barrier());
  for (Work<void>& work : works) EXPECT_TRUE(is(failure(work), Errc::queue_full));
  EXPECT_TRUE(is(failure(one.barrier()), Errc::cancelled, one, 0));
}

TEST_F(CollectiveRules, ACallbackRunsWithNobodyWaiting) {
  const auto [zero, one] = form_pair(options());
  const Tensor sum = Tensor::full({many}, 2);
  std::atomic<int> result{0};
  zero.all_reduce(sum).on_done(
      [&](const Result<void>& done) { result = done ? sum.values<int>()[0] : -1; });
  one.all_reduce(Tensor::full({many}, 3)).detach();
  until([&] { return result != 0; });
  EXPECT_EQ(result, 5);
}

TEST_F(CollectiveRules, BadArgumentsAreNamedAndChangeNothing) {
  const auto [world, other] = form_pair(options());
  const Tensor two = Tensor::zeros({2});
  const auto expect_refused = [](Work<void> work, std::string_view text) {
    ASSERT_TRUE(work.done());
    const Error error = failure(work);
    EXPECT_TRUE(is(error, Errc::invalid_argument));
    EXPECT_TRUE(contains(error.cause, text));
  };
  expect_refused(world.broadcast(two, 2), "root 2 is out of range");
  expect_refused(world.reduce(two, -1), "root -1 is out of range");
  expect_refused(world.gather(two, {}, 0), "outputs has 0 tensors");
  expect_refused(world.scatter({two, two, two}, two, 0), "inputs has 3 tensors");
  expect_refused(world.all_gather(two, {two.clone(), Tensor::zeros({3})}),
                 "outputs[1] is float32[3]");
  expect_refused(world.all_gather(two, {two, two}), "overlap");
  expect_refused(world.reduce_scatter({two, Tensor::zeros({2}, int32)}, two),
                 "inputs[1] is int32[2]");
  expect_refused(world.all_to_all({two, two}, {Tensor::zeros({1}), two.clone()}), "outputs[0]");
  expect_refused(world.all_reduce(Tensor()), "the tensor is undefined");
  expect_refused(world.all_reduce(two.view({2}, {0})), "overlap");
  expect_refused(world.all_reduce(two, ReduceOp::bit_or), "float32 has no operator bit_or");
  expect_refused(world.all_reduce(Tensor::zeros({2}, int32), ReduceOp::average),
                 "int32 has no operator average");
  expect_refused(world.all_reduce(Tensor::zeros({2}, complex64), ReduceOp::min),
                 "complex64 has no operator min");
  expect_refused(world.all_reduce(Tensor::zeros({2}, float8_e5m2)),
                 "float8_e5m2 has no operator sum");
  expect_refused(world.all_reduce(two, static_cast<ReduceOp>(99)), "operator 99");
  expect_refused(World().barrier(), "empty");
  EXPECT_TRUE(status_of(world, 1).counters.bytes.empty());
  expect_sums({world, other});
}

}  // namespace
}  // namespace manyworld::test
