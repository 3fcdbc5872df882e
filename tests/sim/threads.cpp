// In place of the library's control thread and workers: their jobs become the scheduler's.
//
// These definitions come first at the link, and so replace those of src/core/control_loop.cpp and
// src/core/workers.cpp.
#include "core/control_loop.hpp"
#include "core/lock.hpp"
#include "core/workers.hpp"
#include "simulation.hpp"

namespace manyworld::detail {

using namespace std::chrono_literals;

struct ControlLoop::Reactor {
  sim::Process* process = sim::scheduler().running();
  /// The scheduler's jobs point at the timers' states, so these last as long as the loop.
  std::vector<std::shared_ptr<void>> timers;
};

struct ControlLoop::WorkerRetries {};

ControlLoop::ControlLoop(SerialQueue::OnException /*on_exception*/)
    : reactor_(std::make_shared<Reactor>()) {}

ControlLoop::~ControlLoop() = default;

void ControlLoop::post(Job job) { reactor_->process->post(std::move(job)); }

struct Timer::State {
  sim::Process* process = nullptr;
  Job on_fire;
  TimePoint due = never;
};

Timer::Timer(ControlLoop& loop, Job on_fire) : state_(std::make_shared<State>()) {
  state_->process = loop.reactor_->process;
  state_->on_fire = std::move(on_fire);
  loop.reactor_->timers.push_back(state_);
}

Timer::~Timer() { state_->due = never; }

void Timer::arm(TimePoint due) {
  if (due >= state_->due) return;
  state_->due = due;
  sim::scheduler().at(due, state_->process, [&state = *state_, due] {
    if (state.due != due) return;
    state.due = never;
    const NoUserCode control_thread;
    state.on_fire();
  });
}

void run_on_worker(Job job) {
  const Duration longest = sim::simulation().faults_are_over ? 100us : sim::plan().max_worker_delay;
  sim::scheduler().on_worker_after(sim::rng().spread(5us, longest), sim::scheduler().running(),
                                   std::move(job));
}

void run_on_worker_or(Job job, Job if_no_thread) {
  sim::Process* process = sim::scheduler().running();
  if (!process->runs_short()) return run_on_worker(std::move(job));
  sim::count(sim::Counter::failed_thread_start);
  sim::scheduler().after(sim::rng().spread(1ms, 20ms), process,
                         [process, fail = std::move(if_no_thread)] {
                           process->note_injected_failure();
                           fail();
                         });
}

// The real one is compiled together with the real workers, and would call them directly.
void SerialQueue::post(Job job) {
  jobs_.push_back(std::move(job));
  if (!std::exchange(running_, true)) run_on_worker([self = shared_from_this()] { self->drain(); });
}

}  // namespace manyworld::detail
