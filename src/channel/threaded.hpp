// Threaded: the base of a channel or group whose blocking calls run on workers.
//
// It has their mutex, counts the workers, and remembers whether something has failed.
#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <stdexcept>
#include <thread>
#include <utility>
#include <variant>

#include "link/wire.hpp"

namespace manyworld::detail {

/// The bytes of a control message with these fields.
template <class... Fields>
ByteWriter control_message(const Fields&... fields) {
  ByteWriter out;
  out.put(fields...);
  return out;
}

class Threaded {
 public:
  Threaded(const Threaded&) = delete;
  Threaded& operator=(const Threaded&) = delete;
  virtual ~Threaded() = default;

 protected:
  using UniqueLock = std::unique_lock<std::mutex>;
  using RunOnWorker = std::function<void(std::function<void()>)>;
  using SteadyClock = std::chrono::steady_clock;

  /// For this long a thread yields rather than sleeps, which would add a wake-up to each hand-off.
  static constexpr std::chrono::microseconds spin_time{500};

  explicit Threaded(RunOnWorker run_on_worker) : run_on_worker_(std::move(run_on_worker)) {}

  /// The derived destructor calls this first, after its `abort`.
  void join_workers() {
    UniqueLock lock(mutex);
    changed.wait(lock, [&] { return workers_ == 0; });
  }

  /// Called without the mutex when a step of `unlocked` has thrown.
  virtual void on_exception(const std::exception& /*error*/) {}

  // These need the mutex held.

  /// Wakes the threads that wait on something other than `changed`.
  virtual void interrupt() {}

  /// Fails for good, and wakes every thread. An abort has no `cause`.
  void fail(const std::exception_ptr& cause = nullptr) {
    if (!std::exchange(failed_, true)) cause_ = cause;
    changed.notify_all();
    interrupt();
  }
  [[nodiscard]] bool failed() const noexcept { return failed_; }
  /// Throws the first failure, if there was one.
  void check() const {
    if (cause_) std::rethrow_exception(cause_);
    if (failed_) throw std::runtime_error("it was aborted");
  }
  /// Waits for `condition`. False if there is a failure first.
  template <class Condition>
  bool await(UniqueLock& lock, Condition condition) {
    changed.wait(lock, [&] { return failed_ || condition(); });
    return !failed_;
  }

  /// Runs `job(lock)` on a worker, with the mutex held. It must not throw.
  template <class F>
  void spawn(F job) {
    spawn_with<std::monostate>(
        [job = std::move(job)](UniqueLock& lock, std::monostate& /*unused*/) { job(lock); });
  }

  /// The same for `job(lock, local)`. The worker destroys `local` last, without the mutex, and
  /// `join_workers` does not wait for that.
  template <class Local, class F>
  void spawn_with(F job) {
    ++workers_;
    run_on_worker_([this, job = std::move(job)] {
      Local local;
      UniqueLock lock(mutex);
      job(lock, local);
      --workers_;
      changed.notify_all();
    });
  }

  /// Runs `step` without the mutex. If it throws, that is a failure and this returns false.
  template <class F>
  bool unlocked(UniqueLock& lock, F&& step) {
    std::exception_ptr thrown;
    lock.unlock();
    try {
      std::forward<F>(step)();
    } catch (const std::exception& error) {
      thrown = std::current_exception();
      on_exception(error);
    }
    lock.lock();
    if (thrown) fail(thrown);
    return !thrown;
  }

  /// One step of a wait that began at `start`. It ends after `nap`, or with any change.
  void pause(UniqueLock& lock, SteadyClock::time_point start, SteadyClock::duration nap) {
    if (SteadyClock::now() - start < spin_time) {
      unlocked(lock, std::this_thread::yield);
    } else {
      changed.wait_for(lock, nap);
    }
  }

  /// Calls `finished` without the mutex until it returns true. False if there is a failure first.
  template <class F>
  bool poll_until(UniqueLock& lock, F finished) {
    const auto start = SteadyClock::now();
    bool done = false;
    while (unlocked(lock, [&] { done = finished(); }) && !done && !failed_) {
      pause(lock, start, std::chrono::microseconds(200));
    }
    return done;
  }

  std::mutex mutex;
  std::condition_variable changed;

 private:
  const RunOnWorker run_on_worker_;
  int workers_ = 0;
  bool failed_ = false;
  std::exception_ptr cause_;
};

}  // namespace manyworld::detail
