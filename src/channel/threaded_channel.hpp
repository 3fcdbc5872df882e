// The base of a channel whose blocking calls run on workers: it keeps count of them, and of which
// are using the session's memory.
#pragma once

#include <condition_variable>
#include <mutex>

#include <utility>

#include "channel/channel.hpp"

namespace manyworld::detail {

class ThreadedChannel : public Channel {
 public:
  bool abort() final {
    const std::lock_guard lock(mutex);
    aborted = true;
    changed.notify_all();
    interrupt();
    owes_release_ = memory_users_ != 0;
    return !owes_release_;
  }

 protected:
  using UniqueLock = std::unique_lock<std::mutex>;

  explicit ThreadedChannel(ChannelSetup channel_setup) : setup(std::move(channel_setup)) {}

  /// The derived destructor calls this first.
  void join_workers() {
    abort();
    UniqueLock lock(mutex);
    changed.wait(lock, [&] { return workers_ == 0; });
  }

  /// Sends a control message with these fields. The mutex must not be held.
  template <class... Fields>
  void send_control(const Fields&... fields) const {
    ByteWriter control;
    control.put(fields...);
    setup.host->send_control(control.bytes());
  }

  // These need the mutex held.

  /// Wakes workers that wait on something other than `changed`.
  virtual void interrupt() {}

  template <class F>
  void spawn(F job) {
    ++workers_;
    setup.run_on_worker([this, job = std::move(job)] {
      job();
      const std::lock_guard lock(mutex);
      if (--workers_ == 0) changed.notify_all();
    });
  }

  /// Not after an abort.
  void start_using_memory() noexcept { ++memory_users_; }
  void stop_using_memory(UniqueLock& lock) {
    if (--memory_users_ != 0 || !std::exchange(owes_release_, false)) return;
    unlocked(lock, [&] { setup.host->released(); });
  }

  /// Runs `step` without the mutex. If it throws, the session ends and this returns false.
  template <class F>
  bool unlocked(UniqueLock& lock, F&& step) {
    bool succeeded = false;
    lock.unlock();
    try {
      std::forward<F>(step)();
      succeeded = true;
    } catch (const std::exception& error) {
      setup.host->failed(error);
    }
    lock.lock();
    if (!succeeded) {
      aborted = true;
      changed.notify_all();
    }
    return succeeded;
  }

  const ChannelSetup setup;
  std::mutex mutex;
  std::condition_variable changed;
  bool aborted = false;

 private:
  int workers_ = 0;
  int memory_users_ = 0;
  bool owes_release_ = false;
};

}  // namespace manyworld::detail
