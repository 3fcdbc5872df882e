// GpuJobQueue: runs jobs on one worker, each once a point in a GPU's stream has been reached.
#include "gpu/job_queue.hpp"

#include <algorithm>
#include <optional>
#include <thread>

namespace manyworld::detail {
namespace {

/// Runs the job if its event has fired. True if it is done with.
bool run_if_fired(const GpuJobQueue::GpuJob& job) {
  if (job.operation.get() != nullptr && job.operation->ended()) return true;
  std::optional<Error> failure;
  try {
    if (!job.event->fired()) return false;
  } catch (const Exception& error) {
    failure = error.error();
  }
  job.run(failure ? &*failure : nullptr);
  return true;
}

/// A job may hold the last reference to the program's tensors, whose deleters may block.
void drop_job(std::list<GpuJobQueue::GpuJob>& jobs, std::list<GpuJobQueue::GpuJob>::iterator job) {
  const NoUserCode guard;
  jobs.erase(job);
}

}  // namespace

void GpuJobQueue::post(GpuJob job) {
  const Lock lock(mutex_);
  posted_.push_back(std::move(job));
  if (!std::exchange(has_worker_, true)) ask_for_worker();
}

void GpuJobQueue::ask_for_worker() {
  run_on_worker_or([self = shared_from_this()] { self->work(); },
                   [self = shared_from_this()] { self->fail_all(); });
}

void GpuJobQueue::work() {
  using namespace std::chrono_literals;
  Jobs waiting;
  auto resume_at = waiting.end();
  for (TimePoint last_busy = Clock::now();;) {
    Jobs fresh;
    {
      const Lock lock(mutex_);
      fresh.swap(posted_);
      has_worker_ = !fresh.empty() || !waiting.empty();
      if (!has_worker_) return;
    }
    bool busy = !fresh.empty();
    while (!fresh.empty()) {
      if (fresh.front().event) {
        waiting.splice(waiting.end(), fresh, fresh.begin());
      } else {
        fresh.front().run(nullptr);
        drop_job(fresh, fresh.begin());
      }
    }
    busy = run_ready(waiting, resume_at) || busy;
    if (busy) last_busy = Clock::now();
    // A short kernel is noticed at once, and a long one costs next to no CPU.
    const Duration quiet = Clock::now() - last_busy;
    if (quiet > 50us) std::this_thread::sleep_for(std::min<Duration>(quiet / 16, 500us));
  }
}

// The oldest are the likeliest to be ready. The others take turns, in case the oldest are stuck.
bool GpuJobQueue::run_ready(Jobs& waiting, Jobs::iterator& resume_at) {
  constexpr std::size_t polls_per_round = 64;
  const std::size_t before = waiting.size();
  const auto poll_from = [&](Jobs::iterator job) {
    for (std::size_t polls = 0; polls < polls_per_round && job != waiting.end(); ++polls) {
      const auto polled = job++;
      if (!run_if_fired(*polled)) continue;
      if (resume_at == polled) resume_at = job;
      drop_job(waiting, polled);
    }
    return job;
  };
  const auto after_oldest = poll_from(waiting.begin());
  resume_at = poll_from(resume_at != waiting.end() ? resume_at : after_oldest);
  return waiting.size() != before;
}

void GpuJobQueue::fail_all() {
  Jobs failed;
  {
    const Lock lock(mutex_);
    failed.swap(posted_);
  }
  // Newest first, since a receive can fail alone only if no later one of its tag is matched.
  const Error failure = no_thread_error();
  for (; !failed.empty(); failed.pop_back()) failed.back().run(&failure);

  // Only now, since two jobs must never run at once.
  const Lock lock(mutex_);
  has_worker_ = !posted_.empty();
  if (has_worker_) ask_for_worker();
}

}  // namespace manyworld::detail
