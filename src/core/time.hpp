// The monotonic clock, and deadlines that cannot overflow.
#pragma once

#include <chrono>
#include <ctime>

#include "manyworld/fwd.hpp"

namespace manyworld::detail {

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;

inline constexpr TimePoint never = TimePoint::max();

constexpr TimePoint later(TimePoint start, Duration delay) {
  if (delay <= Duration::zero()) return start;
  return delay >= never - start ? never : start + delay;
}

inline TimePoint deadline_after(const std::optional<Duration>& timeout) {
  return timeout ? later(Clock::now(), *timeout) : never;
}

/// Clock::now() as of the kernel's last tick: up to `coarse_lag` old, and cheap enough to read for
/// every message.
inline TimePoint coarse_now() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  return TimePoint(std::chrono::seconds(now.tv_sec) + Duration(now.tv_nsec));
}

inline Duration coarse_lag() {
  timespec resolution{};
  clock_getres(CLOCK_MONOTONIC_COARSE, &resolution);
  return Duration(resolution.tv_nsec);
}

}  // namespace manyworld::detail
