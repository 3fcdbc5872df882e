// A pool under `manyworld run`: `pool_member NAME` leads at rank 0, and is otherwise the replica
// `NAME<rank>` of stage rank - 1.
#include <cstdlib>
#include <string>
#include <thread>

#include "manyworld/manyworld.hpp"
#include "manyworld/serving.hpp"

namespace mw = manyworld;

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  const mw::WorldOptions launch = mw::options_from_env();
  if (launch.rank == 0) {
    const mw::Pool pool({.address = launch.address, .stages = launch.size - 1});
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
  }
  mw::Replica replica({.address = launch.address,
                       .stage = launch.rank - 1,
                       .name = argv[1] + std::to_string(launch.rank)});
  return replica.run(mw::Handler([](mw::Message message) { return message; })) ? 0 : 1;
}
