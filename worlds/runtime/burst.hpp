// Pure core: decides from the time alone when a small send should wait for those after it.
//
// A write to a socket costs as much for one small message as for fifty. So once sends have come
// back to back for a while, the next ones are gathered, and go in one write.
#pragma once

#include <algorithm>
#include <cstddef>

#include "core/time.hpp"

namespace manyworld::detail {

class Burst {
 public:
  /// No send waits for more than this, or for more than so many others.
  static constexpr Duration max_delay = std::chrono::microseconds(100);
  static constexpr std::size_t max_gathered = 256;

  /// A send has been queued, and is `small` enough to share a write. Says whether it should wait.
  bool gathers(bool small, TimePoint now) noexcept {
    in_a_row_ = small && now - last_ < max_gap ? in_a_row_ + 1 : 0;
    last_ = now;
    if (rest_left_ != 0) --rest_left_;
    if (in_a_row_ < threshold || rest_left_ != 0 || gathered_ == max_gathered) return false;
    ++gathered_;
    return true;
  }
  /// The call that queued it has returned, so the time until the next is the program's.
  void returned(TimePoint now) noexcept { last_ = now; }

  /// What was gathered is being written. A program that waits for each send gains nothing from
  /// gathering, and so it is tried ever more rarely.
  void released() noexcept {
    if (gathered_ == 0) return;
    rest_ = gathered_ == 1 ? std::min(2 * rest_ + threshold, longest_rest) : 0;
    rest_left_ = rest_;
    gathered_ = 0;
  }
  [[nodiscard]] std::size_t gathered() const noexcept { return gathered_; }

 private:
  /// About the cost of one write.
  static constexpr Duration max_gap = std::chrono::microseconds(5);
  static constexpr std::size_t threshold = 4;
  static constexpr std::size_t longest_rest = 1024;

  TimePoint last_{};
  std::size_t in_a_row_ = 0;
  /// For how many sends it does not try.
  std::size_t rest_ = 0;
  std::size_t rest_left_ = 0;
  std::size_t gathered_ = 0;
};

}  // namespace manyworld::detail
