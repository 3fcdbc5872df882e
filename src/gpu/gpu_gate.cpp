// GpuGate: keeps apart the kinds of work on one GPU that would block or spoil each other.
#include "gpu/gpu_gate.hpp"

#include <algorithm>
#include <map>

#include "core/process.hpp"
#include "gpu/running_worlds.hpp"

namespace manyworld::detail {
namespace {

/// A drain that fails, as it does while a peer is frozen, is followed by a longer time in which
/// launches go on, and then by a drain that is twice as long.
constexpr Duration first_drain_time = std::chrono::milliseconds(2);
constexpr int open_times_per_drain = 8;
/// After a free that has held up a launch, launches go on for as long as it took, within these.
constexpr Duration least_open_time = std::chrono::milliseconds(5);
constexpr Duration most_open_time = std::chrono::seconds(1);
/// NCCL counts as idle this long after its last launch.
constexpr Duration nccl_idle_time = std::chrono::seconds(1);
/// NCCL's proxy thread takes up to 500 ms to see an abort. A free that begins sooner waits for it.
constexpr Duration ripening_time = std::chrono::milliseconds(600);

}  // namespace

GpuGate& GpuGate::of(Device device) {
  struct Gates {
    std::mutex mutex;
    std::map<int, GpuGate> by_index;
  };
  auto& gates = per_process<Gates>();
  const std::lock_guard lock(gates.mutex);
  const auto [entry, is_new] = gates.by_index.try_emplace(device.index);
  GpuGate& gate = entry->second;
  if (is_new) RunningWorlds::get().after_the_last([&gate] { gate.free_stopped(); });
  return gate;
}

GpuGate::Hold GpuGate::add_stopped() {
  const std::lock_guard lock(mutex_);
  return take(Use::stopped);
}

GpuGate::Hold GpuGate::try_launch() {
  const std::lock_guard lock(mutex_);
  if (holds(Use::free) == 0 && Clock::now() >= drain_until_) return take(Use::launch);
  launch_refused_ = true;
  return {};
}

GpuGate::Hold GpuGate::try_connect() {
  const std::lock_guard lock(mutex_);
  return holds(Use::pause) == 0 ? take(Use::connect) : Hold{};
}

bool GpuGate::paused() {
  const std::lock_guard lock(mutex_);
  return holds(Use::pause) != 0;
}

GpuGate::Hold GpuGate::fence() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return holds(Use::pause) == 0; });
  return take(Use::fence);
}

GpuGate::Hold GpuGate::free() { return wait_to_free(waiting_); }

GpuGate::Hold GpuGate::free_when_idle() { return wait_to_free(parked_); }

void GpuGate::free_stopped() {
  std::unique_lock lock(mutex_);
  ++hurries_;
  changed_.notify_all();
  changed_.wait(lock, [&] { return holds(Use::stopped) == 0 || holds(Use::pause) != 0; });
  --hurries_;
}

GpuGate::Hold GpuGate::pause(TimePoint deadline) {
  // Declared first, so that it is dropped after the lock.
  Hold hold;
  std::unique_lock lock(mutex_);
  hold = take(Use::pause);
  changed_.notify_all();
  const bool quiet = changed_.wait_until(lock, deadline, [&] {
    return holds(Use::connect) == 0 && holds(Use::fence) == 0 && holds(Use::free) == 0;
  });
  return quiet ? std::move(hold) : Hold{};
}

GpuGate::Hold GpuGate::take(Use use) {
  ++holds(use);
  return {this, Release{use}};
}

void GpuGate::release(Use use) noexcept {
  const std::lock_guard lock(mutex_);
  if (--holds(use) != 0) return;
  const TimePoint now = Clock::now();
  if (use == Use::free && std::exchange(launch_refused_, false)) {
    open_until_ = now + std::clamp<Duration>(now - freeing_since_, least_open_time, most_open_time);
  }
  if (use == Use::launch) {
    last_launch_ = now;
    // Parked threads are not woken for every round. They look again by themselves.
    if (waiting_.empty()) return;
  }
  // Here, since the next launch could come before a waiter has woken.
  advance(now);
  changed_.notify_all();
}

GpuGate::Hold GpuGate::wait_to_free(std::vector<Waiter*>& queue) {
  std::unique_lock lock(mutex_);
  Waiter waiter{Clock::now() + ripening_time};
  queue.push_back(&waiter);
  while (!waiter.admitted) {
    const TimePoint again = advance(Clock::now());
    if (!waiter.admitted) changed_.wait_until(lock, again);
  }
  return {this, Release{Use::free}};
}

TimePoint GpuGate::advance(TimePoint now) {
  const TimePoint unpark_at = unpark(now);
  if (waiting_.empty()) return unpark_at;
  if (holds(Use::pause) != 0 || (holds(Use::free) != 0 && launch_refused_)) return never;
  const bool has_drained = drain_time_ != Duration::zero();
  if (now < open_until_ && (holds(Use::launch) != 0 || !has_drained)) return open_until_;
  if (holds(Use::launch) == 0) {
    admit_waiters(now);
    return unpark_at;
  }
  drain_time_ = std::max(2 * drain_time_, first_drain_time);
  drain_until_ = now + drain_time_;
  open_until_ = drain_until_ + open_times_per_drain * drain_time_;
  return open_until_;
}

TimePoint GpuGate::unpark(TimePoint now) {
  const TimePoint idle_at = (holds(Use::launch) == 0 ? last_launch_ : now) + nccl_idle_time;
  const bool crowded = parked_.size() >= max_parked;
  while (!parked_.empty()) {
    const TimePoint ripe_at = parked_.front()->ripe_at;
    const TimePoint due = crowded ? ripe_at : std::max(ripe_at, idle_at);
    if (now < due && hurries_ == 0) return due;
    waiting_.push_back(parked_.front());
    parked_.erase(parked_.begin());
  }
  return never;
}

void GpuGate::admit_waiters(TimePoint now) {
  if (holds(Use::free) == 0) freeing_since_ = now;
  holds(Use::free) += static_cast<int>(waiting_.size());
  for (Waiter* waiter : waiting_) waiter->admitted = true;
  waiting_.clear();
  drain_until_ = open_until_ = now;
  drain_time_ = {};
  changed_.notify_all();
}

}  // namespace manyworld::detail
