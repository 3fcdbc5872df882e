// GpuTurn: limits how many communicators have kernels in flight on one GPU.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "core/process.hpp"
#include "core/time.hpp"
#include "gpu/gpu.hpp"

namespace manyworld::detail {

/// Streams share a few hardware queues, where one world's waiting kernel can block another's, so
/// only a few communicators launch at a time. Its owner's lock guards it.
class GpuTurn {
 public:
  explicit GpuTurn(const Gpu& gpu)
      : busy_(per_process<Counts>()[static_cast<std::size_t>(gpu.device().index) % max_gpus]) {}

  /// Whether to launch now. If not, ask again soon.
  bool may_launch() {
    const bool free = kernels_ != 0 || busy_ < max_busy;
    if (!free) crowded_since_ = std::min(crowded_since_, Clock::now());
    if (!free && Clock::now() - crowded_since_ < max_wait) return false;
    crowded_since_ = never;
    return true;
  }

  void kernel_entered() {
    if (kernels_++ == 0) ++busy_;
  }
  void kernel_left() {
    if (--kernels_ == 0) --busy_;
  }

 private:
  static constexpr std::size_t max_gpus = 64;
  static constexpr int max_busy = 8;
  /// After this it goes ahead anyway, since the busy ones may stream for ever or be frozen.
  static constexpr Duration max_wait = std::chrono::milliseconds(5);
  using Counts = std::array<std::atomic<int>, max_gpus>;

  std::atomic<int>& busy_;
  std::size_t kernels_ = 0;
  TimePoint crowded_since_ = never;
};

}  // namespace manyworld::detail
