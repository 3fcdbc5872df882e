// Parking: the choice of which thread does a session's I/O.
//
// Normally the link wakes the control thread. Once a waiting thread has been seen to do the I/O
// itself, the session is parked: the link wakes nobody, which spares a hand-off for each message.
// The control thread checks every millisecond, and takes the link back when the waiting thread has
// stopped moving anything. It also gets it back as soon as a thread goes to sleep on an operation.
#pragma once

#include <atomic>
#include <memory>

#include "core/control_loop.hpp"
#include "worlds/runtime/operations.hpp"
#include "worlds/runtime/slot_lock.hpp"

namespace manyworld::detail {

class Parking {
 public:
  /// `on_idle_check` must call `polled_since_last_check`, and `unpark` if that is false.
  void start(const std::shared_ptr<Session>& session, Job on_idle_check);
  /// The session has ended.
  void stop() MW_UNDER_SLOT_LOCK;

  [[nodiscard]] bool parked() const noexcept MW_UNDER_SLOT_LOCK { return parked_; }
  /// False if it was parked already, or if a sleeping thread needs the control thread.
  bool park() MW_UNDER_SLOT_LOCK;
  void unpark() MW_UNDER_SLOT_LOCK;

  /// A waiting thread has moved something.
  void on_polled() noexcept { polled_.store(true, std::memory_order_relaxed); }
  /// If so, it arranges the next check. It takes no lock, since that would put the waiting thread
  /// to sleep a thousand times a second.
  bool polled_since_last_check();
  /// Whether a thread has waited in `recv_any` since the last call.
  bool inbox_polled() noexcept MW_UNDER_SLOT_LOCK;
  /// A thread that waits for a collective has looked at the link. That counts until `unpark`.
  void on_collective_polled() noexcept MW_UNDER_SLOT_LOCK { collective_polled_ = true; }
  [[nodiscard]] bool collective_polled() const noexcept MW_UNDER_SLOT_LOCK {
    return collective_polled_;
  }

  void add_sleeper(Operation& op, PostedOp& posted) MW_UNDER_SLOT_LOCK;
  void remove_sleeper(PostedOp& posted) noexcept MW_UNDER_SLOT_LOCK {
    if (!std::exchange(posted.has_sleeper, false)) return;
    --sleepers_;
    if (last_sleeper_.posted == &posted) last_sleeper_ = {};
  }
  /// If exactly one thread sleeps for this session, has it go back to polling. For an `incoming`
  /// payload, that can be one in `recv_any`. False if none is willing.
  bool wake_lone_sleeper(bool incoming) MW_UNDER_SLOT_LOCK;

 private:
  // These three are fixed by `start`.
  std::weak_ptr<Session> session_;
  InboxImpl* inbox_ = nullptr;
  std::weak_ptr<Timer> weak_idle_check_;

  std::atomic<bool> polled_{false};
  std::shared_ptr<Timer> idle_check_;
  bool parked_ MW_SLOT_GUARDED = false;
  bool collective_polled_ MW_SLOT_GUARDED = false;
  std::uint64_t inbox_polls_seen_ MW_SLOT_GUARDED = 0;
  int sleepers_ MW_SLOT_GUARDED = 0;
  struct Sleeper {
    Operation* op = nullptr;
    PostedOp* posted = nullptr;
  };
  Sleeper last_sleeper_ MW_SLOT_GUARDED;
};

}  // namespace manyworld::detail
