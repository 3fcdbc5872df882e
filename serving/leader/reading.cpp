// The choice of which thread reads the pool's inbox.
//
// One thread at a time reads, for all requests. If it can, a thread that waits for its result does
// that itself, which spares a hand-off. Otherwise the pump does.
#include <algorithm>
#include <thread>

#include "leader/leader.hpp"

namespace manyworld::serving {
namespace {

using namespace std::chrono_literals;

/// How long the pump leaves the inbox to a thread that may be about to wait again.
constexpr Duration lease = 1ms;

}  // namespace

void Leader::start() {
  pump_thread_.post([self = shared_from_this()] { self->pump(); });
}

void Leader::mark_sleeping(Id id) {
  const Lock lock(mutex_);
  const auto found = requests_.find(id);
  if (found == requests_.end()) return;
  found->second.awaited = true;
  if (!std::exchange(found->second.sleeping, true)) ++sleeping_requests_;
  if (!reading_) wake_pump_.notify_one();
}

void Leader::read_for(Id id, Duration timeout) {
  const TimePoint until = after(Clock::now(), timeout);
  Lock lock(mutex_);
  if (const auto found = requests_.find(id); found != requests_.end()) found->second.awaited = true;
  waiter_seen_ = true;
  if (reading_) return;
  reading_ = true;
  reading_for_ = id;
  // Read at least once. The pump leaves the inbox to any thread that waits, however short its
  // timeout.
  while (requests_.contains(id) || goal_waits_.contains(id)) {
    read(lock, until);
    if (Clock::now() >= until) break;
  }
  reading_ = false;
  if (sleeping_requests_ != 0 || pump_asleep_) wake_pump_.notify_one();
}

void Leader::wake_reader_of(Id id) const noexcept {
  if (id == reading_for_ && blocked_until_) next_.cancel();
}

void Leader::pump() {
  Lock lock(mutex_);
  while (!closed_) {
    if (!reading_ && (sleeping_requests_ != 0 || !waiter_seen_)) {
      reading_ = true;
      read(lock, never);
      reading_ = false;
    } else if (std::exchange(waiter_seen_, false)) {
      wake_pump_.wait_for(lock, lease);
    } else {
      pump_asleep_ = true;
      wake_pump_.wait(lock);
      pump_asleep_ = false;
    }
  }
}

void Leader::read(Lock& lock, TimePoint until) {
  std::optional<Result<Message>> news;
  try {
    if (!next_.valid()) next_ = inbox_.recv_any();
  } catch (const std::bad_alloc&) {
    transact(lock, [] {});
    std::this_thread::sleep_for(1ms);
    return lock.lock();
  }
  const TimePoint wake_at = std::min(until, alarm());
  blocked_until_ = wake_at;
  lock.unlock();
  const bool has_news = next_.wait_for(wake_at - Clock::now());
  lock.lock();
  blocked_until_.reset();
  transact(lock, [&] {
    if (!has_news) return;
    news = std::exchange(next_, {}).wait();
    if (!closed_) *news ? receive(**news) : receive(news->error());
  });
  news.reset();
  lock.lock();
}

TimePoint Leader::alarm() const {
  TimePoint first = std::min(dispatcher_.alarm(), next_trim_);
  for (const auto& [id, wait] : goal_waits_) first = std::min(first, wait.deadline);
  if (!closing_) return first;
  return std::min(first, closing_->deadline.value_or(closing_->clock.next_tick()));
}

}  // namespace manyworld::serving
