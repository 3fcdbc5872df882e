// FetchQueue: the sessions of one inbox whose next message does not fit the manager's budget.
#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "core/control_loop.hpp"
#include "core/lock.hpp"

namespace manyworld::detail {

class Session;

struct FetchOutcome {
  enum class Kind {
    served,     ///< It has fetched within the budget, or no longer needs to.
    overdrawn,  ///< It has fetched beyond the budget.
    refused,
  };

  Kind kind;
  /// The message.
  std::uint64_t sequence = 0;
  bool distant = false;
};

/// They are served in order, on the control thread. Beyond the budget, one message is fetched for
/// each `recv_any` that waits. One that has stalled or is slow does not count, so its sender blocks
/// nobody.
class FetchQueue : public std::enable_shared_from_this<FetchQueue> {
 public:
  /// `waiting_receives` is called with no lock held.
  static std::shared_ptr<FetchQueue> make(ControlLoop& loop,
                                          std::function<std::size_t()> waiting_receives);

  [[nodiscard]] bool empty() const noexcept { return empty_.load(); }

  // These may be called with a slot's lock or the inbox's.

  void join(std::weak_ptr<Session> session) MW_EXCLUDES(mutex_);
  /// The program has called `recv_any`, which may have freed memory or had to wait.
  void on_receive(bool waits) MW_EXCLUDES(mutex_);
  void close() MW_EXCLUDES(mutex_);

 private:
  struct Overdraft {
    std::weak_ptr<Session> session;
    std::uint64_t sequence;
    Duration stall;
    TimePoint started;
    TimePoint moved;
    std::optional<std::uint64_t> progress;
  };

  void serve() MW_EXCLUDES(mutex_);
  /// Forgets those that have been taken or lost, and counts those that are neither stalled nor
  /// slow.
  std::size_t review_overdrafts(TimePoint now);

  std::function<std::size_t()> waiting_receives_;
  Mutex mutex_;
  std::atomic<bool> empty_{true};
  std::deque<std::weak_ptr<Session>> sessions_ MW_GUARDED_BY(mutex_);
  std::optional<Timer> timer_ MW_GUARDED_BY(mutex_);
  /// The calls of `recv_any` since a session was last served.
  std::size_t receives_passed_ MW_GUARDED_BY(mutex_) = 0;
  /// One of them had to wait, if only for a moment, as those of a program that polls do.
  bool receive_waited_ MW_GUARDED_BY(mutex_) = false;
  /// The control thread's.
  std::vector<Overdraft> overdrafts_;
};

}  // namespace manyworld::detail
