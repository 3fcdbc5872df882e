// Adds values to the totals that a status reports.
#pragma once

#include <algorithm>
#include <bit>

#include "common.hpp"
#include "manyworld/serving/status.hpp"

namespace manyworld::serving {

inline void add_to(Distribution& distribution, std::uint64_t value) noexcept {
  const std::size_t bucket = std::bit_width(std::max<std::uint64_t>(value, 1) - 1);
  ++distribution.counts[std::min(bucket, distribution.counts.size() - 1)];
  distribution.sum += value;
}

inline void add_to(Distribution& distribution, Duration time) noexcept {
  const auto rounded = std::chrono::round<std::chrono::microseconds>(std::max(time, Duration{}));
  add_to(distribution, static_cast<std::uint64_t>(rounded.count()));
}

}  // namespace manyworld::serving
