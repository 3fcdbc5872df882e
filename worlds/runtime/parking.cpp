// Parking: the choice of which thread does a session's I/O.
#include "worlds/runtime/parking.hpp"

#include "worlds/runtime/inbox.hpp"
#include "worlds/runtime/session.hpp"

namespace manyworld::detail {
namespace {

constexpr Duration idle_check_interval = std::chrono::milliseconds(1);

}  // namespace

void Parking::start(const std::shared_ptr<Session>& session, Job on_idle_check) {
  session_ = session;
  inbox_ = session->context().settings.inbox.get();
  idle_check_ = std::make_shared<Timer>(*session->context().loop, std::move(on_idle_check));
  weak_idle_check_ = idle_check_;
}

void Parking::stop() {
  unpark();
  idle_check_.reset();
}

bool Parking::park() {
  if (parked_ || sleepers_ != 0 || !inbox_->park(session_.lock())) return false;
  parked_ = true;
  idle_check_->arm(Clock::now() + idle_check_interval);
  return true;
}

void Parking::unpark() {
  collective_polled_ = false;
  if (std::exchange(parked_, false)) inbox_->unpark(*session_.lock());
}

bool Parking::polled_since_last_check() {
  if (!polled_.exchange(false, std::memory_order_relaxed)) return false;
  if (const auto timer = weak_idle_check_.lock()) timer->arm(Clock::now() + idle_check_interval);
  return true;
}

bool Parking::inbox_polled() noexcept {
  const std::uint64_t polls = inbox_->polls();
  return std::exchange(inbox_polls_seen_, polls) != polls;
}

void Parking::add_sleeper(Operation& op, PostedOp& posted) {
  if (!std::exchange(posted.has_sleeper, true)) ++sleepers_;
  last_sleeper_ = {&op, &posted};
  unpark();
}

bool Parking::wake_lone_sleeper(bool incoming) {
  if (sleepers_ == 0) return incoming && inbox_->wake_to_poll();
  if (sleepers_ != 1 || last_sleeper_.op == nullptr || !last_sleeper_.op->wake_to_poll())
    return false;
  remove_sleeper(*last_sleeper_.posted);
  return true;
}

}  // namespace manyworld::detail
