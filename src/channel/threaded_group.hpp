// The base of a group that has a worker of its own beside the one that calls `run`.
#pragma once

#include <condition_variable>
#include <exception>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "channel/group.hpp"

namespace manyworld::detail {

class ThreadedGroup : public Group {
 public:
  void abort() final {
    const std::lock_guard lock(mutex);
    fail(std::make_exception_ptr(std::runtime_error("the collective was aborted")));
  }

 protected:
  using UniqueLock = std::unique_lock<std::mutex>;

  explicit ThreadedGroup(GroupSetup group_setup) : setup(std::move(group_setup)) {}

  /// The derived destructor calls this first.
  void join_worker() {
    abort();
    UniqueLock lock(mutex);
    changed.wait(lock, [&] { return !working_; });
  }

  [[nodiscard]] bool is_peer(int rank) const noexcept {
    return rank >= 0 && rank < setup.size && rank != setup.rank;
  }

  /// Sends a control message with these fields. The mutex must not be held.
  template <class... Fields>
  void send_control(int rank, const Fields&... fields) const {
    ByteWriter control;
    control.put(fields...);
    setup.send_control(rank, control.bytes());
  }

  // These need the mutex held.

  /// Wakes a thread that waits on something other than `changed`.
  virtual void interrupt() {}

  [[nodiscard]] bool failed() const noexcept { return failure_ != nullptr; }
  /// Throws the first failure, if there was one.
  void check() const {
    if (failure_) std::rethrow_exception(failure_);
  }
  /// Throws if the group fails first.
  template <class Condition>
  void await(UniqueLock& lock, Condition condition) {
    changed.wait(lock, [&] { return failed() || condition(); });
    check();
  }

  /// Runs `step` without the mutex. If it throws, the group fails and this returns false.
  template <class F>
  bool unlocked(UniqueLock& lock, F&& step) {
    std::exception_ptr thrown;
    lock.unlock();
    try {
      std::forward<F>(step)();
    } catch (const std::exception&) {
      thrown = std::current_exception();
    }
    lock.lock();
    if (thrown) fail(thrown);
    return !thrown;
  }

  /// Runs `job(lock)` on a worker, with the mutex held. It must not throw.
  template <class F>
  void spawn(F job) {
    working_ = true;
    setup.run_on_worker([this, job = std::move(job)] {
      UniqueLock lock(mutex);
      job(lock);
      working_ = false;
      changed.notify_all();
    });
  }

  const GroupSetup setup;
  std::mutex mutex;
  std::condition_variable changed;

 private:
  void fail(const std::exception_ptr& error) {
    if (!failure_) failure_ = error;
    changed.notify_all();
    interrupt();
  }

  std::exception_ptr failure_;
  bool working_ = false;
};

}  // namespace manyworld::detail
