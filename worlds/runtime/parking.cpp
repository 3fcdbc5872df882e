// The choice of which thread does a session's I/O.
//
// Normally the link wakes the control thread. Once a waiting thread has been seen to do the I/O
// itself, the session is parked: the link wakes nobody, and the control thread looks in every
// millisecond, until that thread has stopped moving anything or somebody goes to sleep.
#include "worlds/runtime/inbox.hpp"
#include "worlds/runtime/session.hpp"
#include "worlds/runtime/slot.hpp"

namespace manyworld::detail {
namespace {

constexpr Duration park_interval = std::chrono::milliseconds(1);

}  // namespace

// Taking the lock would put the waiting thread to sleep, a thousand times a second.
void Session::on_look_in() {
  if (driven_.exchange(false, std::memory_order_relaxed)) {
    if (const auto timer = weak_look_in_.lock()) timer->arm(Clock::now() + park_interval);
    return;
  }
  Lock lock(mutex_);
  if (!parked_) return;
  leave_park();
  slot_->settle(lock);
}

bool Session::inbox_polled() noexcept {
  const std::uint64_t polls = context_.settings.inbox->polls();
  return std::exchange(inbox_polls_seen_, polls) != polls;
}

void Session::try_to_park() {
  if (parked_ || attended_ops_ != 0 || !live()) return;
  if (!context_.settings.inbox->park(shared_from_this())) return;
  parked_ = true;

  link_->park();
  look_in_->arm(Clock::now() + park_interval);
}

// The control thread serves every world, and so should not be the one to copy large payloads.
void Session::rouse_for_transfer() {
  const bool transferring = inbound_.transferring() || outbound_.transferring();
  if (!transferring || parked_ || !live() || channels_.busy()) return;
  if (attended_ops_ == 0) {
    if (!inbound_.transferring() || !context_.settings.inbox->wake_to_poll()) return;
  } else {
    if (attended_ops_ != 1 || last_attended_.op == nullptr || !last_attended_.op->wake_to_poll())
      return;
    unattend(*last_attended_.pending);
  }

  try_to_park();
}

void Session::leave_park() {
  if (std::exchange(parked_, false)) context_.settings.inbox->unpark(*this);
}

void Session::unpark() {
  with_lock([&] { leave_park(); });
}

void Session::mark_sleeping(Operation& op, Pending& pending) {
  with_lock([&] {
    if (op.ended()) return;
    if (!std::exchange(pending.attended, true)) ++attended_ops_;
    last_attended_ = {&op, &pending};
    leave_park();
  });
}

}  // namespace manyworld::detail
