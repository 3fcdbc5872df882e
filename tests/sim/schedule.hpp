// One schedule: a phase of faults, and then a healed phase in which everything must work.
#pragma once

#include <cstdint>

namespace manyworld::detail::sim {

/// The same seed always plays the same. It returns only if no promise was broken.
void play(std::uint64_t seed);

}  // namespace manyworld::detail::sim
