// Threads that start on demand, for whatever can block.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>

#include "core/thread_quota.hpp"
#include "core/time.hpp"
#include "manyworld/error.hpp"

namespace manyworld::detail {

using Job = std::function<void()>;

/// Starts a thread with asynchronous signals blocked: the program's handlers never run on it, and
/// SIGPIPE cannot end the process from it.
std::thread start_thread(const char* name, Job body);

/// Runs `job` on an idle worker or a new one, so it never waits for another job. It must not throw.
/// Under a Lock, the new worker is started once that is released. If no thread can be started, the
/// job waits until one can, or until a worker is free.
void run_on_worker(Job job);

/// The same for a job that an operation waits for. If there is still no thread after 100 ms,
/// `if_no_thread` runs in its place, to fail that operation. It runs with no lock held, most often
/// on a control thread, and so must not block.
void run_on_worker_or(Job job, Job if_no_thread);

/// What `if_no_thread` fails the operation with.
inline Error no_thread_error() {
  return {.code = Errc::resource_exhausted, .cause = "no thread could be started"};
}

inline constexpr Duration thread_retry_interval = std::chrono::milliseconds(10);

/// Tries again to start the workers that could not be. True if none is missing any more.
bool retry_starting_workers();

/// While it lives, `ring` is called whenever a worker cannot be started. It may only arrange for
/// calls of `retry_starting_workers`, since its caller can hold any lock.
class ThreadShortageAlarm {
 public:
  explicit ThreadShortageAlarm(Job ring);
  ThreadShortageAlarm(const ThreadShortageAlarm&) = delete;
  ThreadShortageAlarm& operator=(const ThreadShortageAlarm&) = delete;
  ~ThreadShortageAlarm();

 private:
  const Job ring_;
};

/// Ends idle workers now and waits briefly for them to go.
void retire_idle_workers();

/// Counts a manager's busy serial queues, so that `close` can wait for them.
class Activity {
 public:
  void change(int delta);
  /// Waits until no queue is busy. Called from a queue's job, it does not count that queue. If
  /// several jobs wait here, those that would keep other queues from their turn give up.
  void wait_idle(TimePoint deadline);

 private:
  std::mutex mutex_;
  std::condition_variable idle_;
  int busy_ = 0;
};

/// Runs jobs one at a time and in order, on a worker, with no lock held.
class SerialQueue : public std::enable_shared_from_this<SerialQueue> {
 public:
  using OnException = std::function<void(const std::string& what)>;

  SerialQueue() = default;
  /// Any of the three may be null. Without `threads`, it never waits for another queue.
  SerialQueue(std::shared_ptr<Activity> activity, OnException on_exception,
              std::shared_ptr<ThreadQuota> threads = nullptr)
      : activity_(std::move(activity)),
        on_exception_(std::move(on_exception)),
        threads_(std::move(threads)) {}

  void post(Job job);
  /// As ThreadQuota's.
  void hurry() const;
  /// The queue for the wake-ups of those whose callbacks run on this one. Its jobs must not block.
  SerialQueue& wake_ups();

 private:
  friend class ThreadQuota;

  /// There must be a job. Returns whether there is another.
  bool run_next();
  void drain();

  std::shared_ptr<Activity> activity_;
  OnException on_exception_;
  std::shared_ptr<ThreadQuota> threads_;
  std::mutex mutex_;
  std::deque<Job> jobs_;
  bool running_ = false;
  std::shared_ptr<SerialQueue> wake_ups_;
};

/// The text of the exception being handled.
std::string current_exception_text();

}  // namespace manyworld::detail
