// The end of a chaos run: a table with a row per world, and the verdict.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "chaos/ledger.hpp"

namespace manyworld::tools {

/// Such as "0.8 ms", "350 ms" or "2.05 s".
std::string format_duration(Duration duration);

/// The heading and then a line for each world, in aligned columns.
std::vector<std::string> format_table(std::span<const Tally> tallies);

/// A sentence for each promise that was broken; none if the run passed. A healthy world may not
/// pause for half of `watchdog_timeout`.
std::vector<std::string> find_failures(std::span<const Tally> tallies, Duration watchdog_timeout);

}  // namespace manyworld::tools
