// The end of a chaos run: a table with a row per world, and the verdict.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "chaos/ledger.hpp"
#include "text/format.hpp"

namespace manyworld::tools {

/// The heading and then a line for each world, in aligned columns.
std::vector<std::string> format_table(std::span<const Tally> tallies);

/// A sentence for each promise that was broken; none if the run passed. A healthy world may not
/// pause for half of `watchdog_timeout`.
std::vector<std::string> find_failures(std::span<const Tally> tallies, Duration watchdog_timeout);

/// The least memory in use during the first and the last quarter of a run. A leak raises that
/// floor, whereas buffers that come and go do not.
struct MemoryFloors {
  std::size_t early = 0;
  std::size_t late = 0;

  [[nodiscard]] bool flat_within(std::size_t allowance) const { return late <= early + allowance; }
};

/// `samples` are in order of time, and there is at least one.
MemoryFloors memory_floors(std::span<const std::size_t> samples);

}  // namespace manyworld::tools
