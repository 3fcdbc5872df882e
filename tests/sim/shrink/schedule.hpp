// One seeded schedule of faults and shrinks.
#pragma once

#include "checks.hpp"

namespace manyworld::detail::sim {

/// Throws std::logic_error for the first promise that is broken.
void play_shrinks(std::uint64_t seed, Counts& counts, bool trace);

}  // namespace manyworld::detail::sim
