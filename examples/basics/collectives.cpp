// A barrier, an all_reduce, a broadcast and a gather, under any launcher.
#include <iostream>
#include <vector>

#include "launch.hpp"

namespace mw = manyworld;
using namespace std::chrono_literals;

namespace {

void collectives(const mw::WorldOptions& options) {
  mw::WorldManager manager;
  const mw::World world = manager.join(options);
  const auto say = [&]() -> std::ostream& { return std::cout << "rank " << world.rank() << ": "; };
  const auto rank = static_cast<float>(world.rank());

  world.wait_ready({.timeout = 60s}).wait().value();
  // Without this, a rank that was restarted while the others waited would fail the barrier.
  world.regroup({.timeout = 60s}).wait().value();
  world.barrier().wait().value();
  say() << "passed the barrier of " << world.size() << " ranks\n";

  const mw::Tensor sum = mw::Tensor::of({2 * rank + 0.5F});
  world.all_reduce(sum, mw::ReduceOp::sum).wait().value();
  say() << "all_reduce gives " << to_string(sum) << '\n';

  const mw::Tensor news = rank == 0 ? mw::Tensor::of({1.2345F, 2.3456F}) : mw::Tensor::zeros({2});
  world.broadcast(news, /*root=*/0).wait().value();
  say() << "broadcast gives " << to_string(news) << '\n';

  // Only the root needs room for the result.
  std::vector<mw::Tensor> gathered(rank == 0 ? world.size() : 0);
  for (mw::Tensor& piece : gathered) piece = mw::Tensor::empty({2});
  world.gather(mw::Tensor::of({rank, 2 * rank}), gathered, /*root=*/0).wait().value();
  for (const mw::Tensor& piece : gathered) say() << "gather gives " << to_string(piece) << '\n';

  world.leave().wait().value();
  say() << "left\n";
}

}  // namespace

int main(int argc, char** argv) {
  return basics::launch(argc, argv, "Runs a few collectives and prints their results.",
                        collectives);
}
