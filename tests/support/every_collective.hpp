// One of each collective, as a test and its driven processes all run it.
#pragma once

#include "support/wait.hpp"

namespace manyworld::test {

/// Makes this rank's calls with tensors on `device`, and gives up at the first wrong result.
void check_every_collective(const World& world, Device device);

}  // namespace manyworld::test
