// World::shrink while ranks are killed, calls are given up and managers close.
#include <random>
#include <thread>

#include "support/driven_process.hpp"
#include "support/fixture.hpp"

namespace manyworld::test {
namespace {

using Shrink = WorldTest;

std::vector<Work<World>> start_shrinks(const std::vector<World>& worlds) {
  std::vector<Work<World>> works;
  works.reserve(worlds.size());
  for (const World& world : worlds) works.push_back(world.shrink({.timeout = patience}));
  return works;
}

std::vector<World> new_worlds(std::vector<Work<World>> works) {
  std::vector<World> worlds;
  worlds.reserve(works.size());
  for (Work<World>& work : works) worlds.push_back(work.wait().value());
  return worlds;
}

void expect_sum_of_all(const std::vector<World>& worlds) {
  std::vector<Tensor> sums;
  std::vector<Work<void>> works;
  works.reserve(worlds.size());
  for (const World& world : worlds) {
    works.push_back(world.all_reduce(sums.emplace_back(Tensor::of({1.0F}))));
  }
  finish(works);
  for (const Tensor& sum : sums)
    EXPECT_EQ(sum.values<float>()[0], static_cast<float>(worlds.size()));
}

void regroup_all(const std::vector<World>& worlds) {
  std::vector<Work<void>> works;
  works.reserve(worlds.size());
  for (const World& world : worlds) works.push_back(world.regroup());
  finish(works);
}

TEST_F(Shrink, GoesOnWhenTheHostIsKilledWhileTheOthersWaitForIt) {
  const WorldOptions four = options(4);
  DrivenProcess host(four, 0);
  const std::vector<World> worlds{join(four, 1), join(four, 2), join(four, 3)};
  host.wait_ready();
  for (const World& world : worlds) finish(world.wait_ready());

  std::vector<Work<World>> works = start_shrinks(worlds);
  host.kill();
  const std::vector<World> shrunk = new_worlds(std::move(works));
  EXPECT_EQ(shrunk[2].parent_ranks(), (std::vector{1, 2, 3}));
  expect_sum_of_all(shrunk);
  talk(shrunk[0], shrunk[2]);
}

TEST_F(Shrink, CallsThatAreGivenUpAtAnyMomentLeaveNothingBehind) {
  const std::vector<World> worlds = form(options(3));
  std::mt19937 random(1);
  for (int cycle = 0; cycle < 12; ++cycle) {
    std::vector<std::jthread> callers;
    callers.reserve(worlds.size());
    for (const World& world : worlds) {
      callers.emplace_back([world, delay = std::chrono::microseconds(random() % 8000)] {
        const Work<World> dropped = world.shrink();
        static_cast<void>(dropped.wait_for(delay));
      });
    }
    callers.clear();
    regroup_all(worlds);
    expect_sum_of_all(worlds);
  }
  for (const World& world : worlds) {
    until([&] { return owner(world).manager().status().worlds.size() == 1; });
  }
  expect_sum_of_all(new_worlds(start_shrinks(worlds)));
}

TEST_F(Shrink, EndsWhenTheManagerClosesMeanwhile) {
  const std::vector<World> worlds = form(options(3));
  std::vector<Work<World>> works = start_shrinks(worlds);
  static_cast<void>(owner(worlds[0]).manager().close());

  const Result<World> closed = works[0].wait();
  EXPECT_TRUE(is(closed ? await_closed(closed.value()) : closed.error(), Errc::closed));
  // It may have been in time to be a member, but both get the same world.
  const World one = works[1].wait().value();
  EXPECT_EQ(one.name(), works[2].wait().value().name());
}

}  // namespace
}  // namespace manyworld::test
