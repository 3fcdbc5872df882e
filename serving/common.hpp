// The ids and times that the leader and the replicas share.
#pragma once

#include <chrono>
#include <cstdint>

#include "manyworld/fwd.hpp"

namespace manyworld::serving {

/// Of a request, of an attempt at one, or of a replica for the length of its session. Never zero.
using Id = std::uint64_t;

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;
inline constexpr TimePoint never = TimePoint::max();

inline TimePoint after(TimePoint start, std::optional<Duration> timeout) {
  return timeout && *timeout < never - start ? start + *timeout : never;
}

}  // namespace manyworld::serving
