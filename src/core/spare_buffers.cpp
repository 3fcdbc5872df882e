// SpareBuffers: the freed buffers that a manager keeps for all its worlds.
#include "core/spare_buffers.hpp"

#include <algorithm>

#include "core/user_code.hpp"

namespace manyworld::detail {
namespace {

/// They are searched one by one.
constexpr std::size_t max_spares = 1024;
/// Sessions do not tell when they claim more of the budget, so the spares look this often.
constexpr Duration ageing_interval = std::chrono::seconds(1);

}  // namespace

/// Memory to free once the lock is released. Unmapping takes long, so the control thread, or one
/// that holds a session's lock, leaves it to a worker.
class SpareBuffers::Surplus {
 public:
  Surplus() = default;
  Surplus(const Surplus&) = delete;
  Surplus& operator=(const Surplus&) = delete;
  ~Surplus() {
    for (std::shared_ptr<void>& each : memory_) dispose(std::move(each));
  }

  void add(std::shared_ptr<void> memory) { memory_.push_back(std::move(memory)); }

 private:
  std::vector<std::shared_ptr<void>> memory_;
};

void SpareBuffers::set_alarm(std::function<void(TimePoint)> ask) {
  const std::lock_guard lock(mutex_);
  alarm_.swap(ask);
}

std::shared_ptr<void> SpareBuffers::take(Device device, std::size_t bytes) {
  Surplus surplus;
  const std::lock_guard lock(mutex_);
  const auto newest = std::find_if(spares_.rbegin(), spares_.rend(), [&](const Spare& spare) {
    return spare.bytes == bytes && spare.owner->device == device;
  });
  std::shared_ptr<void> memory;
  if (newest != spares_.rend()) memory = remove(std::next(newest).base());
  shrink_to(budget_->unclaimed(), surplus);
  return memory;
}

void SpareBuffers::give_back(const std::shared_ptr<Owner>& owner, std::shared_ptr<void> memory,
                             std::size_t bytes) {
  if (origin_.inherited()) return;
  Surplus surplus;
  const std::lock_guard lock(mutex_);
  const std::size_t room = budget_->unclaimed();
  if (bytes > std::min(owner->limit_bytes, room)) return shrink_to(room, surplus);
  while (owner->held_bytes + bytes > owner->limit_bytes) {
    surplus.add(remove(std::ranges::find(spares_, owner, &Spare::owner)));
  }
  shrink_to(room - bytes, surplus);
  if (spares_.size() == max_spares) surplus.add(remove(spares_.begin()));

  const TimePoint now = coarse_now();
  spares_.push_back({std::move(memory), bytes, now, owner});
  held_bytes_ += bytes;
  owner->held_bytes += bytes;
  if (spares_.size() == 1) ask_for_ageing(now);
}

void SpareBuffers::age(TimePoint now) {
  const NoUserCode must_not_block;
  Surplus surplus;
  const std::lock_guard lock(mutex_);
  while (!spares_.empty() && now - spares_.front().since >= keep_for) {
    surplus.add(remove(spares_.begin()));
  }
  shrink_to(budget_->unclaimed(), surplus);
  if (!spares_.empty()) ask_for_ageing(now);
}

bool SpareBuffers::drop_all() {
  std::vector<std::shared_ptr<void>> dropped;
  const std::lock_guard lock(mutex_);
  dropped.reserve(spares_.size());
  while (!spares_.empty()) dropped.push_back(remove(std::prev(spares_.end())));
  return !dropped.empty();
}

std::shared_ptr<void> SpareBuffers::close(Owner& owner) {
  const std::lock_guard lock(mutex_);
  owner.limit_bytes = 0;
  if (owner.held_bytes == 0) return nullptr;
  auto held = std::make_shared<std::vector<std::shared_ptr<void>>>();
  for (std::size_t i = spares_.size(); i-- > 0;) {
    const auto spare = spares_.begin() + static_cast<std::ptrdiff_t>(i);
    if (spare->owner.get() == &owner) held->push_back(remove(spare));
  }
  return held;
}

std::size_t SpareBuffers::held_bytes() const {
  const std::lock_guard lock(mutex_);
  return held_bytes_;
}

std::shared_ptr<void> SpareBuffers::remove(Position spare) {
  std::shared_ptr<void> memory = std::move(spare->memory);
  held_bytes_ -= spare->bytes;
  spare->owner->held_bytes -= spare->bytes;
  spares_.erase(spare);
  return memory;
}

void SpareBuffers::shrink_to(std::size_t bytes, Surplus& surplus) {
  while (held_bytes_ > bytes) surplus.add(remove(spares_.begin()));
}

void SpareBuffers::ask_for_ageing(TimePoint now) {
  if (alarm_) alarm_(now + ageing_interval);
}

}  // namespace manyworld::detail
