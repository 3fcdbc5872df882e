// PauseDetector: says once when a session's traffic has paused.
#pragma once

#include <cstdint>
#include <utility>

#include "core/time_point.hpp"

namespace manyworld::detail {

class PauseDetector {
 public:
  /// Call it regularly, with a number that grows while there is traffic.
  bool has_just_paused(std::uint64_t traffic, TimePoint now) noexcept {
    if (std::exchange(traffic_, traffic) != traffic) paused_at_ = now + std::chrono::seconds(1);
    if (now < paused_at_) return false;
    paused_at_ = never;
    return true;
  }

 private:
  std::uint64_t traffic_ = 0;
  TimePoint paused_at_ = never;
};

}  // namespace manyworld::detail
