// Health: tells a replica that is broken from one that was sent bad requests.
//
// A replica that has failed several requests in a row is failing. While its stage has another that
// is not, it gets only probes: one request at a time, with a pause after each failure. The pause
// doubles if others have succeeded in it, and halves when another fails twice running, which
// suggests that the requests are bad. One success ends it all.
#pragma once

#include <algorithm>
#include <optional>

#include "common.hpp"

namespace manyworld::serving {

class Health {
 public:
  void on_success() noexcept { *this = {}; }

  /// `stage_successes` counts what the replicas of its stage have served so far. Returns true if
  /// this replica was healthy and has now failed twice or more in a row. The caller then calls
  /// `excuse` on the stage's failing replicas.
  bool on_failure(std::uint64_t stage_successes) noexcept {
    const bool was_failing = failing();
    if (was_failing && stage_successes != stage_successes_) {
      doublings_ = std::min(doublings_ + 1, max_doublings);
    }
    stage_successes_ = stage_successes;
    failures_in_a_row_ += was_failing ? 0 : 1;
    paused_at_.reset();
    return !was_failing && failures_in_a_row_ > 1;
  }

  /// The replica has said itself that it is at fault. Each time, the pause doubles.
  void step_out() noexcept {
    doublings_ = std::clamp(doublings_ + 1, doublings_to_be_broken, max_doublings);
    failures_in_a_row_ = failures_to_doubt;
    stepped_out_ = true;
    paused_at_.reset();
  }

  void excuse() noexcept {
    if (!stepped_out_) doublings_ = std::max(doublings_ - 1, 0);
  }

  /// Starts the pause that follows a failure, unless it has begun.
  void start_pause(TimePoint now) noexcept { paused_at_ = paused_at_.value_or(now); }

  [[nodiscard]] bool failing() const noexcept { return failures_in_a_row_ == failures_to_doubt; }
  /// It went on failing while others succeeded, so its failures say nothing about the requests.
  [[nodiscard]] bool broken() const noexcept { return doublings_ >= doublings_to_be_broken; }
  /// It gets only probes, even if its stage has no other replica.
  [[nodiscard]] bool stepped_out() const noexcept { return stepped_out_; }
  [[nodiscard]] TimePoint next_probe() const noexcept {
    return paused_at_ ? *paused_at_ + shortest_pause * (1 << doublings_) : never;
  }

 private:
  static constexpr int failures_to_doubt = 6;
  static constexpr int doublings_to_be_broken = 4;
  static constexpr int max_doublings = 10;
  static constexpr Duration shortest_pause = std::chrono::milliseconds(20);

  int failures_in_a_row_ = 0;
  int doublings_ = 0;
  bool stepped_out_ = false;
  std::uint64_t stage_successes_ = 0;
  std::optional<TimePoint> paused_at_;
};

}  // namespace manyworld::serving
