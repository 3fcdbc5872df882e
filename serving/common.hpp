// The ids, times and errors that the leader and the replicas share.
#pragma once

#include <chrono>
#include <cstdint>
#include <new>
#include <string>
#include <string_view>

#include "manyworld/error.hpp"

namespace manyworld::serving {

/// Of a request, of an attempt at one, or of a replica for the length of its session. Never zero.
using Id = std::uint64_t;

using Clock = std::chrono::steady_clock;
using TimePoint = Clock::time_point;
inline constexpr TimePoint never = TimePoint::max();

/// For leaving a world whose unfinished sends nobody needs.
inline constexpr Duration brief_leave = std::chrono::seconds(1);

inline TimePoint after(TimePoint start, std::optional<Duration> timeout) {
  return timeout && *timeout < never - start ? start + *timeout : never;
}

inline std::string in_milliseconds(Duration duration) {
  return std::to_string(std::chrono::round<std::chrono::milliseconds>(duration).count()) + " ms";
}

/// It has no cause if there is no memory for one.
inline Error make_error(Errc code, std::string_view cause) noexcept {
  try {
    return {.code = code, .cause = std::string(cause)};
  } catch (const std::bad_alloc&) {
    return {.code = code};
  }
}

}  // namespace manyworld::serving
