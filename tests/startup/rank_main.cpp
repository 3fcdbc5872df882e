// One rank under a launcher. It joins two worlds, swaps numbers with every other rank in both, and
// prints what it heard. With CRASH_ONCE set, rank 0 fails after that on torchrun's first attempt.
#include <cstdio>
#include <cstdlib>
#include <string>

#include "manyworld/manyworld.hpp"

namespace {

namespace mw = manyworld;
using namespace std::chrono_literals;

/// The sum of the other ranks.
int swap_ranks(const mw::World& world) {
  world.wait_ready({.timeout = 90s}).wait().value();
  int sum = 0;
  for (int other = 0; other < world.size(); ++other) {
    if (other == world.rank()) continue;
    world.send(mw::Tensor::of({world.rank()}), other).wait().value();
    sum += world.recv(other).wait().value().tensors[0].values<int>()[0];
  }
  return sum;
}

bool is_set_to(const char* name, std::string_view wanted) {
  const char* value = std::getenv(name);
  return value != nullptr && value == wanted;
}

}  // namespace

int main(int argc, char** argv) try {
  mw::WorldManager manager;
  mw::WorldOptions options = mw::options_from_env(argc > 1 ? argv[1] : "");
  options.timeout = 60s;
  const mw::World first = manager.join(options);
  options.name = "second";
  const mw::World second = manager.join(options);
  const int sum = swap_ranks(first) + swap_ranks(second);
  if (is_set_to("CRASH_ONCE", "1") && is_set_to("TORCHELASTIC_RESTART_COUNT", "0")) {
    std::_Exit(first.rank() == 0 ? 3 : 0);
  }
  std::string listeners;
  for (const std::string& address : manager.status().listeners) listeners += " " + address;
  std::printf("rank %d of %d, local %d, heard %d\nworld at %s\nrank %d listens on%s\n",
              first.rank(), first.size(), mw::local_rank_from_env().value_or(-1), sum,
              first.address().c_str(), first.rank(), listeners.c_str());
  std::printf("job \"%s\"\n", options.job.c_str());
  return 0;
} catch (const mw::Exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
