// Where the callback and the wake-up of an operation run.
#include "core/lock.hpp"
#include "core/operation.hpp"
#include "manyworld/detail/wake_up.hpp"
#include "manyworld/manager.hpp"

namespace manyworld::detail {
namespace {

thread_local bool in_wake_up_scope = false;

/// For operations that have no queue, and so no manager.
struct OrphanCallbacks {
  std::shared_ptr<ThreadQuota> threads =
      std::make_shared<ThreadQuota>(ManagerOptions().max_callback_threads);

  [[nodiscard]] std::shared_ptr<SerialQueue> new_queue() const {
    return std::make_shared<SerialQueue>(nullptr, nullptr, threads);
  }
};

}  // namespace

WakeUpScope::WakeUpScope() noexcept { in_wake_up_scope = true; }

WakeUpScope::~WakeUpScope() { in_wake_up_scope = false; }

bool Operation::setting_wake_up() noexcept { return in_wake_up_scope; }

void Operation::call_when_ended(std::unique_ptr<Callback> callback) {
  const bool wakes = std::exchange(in_wake_up_scope, false);
  (wakes ? wake_up_ : callback_) = std::move(callback);
  const std::uint32_t bit = wakes ? wake_up_bit : callback_bit;
  if (!inherited() && (state_.fetch_or(bit, std::memory_order_acq_rel) & ended_bit) == 0) {
    mark_sleeping();
  } else if (wakes) {
    schedule_wake_up();
  } else {
    schedule_callback();
  }
}

void Operation::schedule_callback() {
  // The callback is destroyed where it ran, whoever holds the operation last.
  Job job = [self = Ref(*this)] { std::exchange(self->callback_, nullptr)->run(); };
  if (SerialQueue* queue = inherited() ? nullptr : callback_queue()) {
    queue->post(std::move(job));
  } else {
    per_process<OrphanCallbacks>().new_queue()->post(std::move(job));
  }
}

void Operation::schedule_wake_up() {
  Job job = [self = Ref(*this)]() mutable {
    std::unique_ptr<Callback> wake_up = std::move(self->wake_up_);
    wake_up->run();
    // These two may be the last to hold tensors, whose deleters can block.
    const NoUserCode guard;
    wake_up.reset();
    self = {};
  };
  if (SerialQueue* queue = inherited() ? nullptr : callback_queue()) {
    queue->wake_ups().post(std::move(job));
  } else {
    per_process<OrphanCallbacks>().new_queue()->wake_ups().post(std::move(job));
  }
}

}  // namespace manyworld::detail
