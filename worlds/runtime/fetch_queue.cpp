// FetchQueue: the sessions of one inbox whose next message does not fit the manager's budget.
#include "worlds/runtime/fetch_queue.hpp"

#include "worlds/runtime/session.hpp"

namespace manyworld::detail {
namespace {

constexpr Duration overdraft_stall = std::chrono::milliseconds(100);
/// Its first bytes take a round trip.
constexpr Duration distant_overdraft_stall = std::chrono::milliseconds(400);
/// A transfer that has taken this long is slow. That doubles for each slow one, so that a receive
/// which waits on a slow network does not end up fetching from every sender at once.
constexpr Duration first_slow_overdraft = std::chrono::milliseconds(500);
/// After this many calls of `recv_any` that others have served, a session counts as waited for.
constexpr std::size_t max_receives_passed = 64;

}  // namespace

std::shared_ptr<FetchQueue> FetchQueue::make(ControlLoop& loop,
                                             std::function<std::size_t()> waiting_receives) {
  auto queue = std::make_shared<FetchQueue>();
  queue->waiting_receives_ = std::move(waiting_receives);
  const Lock lock(queue->mutex_);
  queue->timer_.emplace(loop, weakly(queue->weak_from_this(), &FetchQueue::serve));
  return queue;
}

void FetchQueue::join(std::weak_ptr<Session> session) {
  const Lock lock(mutex_);
  if (!timer_) return;
  sessions_.push_back(std::move(session));
  empty_ = false;
  timer_->arm(Clock::now());
}

void FetchQueue::on_receive(bool waits) {
  const Lock lock(mutex_);
  if (sessions_.empty()) return;
  ++receives_passed_;
  receive_waited_ = receive_waited_ || waits;
  timer_->arm(Clock::now());
}

void FetchQueue::close() {
  const Lock lock(mutex_);
  sessions_.clear();
  empty_ = true;
  timer_.reset();
}

std::size_t FetchQueue::review_overdrafts(TimePoint now) {
  std::size_t moving = 0;
  Duration slow = first_slow_overdraft;
  for (Overdraft& overdraft : overdrafts_) {
    const auto session = overdraft.session.lock();
    const auto progress = session ? session->progress_of(overdraft.sequence) : std::nullopt;
    if (std::exchange(overdraft.progress, progress) != progress) overdraft.moved = now;
    if (!progress || now - overdraft.moved >= overdraft.stall) continue;
    if (now - overdraft.started < slow) {
      ++moving;
    } else {
      slow *= 2;
    }
  }
  std::erase_if(overdrafts_, [](const Overdraft& overdraft) { return !overdraft.progress; });
  return moving;
}

void FetchQueue::serve() {
  const TimePoint now = Clock::now();
  std::size_t moving = review_overdrafts(now);
  // In this order: a message that is taken in between must not still count as waited for.
  const std::size_t waiting = waiting_receives_();
  Lock lock(mutex_);
  const bool waited_for =
      std::exchange(receive_waited_, false) || receives_passed_ >= max_receives_passed;
  const std::size_t allowed = std::max<std::size_t>(waiting, waited_for ? 1 : 0);
  while (!sessions_.empty()) {
    const std::weak_ptr<Session> next = sessions_.front();
    const FetchOutcome outcome = lock.unlocked([&] {
      const auto session = next.lock();
      return session ? session->fetch_in_turn(moving < allowed)
                     : FetchOutcome{FetchOutcome::Kind::served};
    });
    if (!timer_ || outcome.kind == FetchOutcome::Kind::refused) break;
    sessions_.pop_front();
    receives_passed_ = 0;
    if (outcome.kind == FetchOutcome::Kind::overdrawn) {
      const Duration stall = outcome.distant ? distant_overdraft_stall : overdraft_stall;
      overdrafts_.push_back({next, outcome.sequence, stall, now, now, {}});
      ++moving;
    }
  }
  empty_ = sessions_.empty();
  // Other inboxes free memory too, and do not say so.
  if (!sessions_.empty()) timer_->arm(now + overdraft_stall / (waiting != 0 ? 4 : 1));
}

}  // namespace manyworld::detail
