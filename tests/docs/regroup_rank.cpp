// One of three ranks that run the manual's regroup loop, with a state that counts the steps.
//
// Before each step it prints its state. Then, and once at its start, it reads an order: "go",
// "miss" to have the step's all_reduce fail on this rank alone, or "die" to be killed at the next
// broadcast. Usage: manyworld_regroup_rank ADDRESS RANK
#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <iostream>

#include "manyworld/manyworld.hpp"

namespace mw = manyworld;

namespace {

constexpr std::int64_t state_length = 100'000;

struct Ended {
  [[nodiscard]] mw::Result<void> wait() const { return result; }

  mw::Result<void> result;
};

/// A World that carries out the orders, and spoils what a failed collective leaves unspecified.
class FaultyWorld : public mw::World {
 public:
  explicit FaultyWorld(mw::World world) : mw::World(std::move(world)) {}

  void read_order() {
    if (!(std::cin >> order_)) std::_Exit(1);
  }

  Ended broadcast(const mw::Tensor& tensor, int root) const {
    if (order_ == "die") static_cast<void>(std::raise(SIGKILL));
    return spoil_if_failed(mw::World::broadcast(tensor, root).wait(), tensor);
  }

  Ended all_reduce(const mw::Tensor& tensor) const {
    mw::Result<void> result = mw::World::all_reduce(tensor).wait();
    if (order_ == "miss") result = mw::Error{.code = mw::Errc::peer_lost};
    return spoil_if_failed(std::move(result), tensor);
  }

 private:
  static Ended spoil_if_failed(mw::Result<void> result, const mw::Tensor& output) {
    if (!result) std::ranges::fill(output.values<std::int64_t>(), -1000);
    return {std::move(result)};
  }

  std::string order_;
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  mw::WorldManager manager({.log_level = mw::LogLevel::off});
  FaultyWorld world(manager.join({.name = "test",
                                  .rank = std::stoi(argv[2]),
                                  .size = 3,
                                  .address = argv[1],
                                  .timeout = std::chrono::minutes(2)}));
  world.read_order();

  mw::Tensor state = mw::Tensor::zeros({state_length}, mw::int64);
  const auto next_step = [&](const mw::Tensor& previous) {
    const std::int64_t count = previous.values<std::int64_t>().back();
    std::cout << count << std::endl;
    world.read_order();
    return mw::Tensor::full({state_length}, world.rank() == 0 ? count + 1 : 0);
  };
#include "regroup_loop.inc"
}
