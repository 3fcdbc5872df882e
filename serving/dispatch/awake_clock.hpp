// AwakeClock: a clock that stands still while its process is paused.
#pragma once

#include <algorithm>

#include "common.hpp"

namespace manyworld::serving {

/// While it times something, its owner must call `advance` once a tick. A much longer gap between
/// two calls means that the process was not running, so at most two ticks of it count.
class AwakeClock {
 public:
  /// Its ticks are short beside `shortest_limit`, the least that it is to time.
  explicit AwakeClock(Duration shortest_limit) noexcept
      : tick_(std::clamp<Duration>(shortest_limit / 16, std::chrono::milliseconds(1),
                                   std::chrono::milliseconds(100))) {}

  void advance(TimePoint now) noexcept {
    elapsed_ += std::clamp<Duration>(now - advanced_at_, {}, 2 * tick_);
    advanced_at_ = std::max(advanced_at_, now);
  }

  [[nodiscard]] Duration elapsed() const noexcept { return elapsed_; }
  [[nodiscard]] TimePoint next_tick() const noexcept { return advanced_at_ + tick_; }

 private:
  Duration tick_;
  TimePoint advanced_at_{};
  Duration elapsed_{};
};

}  // namespace manyworld::serving
