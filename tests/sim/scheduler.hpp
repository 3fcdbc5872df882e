// The simulated clock, and the jobs that are due on it.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "core/workers.hpp"
#include "random.hpp"

namespace manyworld::detail::sim {

class Process;

class Scheduler {
 public:
  static constexpr TimePoint start = TimePoint() + 1h;
  /// The most by which a job is delayed after a pause, to shuffle the jobs that the pause held up.
  static constexpr Duration wake_jitter = 200us;

  Scheduler();

  [[nodiscard]] TimePoint now() const noexcept { return now_; }
  /// The process whose code is running, or null.
  [[nodiscard]] Process* running() const noexcept { return running_; }
  [[nodiscard]] bool on_worker() const noexcept { return on_worker_; }

  /// The job waits while `process` is paused. That is null for what happens outside any process.
  void at(TimePoint time, Process* process, Job job);
  void after(Duration delay, Process* process, Job job) {
    at(now_ + delay, process, std::move(job));
  }
  /// The same for a job of one of the process's worker threads.
  void on_worker_after(Duration delay, Process* process, Job job);
  /// Runs the jobs that came due while `process` was paused.
  void resume(Process& process);

  void run_for(Duration duration);
  void run_until_idle();
  /// Runs `function` now as a thread of `process`, and then checks what it did.
  template <class F>
  void run_in(Process& process, F&& function) {
    const Thread outer = enter(&process, false);
    std::forward<F>(function)();
    leave(outer);
  }
  /// For a thread that sleeps: all other threads and processes go on for at least `duration`.
  void sleep(Duration duration);

 private:
  struct Entry {
    Job job;
    Process* process;
    bool on_worker;
  };
  struct Thread {
    Process* process;
    bool on_worker;
  };

  void enqueue(TimePoint time, std::uint32_t entry);
  /// Returns the process whose job it ran, if any.
  Process* run_next();
  /// Returns the thread that was running, for `leave`.
  Thread enter(Process* process, bool on_worker);
  void leave(const Thread& outer);

  TimePoint now_ = start;
  Process* running_ = nullptr;
  bool on_worker_ = false;
  /// The threads that are in the middle of a job.
  int depth_ = 0;
  std::vector<Entry> entries_;
  /// A heap of times and indices into `entries_`.
  std::vector<std::pair<TimePoint, std::uint32_t>> agenda_;
  /// Indices of the jobs that wait for a paused process.
  std::vector<std::uint32_t> missed_;
};

}  // namespace manyworld::detail::sim
