// A world's watchdog: the timer that has each session checked when its Liveness asks for it.
#include "watchdog/watchdog.hpp"

#include <utility>

namespace manyworld::detail {

std::shared_ptr<Watchdog> Watchdog::make(ControlLoop& loop) {
  auto watchdog = std::make_shared<Watchdog>();
  watchdog->timer_.emplace(loop, weakly(std::weak_ptr(watchdog), &Watchdog::on_timer));
  return watchdog;
}

void Watchdog::watch(std::weak_ptr<Watched> watched) {
  const auto strong = watched.lock();
  if (const auto next = strong ? strong->inspect(Clock::now(), Duration::zero()) : std::nullopt) {
    std::erase_if(watched_, [](const auto& other) { return other.expired(); });
    watched_.push_back(std::move(watched));
    wake_at(*next);
  }
}

void Watchdog::on_timer() {
  const TimePoint now = Clock::now();
  const Duration late = now - std::min(now, std::exchange(due_, never));
  TimePoint soonest = never;
  std::erase_if(watched_, [&](const std::weak_ptr<Watched>& watched) {
    const auto strong = watched.lock();
    const auto next = strong ? strong->inspect(now, late) : std::nullopt;
    soonest = std::min(soonest, next.value_or(never));
    return !next;
  });
  wake_at(soonest);
}

void Watchdog::wake_at(TimePoint due) {
  due_ = std::min(due_, due);
  timer_->arm(due_);
}

}  // namespace manyworld::detail
