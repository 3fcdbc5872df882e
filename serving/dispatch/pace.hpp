// Pace: how long a replica takes for a request, from the times that it reports.
#pragma once

#include <algorithm>
#include <array>

#include "common.hpp"

namespace manyworld::serving {

/// It takes the median of the last five, so that a warm-up or one long request does not count.
class Pace {
 public:
  void add(Duration handler_time, Duration now) noexcept {
    times_[added_++ % times_.size()] = handler_time;
    const std::size_t count = std::min(added_, times_.size());
    std::array sorted = times_;
    std::ranges::sort(sorted);
    if (count > 1) typical_ = sorted[sorted.size() - count + (count - 1) / 2];
    added_at_ = now;
  }

  /// Zero if it is not known. An old value is forgotten, since a replica that was once slow would
  /// otherwise get no request with which to show that it has recovered.
  [[nodiscard]] Duration typical(Duration now) const noexcept {
    const Duration age = now - added_at_;
    return age > std::chrono::seconds(1) && age / 200 > typical_ ? Duration::zero() : typical_;
  }

 private:
  std::array<Duration, 5> times_{};
  std::size_t added_ = 0;
  Duration typical_{};
  Duration added_at_{};
};

}  // namespace manyworld::serving
