// The control thread: readiness and timers from Asio, which no other file includes.
#pragma once

#include <memory>
#include <string>

#include "core/time.hpp"
#include "core/workers.hpp"

namespace manyworld::detail {

/// Jobs on it never block or run the program's code. Every call here is thread-safe.
class ControlLoop {
 public:
  /// Throws Exception if there is no descriptor or thread to be had.
  explicit ControlLoop(SerialQueue::OnException on_exception);
  ControlLoop(const ControlLoop&) = delete;
  ControlLoop& operator=(const ControlLoop&) = delete;
  ~ControlLoop();

  /// Jobs run in order. After `stop` they are dropped.
  void post(Job job);
  /// Runs the jobs that are posted and joins the thread. Not for the control thread.
  void stop();

  struct Reactor;

 private:
  friend class Timer;
  friend class FdWatch;
  /// Throws Exception after `stop`.
  std::shared_ptr<Reactor> reactor();

  struct WorkerRetries;

  std::mutex mutex_;
  std::shared_ptr<Reactor> reactor_;
  std::unique_ptr<WorkerRetries> worker_retries_;
  std::thread thread_;
};

/// Calls `on_fire` on the control thread. A call can be under way while another thread destroys
/// the Timer, so `on_fire` should hold its owner weakly.
class Timer {
 public:
  Timer(ControlLoop& loop, Job on_fire);
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  ~Timer();

  /// Fires at `due`, unless it is already set to fire earlier.
  void arm(TimePoint due);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Calls `on_ready` on the control thread, under the same terms as Timer. Destroy it before closing
/// the descriptor.
class FdWatch {
 public:
  FdWatch(ControlLoop& loop, int fd, Job on_ready);
  FdWatch(const FdWatch&) = delete;
  FdWatch& operator=(const FdWatch&) = delete;
  ~FdWatch();

  /// Asks for one call when the descriptor is readable, or writable, or has failed.
  void arm(bool readable, bool writable);
  /// Until the next `arm`, traffic does not wake the control thread.
  void park();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// A job that calls `method` if `owner` still lives.
template <class T>
Job weakly(std::weak_ptr<T> owner, void (T::*method)()) {
  return [owner = std::move(owner), method] {
    if (const auto strong = owner.lock()) ((*strong).*method)();
  };
}

}  // namespace manyworld::detail
