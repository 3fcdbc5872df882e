// Threads that start on demand, for whatever can block.
#include "core/workers.hpp"

#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <iterator>
#include <vector>

#include "core/lock.hpp"
#include "core/process.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

thread_local const Activity* running_for = nullptr;

struct WakeUpThreads {
  std::shared_ptr<ThreadQuota> quota = std::make_shared<ThreadQuota>(4);
};

class Workers {
 public:
  void run(Job job, Job if_no_thread) {
    std::unique_lock lock(mutex_);
    jobs_.push_back({std::move(job), std::move(if_no_thread)});
    if (enough_are_coming() || call_idle_worker()) return;
    lock.unlock();
    if (this_thread_state.critical_sections != 0) {
      ++this_thread_state.deferred_worker_starts;
    } else {
      start_worker_or_retry_later();
    }
  }

  void start_worker_or_retry_later() {
    std::unique_lock lock(mutex_);
    if (enough_are_coming() || call_idle_worker() || start_worker(lock)) return;
    if (missing_workers_++ == 0) short_since_ = Clock::now();
    for (const Job* alarm : alarms_) (*alarm)();
  }

  bool retry() {
    std::unique_lock lock(mutex_);
    for (;;) {
      // Running workers may have taken some of the waiting jobs meanwhile.
      missing_workers_ = std::min(missing_workers_, jobs_.size());
      if (missing_workers_ == 0) return true;
      --missing_workers_;
      if (call_idle_worker()) continue;
      if (!start_worker(lock)) break;
    }
    ++missing_workers_;
    if (Clock::now() - short_since_ < patience_for_threads) return false;

    const auto can_wait = [](const Entry& entry) { return !entry.if_no_thread; };
    const auto rest = std::stable_partition(jobs_.begin(), jobs_.end(), can_wait);
    const std::vector<Entry> given_up(std::make_move_iterator(rest),
                                      std::make_move_iterator(jobs_.end()));
    jobs_.erase(rest, jobs_.end());
    lock.unlock();
    for (const Entry& entry : given_up) entry.if_no_thread();
    return false;
  }

  void add_alarm(const Job& alarm) {
    const std::lock_guard lock(mutex_);
    alarms_.push_back(&alarm);
    if (missing_workers_ != 0) alarm();
  }

  void remove_alarm(const Job& alarm) {
    const std::lock_guard lock(mutex_);
    std::erase(alarms_, &alarm);
  }

  void retire_idle() {
    std::unique_lock lock(mutex_);
    for (Sleeper* sleeper : idle_) {
      sleeper->retired = true;
      sleeper->wake.notify_one();
    }
    retiring_ += idle_.size();
    idle_.clear();
    gone_.wait_for(lock, 100ms, [&] { return retiring_ == 0; });
  }

 private:
  static constexpr auto linger = 200ms;
  static constexpr auto patience_for_threads = 100ms;

  struct Entry {
    Job job;
    Job if_no_thread;
  };

  struct Sleeper {
    std::condition_variable wake;
    bool called = false;
    bool retired = false;
  };

  /// A worker that was sent for may find its job taken by one that has come free. It then serves
  /// for the next job, or else a burst of short jobs would start a thread for each.
  [[nodiscard]] bool enough_are_coming() const noexcept { return coming_ >= jobs_.size(); }

  bool call_idle_worker() {
    if (idle_.empty()) return false;
    // The one that idled last, so that the others time out under a light load.
    Sleeper* sleeper = idle_.back();
    idle_.pop_back();
    sleeper->called = true;
    ++coming_;
    sleeper->wake.notify_one();
    return true;
  }

  bool start_worker(std::unique_lock<std::mutex>& lock) {
    ++coming_;
    lock.unlock();
    bool started = true;
    try {
      start_thread("mw-worker", [this] { work(); }).detach();
    } catch (const std::exception&) {
      started = false;
    }
    lock.lock();
    if (!started) --coming_;
    return started;
  }

  void work() {
    std::unique_lock lock(mutex_);
    Sleeper self;
    do {
      --coming_;
      while (!jobs_.empty()) {
        Entry entry = std::move(jobs_.front());
        jobs_.pop_front();
        lock.unlock();
        entry.job();
        entry = {};
        lock.lock();
      }
      self.called = false;
      idle_.push_back(&self);
      self.wake.wait_for(lock, linger, [&] { return self.called || self.retired; });
    } while (self.called);
    std::erase(idle_, &self);
    if (self.retired && --retiring_ == 0) gone_.notify_all();
  }

  std::mutex mutex_;
  std::deque<Entry> jobs_;
  /// Workers that have been started or called, and have not looked for a job yet.
  std::size_t coming_ = 0;
  /// Thread starts that have failed and are still to be made up for.
  std::size_t missing_workers_ = 0;
  TimePoint short_since_{};
  std::vector<const Job*> alarms_;
  std::vector<Sleeper*> idle_;
  std::size_t retiring_ = 0;
  std::condition_variable gone_;
};

/// Blocks asynchronous signals on this thread for a scope. A new thread inherits the mask.
class SignalBlock {
 public:
  SignalBlock() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGPROF}) {
      sigdelset(&blocked, fault);
    }
    pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  SignalBlock(const SignalBlock&) = delete;
  SignalBlock& operator=(const SignalBlock&) = delete;
  ~SignalBlock() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

}  // namespace

std::thread start_thread(const char* name, Job body) {
  const SignalBlock block;
  return std::thread([name, body = std::move(body)] {
    pthread_setname_np(pthread_self(), name);
    body();
  });
}

void run_on_worker(Job job) { per_process<Workers>().run(std::move(job), nullptr); }

void run_on_worker_or(Job job, Job if_no_thread) {
  per_process<Workers>().run(std::move(job), std::move(if_no_thread));
}

void start_deferred_workers() noexcept {
  for (int count = std::exchange(this_thread_state.deferred_worker_starts, 0); count != 0;
       --count) {
    per_process<Workers>().start_worker_or_retry_later();
  }
}

ThreadShortageAlarm::ThreadShortageAlarm(Job ring) : ring_(std::move(ring)) {
  per_process<Workers>().add_alarm(ring_);
}

ThreadShortageAlarm::~ThreadShortageAlarm() { per_process<Workers>().remove_alarm(ring_); }

bool retry_starting_workers() { return per_process<Workers>().retry(); }

void retire_idle_workers() { per_process<Workers>().retire_idle(); }

void Activity::change(int delta) {
  const std::lock_guard lock(mutex_);
  busy_ += delta;
  if (busy_ == 0) idle_.notify_all();
}

void Activity::wait_idle(TimePoint deadline) {
  const int own = running_for == this ? 1 : 0;
  change(-own);
  const ThreadQuota::Pass pass;
  std::unique_lock lock(mutex_);
  const auto idle = [&] { return busy_ == 0 || (own != 0 && pass.in_the_way()); };
  // There may be no control thread left to retry for a queue that has no worker.
  while (!idle_.wait_until(lock, std::min(deadline, Clock::now() + thread_retry_interval), idle) &&
         Clock::now() < deadline) {
    lock.unlock();
    retry_starting_workers();
    lock.lock();
  }
  busy_ += own;
}

void SerialQueue::post(Job job) {
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    if (std::exchange(running_, true)) return;
    if (activity_) activity_->change(+1);
  }
  if (threads_) return threads_->serve(shared_from_this());
  run_on_worker([self = shared_from_this()] { self->drain(); });
}

void SerialQueue::hurry() const {
  if (threads_) threads_->hurry(*this);
}

SerialQueue& SerialQueue::wake_ups() {
  const std::lock_guard lock(mutex_);
  if (!wake_ups_) {
    wake_ups_ =
        std::make_shared<SerialQueue>(activity_, on_exception_, per_process<WakeUpThreads>().quota);
  }
  return *wake_ups_;
}

bool SerialQueue::run_next() {
  std::unique_lock lock(mutex_);
  Job job = std::move(jobs_.front());
  jobs_.pop_front();
  lock.unlock();
  running_for = activity_.get();
  try {
    job();
  } catch (...) {
    // The unwinding of pthread_exit has no exception_ptr, and must go on.
    if (!std::current_exception()) throw;
    if (on_exception_) on_exception_(current_exception_text());
  }
  job = nullptr;
  running_for = nullptr;
  lock.lock();
  running_ = !jobs_.empty();
  if (!running_ && activity_) activity_->change(-1);
  return running_;
}

void SerialQueue::drain() {
  while (run_next()) {
  }
}

std::string current_exception_text() {
  try {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  } catch (...) {
    return "an exception that is not a std::exception";
  }
}

}  // namespace manyworld::detail
