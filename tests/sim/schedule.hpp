// One schedule: a phase of faults, and then a healed phase that must converge.
#pragma once

#include "stage.hpp"

namespace manyworld::detail::sim {

/// The same seed always plays the same. `trace` is null unless one is wanted.
std::optional<Violation> play(std::uint64_t seed, Coverage& coverage, std::string* trace);

}  // namespace manyworld::detail::sim
