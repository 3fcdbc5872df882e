// Outbox: the operations whose requests have finished, until they are published.
//
// Publishing wakes a thread or queues a callback, and dropping an operation can free tensors.
// Neither is done under the lock. Each transaction takes a batch before it unlocks, and publishes
// it after. Batches take turns, so the program sees operations end in the order in which they did.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/operation.hpp"

namespace manyworld::detail {

class Outbox {
 public:
  /// Its destructor publishes. By then, all that earlier transactions ended is published too.
  class Batch {
   public:
    explicit Batch(Outbox& outbox) noexcept : outbox_(outbox) {}
    Batch(const Batch&) = delete;
    Batch& operator=(const Batch&) = delete;
    [[gnu::always_inline]] ~Batch() {
      if (outbox_.published_.load(std::memory_order_acquire) < turn_) outbox_.wait_for_turn(turn_);
      if (first_ != nullptr) outbox_.publish(first_, turn_);
    }

    /// Under the lock.
    [[gnu::always_inline]] void take_all() noexcept {
      turn_ = outbox_.batches_;
      if (outbox_.first_ == nullptr) return;
      first_ = std::exchange(outbox_.first_, nullptr);
      ++outbox_.batches_;
    }

   private:
    Outbox& outbox_;
    Operation* first_ = nullptr;
    std::uint64_t turn_ = 0;
  };

  /// Under the lock, once the result is stored. It takes over one reference.
  void add(Operation& operation) noexcept {
    (first_ == nullptr ? first_ : last_->next_in_outbox_) = &operation;
    last_ = &operation;
  }

 private:
  void wait_for_turn(std::uint64_t turn) const noexcept;
  void publish(Operation* first, std::uint64_t turn) noexcept;

  Operation* first_ = nullptr;
  Operation* last_ = nullptr;
  /// How many batches with operations in them have been taken, and how many published.
  std::uint64_t batches_ = 0;
  std::atomic<std::uint64_t> published_{0};
};

}  // namespace manyworld::detail
