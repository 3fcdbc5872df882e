// MemoryBudget: a manager's `memory_limit`, and the shares of it that its sessions hold.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>

namespace manyworld::detail {

/// Sessions claim a part of it. Spare buffers may use whatever is unclaimed. Thread-safe.
class MemoryBudget {
 public:
  explicit MemoryBudget(std::size_t limit_bytes) : limit_(limit_bytes) {}

  [[nodiscard]] std::size_t limit() const noexcept { return limit_; }
  /// It is above the limit while messages are fetched for receives that wait.
  [[nodiscard]] std::size_t claimed() const noexcept { return claimed_; }
  [[nodiscard]] std::size_t unclaimed() const noexcept {
    return limit_ - std::min(limit_, claimed());
  }

 private:
  const std::size_t limit_;
  std::atomic<std::size_t> claimed_{0};
};

}  // namespace manyworld::detail
