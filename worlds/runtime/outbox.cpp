// Outbox: the operations whose requests have finished, until they are published.
#include "worlds/runtime/outbox.hpp"

#include <thread>

namespace manyworld::detail {

// Publishing never blocks, so the wait is long only if the other thread has lost its core.
[[gnu::noinline]] void Outbox::wait_for_turn(std::uint64_t turn) const noexcept {
  constexpr int yields_before_sleeping = 64;
  for (int round = 0; published_.load(std::memory_order_acquire) < turn; ++round) {
    if (round < yields_before_sleeping) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(20));
    }
  }
}

void Outbox::publish(Operation* first, std::uint64_t turn) noexcept {
  for (Operation* operation = first; operation != nullptr; operation = operation->next_in_outbox_) {
    operation->publish();
  }
  published_.store(turn + 1, std::memory_order_release);
  while (first != nullptr) std::exchange(first, first->next_in_outbox_)->drop_reference();
}

}  // namespace manyworld::detail
