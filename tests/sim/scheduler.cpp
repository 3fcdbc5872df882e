// The simulated clock, and the jobs that are due on it.
#include "scheduler.hpp"

#include "core/lock.hpp"
#include "simulation.hpp"

namespace manyworld::detail::sim {
namespace {

/// Far more than any schedule needs, unless something spins.
constexpr std::size_t max_jobs = 200'000;

}  // namespace

Scheduler::Scheduler() {
  entries_.reserve(512);
  agenda_.reserve(256);
}

void Scheduler::at(TimePoint time, Process* process, Job job) {
  require(entries_.size() < max_jobs, Promise::idle_when_idle, "something spins");
  enqueue(std::max(time, now_), static_cast<std::uint32_t>(entries_.size()));
  entries_.push_back({std::move(job), process, false});
}

void Scheduler::on_worker_after(Duration delay, Process* process, Job job) {
  after(delay, process, std::move(job));
  entries_.back().on_worker = true;
}

void Scheduler::enqueue(TimePoint time, std::uint32_t entry) {
  agenda_.emplace_back(time, entry);
  std::push_heap(agenda_.begin(), agenda_.end(), std::greater());
}

void Scheduler::resume(Process& process) {
  std::erase_if(missed_, [&](std::uint32_t entry) {
    if (entries_[entry].process != &process) return false;
    enqueue(now_ + rng().spread(1us, wake_jitter), entry);
    return true;
  });
}

Process* Scheduler::run_next() {
  std::pop_heap(agenda_.begin(), agenda_.end(), std::greater());
  const auto [time, index] = agenda_.back();
  agenda_.pop_back();
  now_ = time;
  Entry& entry = entries_[index];
  Process* const process = entry.process;
  if (process != nullptr && process->paused()) {
    missed_.push_back(index);
    return nullptr;
  }
  const Thread outer = enter(process, entry.on_worker);
  std::exchange(entry.job, nullptr)();
  leave(outer);
  return process;
}

Scheduler::Thread Scheduler::enter(Process* process, bool on_worker) {
  ++depth_;
  return {std::exchange(running_, process), std::exchange(on_worker_, on_worker)};
}

void Scheduler::leave(const Thread& outer) {
  --depth_;
  if (running_ != nullptr) {
    check_progress(*running_);
    if (depth_ == 0) running_->failure_just_injected = false;
  }
  running_ = outer.process;
  on_worker_ = outer.on_worker;
}

void Scheduler::run_for(Duration duration) {
  const TimePoint end = now_ + duration;
  while (!agenda_.empty() && agenda_.front().first <= end) run_next();
  now_ = std::max(now_, end);
}

void Scheduler::run_until_idle() {
  while (!agenda_.empty()) run_next();
}

void Scheduler::sleep(Duration duration) {
  require(!holds_a_lock(), Promise::isolation, "a thread sleeps under a lock");
  const ThreadState sleeper = std::exchange(this_thread_state, {});
  // The program's thread sleeps in a loop until another thread of its process has done something,
  // so it may as well sleep until one has run.
  while (!on_worker_) {
    require(!agenda_.empty(), Promise::every_operation_ends, "a thread sleeps for ever");
    if (run_next() == running_) break;
  }
  run_for(duration);
  this_thread_state = sleeper;
}

}  // namespace manyworld::detail::sim
