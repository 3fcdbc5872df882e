// Tells a leak from buffers that come and go, in samples of the memory in use.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

namespace manyworld::tools {

/// The least memory in use during the first and the last quarter of a run. A leak raises that
/// floor, whereas buffers that come and go do not.
struct MemoryFloors {
  std::size_t early = 0;
  std::size_t late = 0;

  [[nodiscard]] bool flat_within(std::size_t allowance) const { return late <= early + allowance; }
};

/// `samples` are in order of time, and there is at least one.
inline MemoryFloors memory_floors(std::span<const std::size_t> samples) {
  const std::size_t quarter = (samples.size() + 3) / 4;
  return {.early = std::ranges::min(samples.first(quarter)),
          .late = std::ranges::min(samples.last(quarter))};
}

}  // namespace manyworld::tools
