// Measures how long a peer has taken nothing from a member that is leaving.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/time_point.hpp"

namespace manyworld::detail {

class LeaveProgress {
 public:
  /// How long a member waits for the peer to hang up, once the peer has everything.
  static constexpr Duration longest_wait_for_hang_up = std::chrono::seconds(5);

  /// One of these changes whenever the peer takes something.
  struct Sample {
    std::uint64_t steps = 0;
    std::size_t undelivered_bytes = 0;

    friend bool operator==(const Sample&, const Sample&) = default;
  };

  /// Returns for how long the samples have been the same. `elapsed` is the time since the last one.
  Duration stalled_for(const Sample& sample, Duration elapsed) noexcept {
    stalled_for_ = sample == last_ ? stalled_for_ + elapsed : Duration::zero();
    last_ = sample;
    return stalled_for_;
  }
  void restart() noexcept { stalled_for_ = {}; }

 private:
  Sample last_;
  Duration stalled_for_{};
};

}  // namespace manyworld::detail
