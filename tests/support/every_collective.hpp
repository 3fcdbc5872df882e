// One of each collective, as a test and its driven processes all run it.
#pragma once

#include "support/wait.hpp"

namespace manyworld::test {

/// Makes this rank's calls with tensors on `device`, and gives up at the first wrong result.
void check_every_collective(const World& world, Device device);
/// The same for one size: `count` elements for each rank.
void check_every_collective(const World& world, Device device, std::int64_t count);

}  // namespace manyworld::test
