// Goes on among the survivors of a loss, and moves back once the world is whole. It runs until it
// is stopped:
//
//   manyworld run -n 4 --chaos kill,freeze --duration 30 -- survivors
#include <iostream>
#include <stdexcept>
#include <thread>

#include "launch.hpp"

namespace mw = manyworld;
using namespace std::chrono_literals;

namespace {

/// Takes steps in `group`, which is `whole` or was shrunk from it. Returns false after a fault, and
/// true at the step at which its ranks agree to move back.
bool take_steps(const mw::World& whole, const mw::World& group, std::int64_t& step) {
  // Ranks can be a step apart after a fault, and a restarted one has nothing.
  const mw::Tensor furthest = mw::Tensor::of({step});
  if (!group.all_reduce(furthest, mw::ReduceOp::max).wait()) return false;
  step = furthest.values<std::int64_t>()[0];

  if (group.rank() == 0) {
    std::cout << "step " << step << (group == whole ? ": the whole world" : ": shrunk to ranks");
    for (const int rank : group.parent_ranks()) std::cout << ' ' << rank;
    std::cout << '\n';
  }
  for (;;) {
    std::this_thread::sleep_for(10ms);  // The work of one step.
    // The vote travels with the step's own data, so all count it at the same step.
    const std::int64_t vote = group != whole && whole.status().ready ? 1 : 0;
    const mw::Tensor sums = mw::Tensor::of({step, vote});
    if (!group.all_reduce(sums).wait()) return false;
    const auto values = sums.values<std::int64_t>();
    if (values[0] != step * group.size()) throw std::logic_error("the sum mixes two steps");
    ++step;
    if (values[1] == group.size()) return true;
  }
}

void survivors(const mw::WorldOptions& options) {
  mw::WorldManager manager;
  const mw::World whole = manager.join(options);
  std::int64_t step = 0;

  for (;;) {
    // It closes the shrunk world. A rank that was restarted or left out waits here for the others.
    whole.regroup().wait().value();
    for (mw::World group = whole; !take_steps(whole, group, step);) {
      const mw::Result<mw::World> shrunk = whole.shrink({.timeout = 5s}).wait();
      if (!shrunk) {
        std::cout << shrunk.error().message() << '\n';
        break;
      }
      group = shrunk.value();
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  return basics::launch(
      argc, argv, "Goes on among the survivors, and moves back when all are here.", survivors);
}
