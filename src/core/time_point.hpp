// Points in time, and sums of them that cannot overflow. It reads no clock.
#pragma once

#include <chrono>

#include "manyworld/fwd.hpp"

namespace manyworld::detail {

using TimePoint = std::chrono::steady_clock::time_point;

inline constexpr TimePoint never = TimePoint::max();

constexpr TimePoint later(TimePoint start, Duration delay) {
  if (delay <= Duration::zero()) return start;
  return delay >= never - start ? never : start + delay;
}

}  // namespace manyworld::detail
