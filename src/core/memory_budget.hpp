// MemoryBudget: a manager's `memory_limit`, and the shares of it that its sessions hold.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>

namespace manyworld::detail {

/// Sessions claim a part of it. Spare buffers may use whatever is unclaimed. Thread-safe.
///
/// What is claimed cannot be taken away. So to be fair it lets nobody hold more than is left for
/// the others: one session can have half, each of n gets an equal part, and a newcomer finds room.
class MemoryBudget {
 public:
  explicit MemoryBudget(std::size_t limit_bytes) : limit_(limit_bytes) {}

  [[nodiscard]] std::size_t limit() const noexcept { return limit_; }
  /// It is above the limit while messages are fetched for receives that wait.
  [[nodiscard]] std::size_t claimed() const noexcept { return claimed_; }
  [[nodiscard]] std::size_t unclaimed() const noexcept { return left_of(limit_, claimed()); }

 private:
  friend class BudgetClaim;

  static std::size_t left_of(std::size_t whole, std::size_t used) noexcept {
    return whole - std::min(whole, used);
  }

  const std::size_t limit_;
  std::atomic<std::size_t> claimed_{0};
  /// The part of `claimed_` that is promised to senders. It may never be used, so it is kept to
  /// half.
  std::atomic<std::size_t> windows_{0};
};

/// What one session holds: the messages that it has fetched ahead, and the extension of its window.
class BudgetClaim {
 public:
  /// The budget must outlive it.
  explicit BudgetClaim(MemoryBudget& budget) noexcept : budget_(budget) {}
  BudgetClaim(const BudgetClaim&) = delete;
  BudgetClaim& operator=(const BudgetClaim&) = delete;
  ~BudgetClaim() { settle(0, 0); }

  /// Claims one more message, if that is fair.
  bool try_to_fetch(std::size_t bytes) noexcept {
    if (!try_to_add(bytes, fetched_)) return false;
    fetched_ += bytes;
    return true;
  }

  /// Claims as much of a window of `wish` bytes as is fair, and returns what it then holds for one.
  std::size_t grow_window(std::size_t wish) noexcept {
    const std::size_t more = MemoryBudget::left_of(std::min(wish, fair_window()), window_);
    if (more != 0 && try_to_add(more, 0)) {
      budget_.windows_ += more;
      window_ += more;
    }
    return window_;
  }
  [[nodiscard]] std::size_t fair_window() const noexcept {
    const std::size_t for_windows =
        MemoryBudget::left_of(budget_.limit_ / 2, budget_.windows_ - window_);
    return std::min(for_windows, budget_.unclaimed() + window_) / 2;
  }
  /// So much is promised that windows which lie unused should be given back.
  [[nodiscard]] bool windows_are_scarce() const noexcept {
    return budget_.windows_ > budget_.limit_ / 4 || budget_.unclaimed() < budget_.limit_ / 4;
  }

  /// Says what the session really holds. `fetched` may have grown without leave, since a message
  /// that a receive has dropped must be kept. The window can only shrink here.
  void settle(std::size_t fetched, std::size_t window) noexcept {
    window = std::min(window, window_);
    if (fetched == fetched_ && window == window_) return;
    // Unsigned arithmetic wraps, so these also subtract.
    budget_.claimed_ += (fetched + window) - (fetched_ + window_);
    budget_.windows_ += window - window_;
    fetched_ = fetched;
    window_ = window;
  }

 private:
  /// Claims `bytes` if that leaves `margin` unclaimed.
  bool try_to_add(std::size_t bytes, std::size_t margin) noexcept {
    for (std::size_t before = budget_.claimed_;
         bytes + margin <= MemoryBudget::left_of(budget_.limit_, before);) {
      if (budget_.claimed_.compare_exchange_weak(before, before + bytes)) return true;
    }
    return false;
  }

  MemoryBudget& budget_;
  std::size_t fetched_ = 0;
  std::size_t window_ = 0;
};

}  // namespace manyworld::detail
