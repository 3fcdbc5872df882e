// Small collectives in quick succession, where the library takes its short cut through the gate.
//
// One thread plays every rank, and polls without sleeping, so that it reads the links itself.
#include <algorithm>
#include <functional>
#include <random>
#include <thread>

#include "support/fixture.hpp"

namespace manyworld::test {
namespace {

using Worlds = std::vector<World>;
using Call = std::function<Work<void>(const World&)>;

void poll_to_their_end(const std::vector<Work<void>>& works) {
  const auto give_up_at = std::chrono::steady_clock::now() + patience;
  while (std::ranges::count_if(works, &Work<void>::done) != std::ssize(works)) {
    if (std::chrono::steady_clock::now() > give_up_at) give_up("a collective did not end");
    std::this_thread::yield();
  }
}

std::vector<Work<void>> play(const Worlds& worlds, const Call& call) {
  std::vector<Work<void>> works;
  for (const World& world : worlds) works.push_back(call(world));
  poll_to_their_end(works);
  return works;
}

void succeed(const Worlds& worlds, const Call& call) {
  std::vector<Work<void>> works = play(worlds, call);
  finish(works);
}

/// Opens an epoch, and takes the links from the control threads.
void get_going(const Worlds& worlds) {
  succeed(worlds, [](const World& world) { return world.regroup(); });
  for (int i = 0; i < 30; ++i) succeed(worlds, [](const World& world) { return world.barrier(); });
}

class SmallCalls : public WorldTest, public ::testing::WithParamInterface<Backend> {
 protected:
  WorldOptions options_for(int size) {
    WorldOptions shared = options(size);
    shared.backend = GetParam();
    return shared;
  }
};

TEST_P(SmallCalls, AreRightAmongMessagesAndCountTheirBytesOnce) {
  std::mt19937 random(16);
  for (const int size : {2, 3}) {
    const Worlds worlds = form(options_for(size));
    RouteBytes expected_between_0_and_1;
    for (int round = 0; round < 400; ++round) {
      SCOPED_TRACE(round);
      const auto count = static_cast<std::int64_t>(1 + random() % (round % 32 == 0 ? 6000 : 8));
      const int root = static_cast<int>(random() % 2);
      const auto kind = random() % 3;
      std::vector<Tensor> values;
      Work<void> message = round % 7 == 0 ? worlds[1].send({}, 0) : Work<void>();
      succeed(worlds, [&](const World& world) {
        const Tensor own = values.emplace_back(Tensor::full({count}, round + world.rank()));
        if (kind == 0) return world.all_reduce(own);
        return kind == 1 ? world.broadcast(own, root) : world.reduce(own, root);
      });
      if (message.valid()) finish(worlds[0].recv(1));

      const int sum = size * round + size * (size - 1) / 2;
      for (int rank = 0; rank < size; ++rank) {
        const int reduced = kind == 0 || rank == root ? sum : round + rank;
        const int expected = kind == 1 ? round + root : reduced;
        ASSERT_EQ(std::ranges::count(values[rank].values<int>(), expected), count);
      }
      const bool from_0 = (kind == 1) == (root == 0);
      expected_between_0_and_1.sent += kind == 0 || from_0 ? values[0].nbytes() : 0;
      expected_between_0_and_1.received += kind == 0 || !from_0 ? values[0].nbytes() : 0;
    }
    const PeerStatus peer = status_of(worlds[0], 1);
    EXPECT_EQ(peer.counters.bytes.at(peer.link).sent, expected_between_0_and_1.sent);
    EXPECT_EQ(peer.counters.bytes.at(peer.link).received, expected_between_0_and_1.received);
  }
}

TEST_P(SmallCalls, ThatDifferInAnyFieldFailOnEveryRank) {
  const auto floats = [](std::int64_t count) { return Tensor::zeros({count}); };
  const Call usual = [&](const World& world) { return world.reduce(floats(1), 0); };
  const std::vector<Call> odd_ones{
      [&](const World& world) { return world.all_reduce(floats(1)); },
      [&](const World& world) { return world.reduce(floats(2), 0); },
      [&](const World& world) { return world.reduce(floats(1), 1); },
      [&](const World& world) { return world.reduce(floats(1), 0, ReduceOp::max); },
      [&](const World& world) { return world.reduce(Tensor::zeros({1}, int32), 0); }};
  const Worlds worlds = form(options_for(3));
  for (const Call& odd : odd_ones) {
    get_going(worlds);
    for (Work<void>& work : play(worlds, [&](const World& world) {
           return (world.rank() == 2 ? odd : usual)(world);
         })) {
      EXPECT_TRUE(is(failure(work), Errc::mismatch));
    }
  }
}

TEST_P(SmallCalls, EndWithACancelATimeoutOrALoss) {
  const Worlds worlds = form(options_for(2));
  const Tensor value = Tensor::of({5.0F});
  get_going(worlds);
  Work<void> cancelled = worlds[0].all_reduce(value);
  EXPECT_FALSE(cancelled.done());
  cancelled.cancel();
  EXPECT_TRUE(is(failure(cancelled), Errc::cancelled));

  get_going(worlds);
  EXPECT_TRUE(is(failure(worlds[0].all_reduce(value, ReduceOp::sum, {.timeout = 10ms})),
                 Errc::timeout, worlds[0], 1));

  get_going(worlds);
  Work<void> orphan = worlds[0].all_reduce(value);
  EXPECT_FALSE(orphan.done());
  ASSERT_TRUE(worlds[0].evict(1));
  EXPECT_TRUE(is(failure(orphan), Errc::peer_lost, worlds[0], 1));
  EXPECT_EQ(value.values<float>()[0], 5.0F);
}

TEST_P(SmallCalls, MeetARankThatTakesAnotherWay) {
  WorldOptions shared = options_for(3);
  shared.inline_limit = 8;
  Worlds worlds{join(shared, 0), join(shared, 1)};
  shared.inline_limit = 4;
  worlds.push_back(join(shared, 2));
  // Rank 2's tensor is strided, and its entry has no room for two elements.
  for (const std::int64_t count : {1, 2, 1, 2}) {
    get_going(worlds);
    std::vector<Tensor> sums;
    succeed(worlds, [&](const World& world) {
      const Tensor ones = Tensor::full({2 * count}, 1);
      return world.all_reduce(sums.emplace_back(ones.view({count}, {world.rank() == 2 ? 2 : 1})));
    });
    for (const Tensor& sum : sums) {
      EXPECT_EQ(sum.clone().values<int>().back(), 3);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, SmallCalls, ::testing::Values(Backend::automatic, Backend::tcp),
                         [](const auto& each) { return std::string(to_string(each.param)); });

}  // namespace
}  // namespace manyworld::test
