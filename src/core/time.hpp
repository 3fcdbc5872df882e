// The monotonic clock.
#pragma once

#include <chrono>
#include <ctime>

#include "core/time_point.hpp"

namespace manyworld::detail {

using Clock = std::chrono::steady_clock;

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
