// Queues jobs, forms batches, and frees generators and states once nothing uses them.
#include "replica/schedule.hpp"

#include <algorithm>

namespace manyworld::serving {
namespace {

using Phase = Job::Phase;

/// Drops that arrive before their attempt. If one is forgotten, the attempt runs and its result is
/// ignored.
constexpr std::size_t max_early_drops = 16384;

}  // namespace

Schedule::Admission Schedule::add(const JobPtr& job) {
  Session& session = sessions_[job->session];
  const RunDetails& run = job->trailer.run;
  if (session.early_drops.erase(job->trailer.id) != 0) return Admission::dropped_early;
  if (run.state != 0) {
    if (run.step == 0) session.states.try_emplace(run.state, State{++last_id_});
    const auto state = session.states.find(run.state);
    if (state == session.states.end() || state->second.next_step != run.step) {
      return Admission::out_of_order;
    }
    ++state->second.next_step;
    state->second.last_job = job;
    job->state = state->second.id;
  }
  job->id = ++last_id_;
  job->outputs = run.delivered.size();
  session.jobs[job->trailer.id] = job;
  session.queue.push_back(job);
  return Admission::queued;
}

JobPtr Schedule::find(std::size_t session, Id attempt) const {
  const auto found = sessions_[session].jobs.find(attempt);
  return found != sessions_[session].jobs.end() ? found->second : nullptr;
}

bool Schedule::cancel(const JobPtr& job) {
  job->cancelled = true;
  job->cancel_waits.succeed();
  job->reader_waits.fail(Errc::cancelled, "the request was cancelled");
  // One that is held back with no generator is an open Call, which only the program can end.
  if (job->phase == Phase::running || (job->phase == Phase::held_back && !job->has_generator)) {
    return false;
  }
  end(job);
  return true;
}

void Schedule::drop_on_arrival(std::size_t session, Id attempt) {
  std::set<Id>& drops = sessions_[session].early_drops;
  drops.insert(attempt);
  if (drops.size() > max_early_drops) drops.erase(drops.begin());
}

void Schedule::allow(const JobPtr& job, std::uint64_t outputs, bool is_async) {
  job->trailer.run.allowed = outputs;
  if (job->phase == Phase::held_back) resume(job, is_async);
}

void Schedule::resume(const JobPtr& job, bool is_async) {
  if (!job->has_reader_room()) return set_phase(*job, Phase::held_back);
  job->reader_waits.succeed();
  if (!is_async) sessions_[job->session].queue.push_back(job);
  set_phase(*job, is_async ? Phase::running : Phase::queued);
}

void Schedule::end(const JobPtr& job) {
  if (job->phase == Phase::ended) return;
  Session& session = sessions_[job->session];
  if (job->phase == Phase::queued) std::erase(session.queue, job);
  set_phase(*job, Phase::ended);
  job->reader_waits.fail(Errc::closed, "the call has ended");
  job->cancel_waits.fail(Errc::closed, "the call has ended");
  ended_.push_back(job);
  if (job->has_generator) closed_generators_.push_back(job->id);
  if (job->frees_state) freed_states_.push_back(job->state);
  if (!job->orphaned) session.jobs.erase(job->trailer.id);
}

void Schedule::set_phase(Job& job, Phase phase) noexcept {
  running_ -= job.phase == Phase::running ? 1 : 0;
  running_ += phase == Phase::running ? 1 : 0;
  job.phase = phase;
}

void Schedule::free(const State& state) {
  const JobPtr job = state.last_job.lock();
  if (job && job->phase != Phase::ended) {
    job->frees_state = true;
  } else {
    freed_states_.push_back(state.id);
  }
}

void Schedule::forget_state(std::size_t session, Id state) {
  if (const auto entry = sessions_[session].states.extract(state)) free(entry.mapped());
}

void Schedule::forget_session(std::size_t session) {
  Session& forgotten = sessions_[session];
  forgotten.queue.clear();
  for (const auto& [attempt, job] : forgotten.jobs) {
    job->orphaned = true;
    cancel(job);
  }
  for (const auto& [id, state] : forgotten.states) free(state);
  forgotten.jobs.clear();
  forgotten.states.clear();
  forgotten.early_drops.clear();
}

std::size_t Schedule::queued() const noexcept {
  std::size_t count = 0;
  for (const Session& session : sessions_) count += session.queue.size();
  return count;
}

TimePoint Schedule::next_turn_at(const Program& program) const {
  constexpr TimePoint at_once{};
  if (!closed_generators_.empty() || !freed_states_.empty()) return at_once;
  const std::size_t waiting = queued();
  if (waiting == 0 || (program.is_async() && running_ >= program.parallel)) return never;
  if (program.max_wait == Duration::zero() || waiting >= program.parallel) return at_once;
  TimePoint first = never;
  for (const Session& session : sessions_) {
    for (const JobPtr& job : session.queue) {
      // A replay would otherwise wait once for each of its steps.
      if (job->trailer.run.unbatched || job->trailer.run.replaying) return at_once;
      first = std::min(first, after(job->arrived_at, std::min(program.max_wait, job->patience)));
    }
  }
  return first;
}

void Schedule::take_turn(const Program& program, TimePoint now, Turn& turn,
                         std::vector<JobPtr>& jobs) {
  turn.closed_generators.swap(closed_generators_);
  turn.freed_states.swap(freed_states_);
  if (next_turn_at(program) > now) return;

  const std::size_t most = program.is_async() ? 1 : program.parallel;
  for (std::size_t skipped = 0; jobs.size() < most && skipped < sessions_.size();) {
    std::deque<JobPtr>& queue = sessions_[next_session_].queue;
    const bool alone = !queue.empty() && queue.front()->trailer.run.unbatched;
    if (alone && !jobs.empty()) return;
    next_session_ = (next_session_ + 1) % sessions_.size();
    skipped = queue.empty() ? skipped + 1 : 0;
    if (queue.empty()) continue;

    const JobPtr& job = jobs.emplace_back(queue.front());
    queue.pop_front();
    set_phase(*job, Phase::running);
    job->running_since = now;
    if (job->has_generator) {
      turn.advanced = job->id;
      return;
    }
    turn.items.push_back({job->id, job->state, request_for(job)});
    if (alone) return;
  }
}

Request Schedule::request_for(const JobPtr& job) {
  const RunDetails& run = job->trailer.run;
  Request request(std::move(job->input));
  if (!run.params.empty()) request.params = run.params;
  request.id = run.request;
  request.attempt = run.attempt;
  if (job->deadline() != never) request.deadline = job->deadline();
  request.replaying = run.replaying;
  request.delivered = run.delivered;
  request.cancel_flag = {job, &job->cancelled};
  return request;
}

void Schedule::describe(ReplicaActivity& activity) const {
  for (const Session& session : sessions_) {
    activity.conversations += session.states.size();
    for (const auto& [attempt, job] : session.jobs) {
      ++(job->phase == Phase::queued && !job->has_generator ? activity.queued : activity.running);
    }
  }
}

}  // namespace manyworld::serving
