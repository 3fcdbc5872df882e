// A simulated replica's turns: what its handlers check, how long they take, and what they give.
//
// A request's text grows by "|" and the state of each stage that it passes. Each output of a
// generator is the previous one plus a random letter, so that a splice of two runs shows.
#include "serving/simulation/replica.hpp"

namespace manyworld::serving::sim {

using Nature = RequestRecord::Nature;

RequestRecord& SimulatedReplica::record_of(const Job& job) const {
  return scene_.requests.at(job.trailer.run.request);
}

bool SimulatedReplica::is_harmed(const Job& job, Nature nature) const {
  const RequestRecord& record = record_of(job);
  return record.nature == nature && record.harms == traits_.stage && !job.trailer.run.replaying;
}

void SimulatedReplica::take_turns() {
  const auto can_go_on = [](const JobPtr& job) {
    return job->cancelled || job->phase != Job::Phase::held_back;
  };
  for (const JobPtr& job : std::exchange(parked_, {})) {
    can_go_on(job) ? continue_call(job) : parked_.push_back(job);
  }
  while (alive_ && !in_turn_ && schedule_.next_turn_at(program_) <= scene_.now()) run_turn();
  for (const JobPtr& job : std::exchange(schedule_.ended(), {})) texts_.erase(job->id);

  const TimePoint due = schedule_.next_turn_at(program_);
  if (!in_turn_ && due != never && std::exchange(batch_due_, due) != due) {
    in(std::max<Duration>(due - scene_.now(), {}), [] {});
  }
  if (schedule_.running() != 0 && !std::exchange(notice_due_, true)) {
    in(100ms, [this] { send_busy_notices(); });
  }
  if (alive_ && schedule_.running() == 0 && std::exchange(must_rejoin_, false)) join();
}

void SimulatedReplica::run_turn() {
  Turn turn;
  std::vector<JobPtr> jobs;
  schedule_.take_turn(program_, scene_.now(), turn, jobs);
  for (const Id state : turn.freed_states) states_.erase(state);
  for (std::size_t i = 0; i < turn.items.size(); ++i) begin(jobs[i], turn.items[i].request);
  if (jobs.empty()) return;
  if (program_.is_async()) return continue_call(jobs[0]);
  in_turn_ = true;
  const Duration took = call(jobs);
  in(took, [this, jobs, took] { finish_turn(jobs, took); });
}

void SimulatedReplica::begin(const JobPtr& job, const Request& request) {
  scene_.trace("replica", id_, "begins attempt", job->trailer.id);
  if (traits_.stage != 0 || traits_.concurrent) tell({Trailer::Kind::started, job->trailer.id});
  RequestRecord& record = record_of(*job);
  if (!request.replaying && ++record.runs[traits_.stage] > 1) {
    require(record.submission.retry, "a request with retry off runs no handler twice");
    require(record.losses + record.unhealthy_replicas != 0 || record.batch_failed || record.threw,
            "a request runs twice only after a loss or a failure");
  }
  require(request.delivered.empty() || traits_.resumable ||
              traits_.stage + 1 != scene_.plan.settings.stages,
          "only a resumable replica resumes a generation");

  std::string& text = texts_[job->id] = request.metadata;
  if (!request.delivered.empty()) text = request.delivered.back().metadata;
  if (job->state == 0) return;
  std::string& state = states_[job->state];
  require(!state.ends_with('!'), "a state sees no step after one that was half done");
  const std::string& accepted = scene_.conversations.at(record.submission.conversation).accepted;
  require(accepted.starts_with(state), "a state has seen only steps that succeeded, in order");
  state += text.substr(0, text.find('|'));
  text += '|' + state;
  state += '!';
}

Duration SimulatedReplica::call(const std::vector<JobPtr>& jobs) {
  Random& random = scene_.random;
  const auto any = [&](Nature nature) {
    return std::ranges::any_of(jobs, [&](const JobPtr& job) { return is_harmed(*job, nature); });
  };
  if (any(Nature::kills)) in(random.spread(1us, 10us), [this] { kill(); });
  if (!std::exchange(hangs_next_, false) && !any(Nature::hangs)) {
    return random.one_in(20) ? random.spread(20us, 100ms) : usual_time_;
  }
  const Duration length = random.spread(800ms, 4s);
  scene_.trace("replica", id_, "hangs in attempt", jobs[0]->trailer.id, "for", length / 1us);
  for (const JobPtr& job : jobs) record_of(*job).hung = true;
  stuck_until_ = std::max(stuck_until_, scene_.now() + length);
  return length;
}

void SimulatedReplica::finish_turn(const std::vector<JobPtr>& jobs, Duration took) {
  in_turn_ = false;
  const auto throws = [&](const JobPtr& job) { return is_harmed(*job, Nature::throws); };
  const bool fails_whole =
      jobs.size() > 1 && std::ranges::any_of(jobs, throws) && scene_.random.one_in(2);
  for (const JobPtr& job : jobs) {
    job->handler_time += took;
    record_of(*job).batch_failed |= fails_whole;
    report(job, fails_whole ? Progress{Progress::Kind::batch_failed} : progress_of(job),
           job == jobs[0] ? jobs.size() : 0);
  }
}

void SimulatedReplica::continue_call(const JobPtr& job) {
  in(job->cancelled ? usual_time_ : call({job}), [this, job] {
    job->handler_time = scene_.now() - job->running_since;
    report(job, job->cancelled ? Progress{Progress::Kind::failed} : progress_of(job), 1);
    if (job->phase != Job::Phase::ended) parked_.push_back(job);
  });
}

Progress SimulatedReplica::progress_of(const JobPtr& job) {
  using Made = Progress::Kind;
  RequestRecord& record = record_of(*job);
  const bool broken = scene_.now() < broken_until_;
  if (broken && breakdown_ == Made::unhealthy) {
    ++record.unhealthy_replicas;
    return {Made::unhealthy};
  }
  if (broken || is_harmed(*job, Nature::throws)) {
    record.threw = true;
    return {Made::failed};
  }

  std::string& text = texts_.at(job->id);
  if (job->state != 0 && !job->cancelled) {
    require(states_.contains(job->state), "no state is freed while a handler has it");
    states_[job->state].pop_back();
  }
  if (record.length == 0 || traits_.stage + 1 != scene_.plan.settings.stages ||
      std::holds_alternative<const BatchHandler*>(program_.handler)) {
    return {Made::answer, {.metadata = text}};
  }
  if (!program_.is_async() && !job->has_generator) return {Made::generator};
  if (job->outputs == record.length) return {Made::finished};
  require(job->has_reader_room(), "a generator runs only while its reader has room");
  text += static_cast<char>('a' + scene_.random.below(26));
  return {Made::output, {.metadata = text}};
}

void SimulatedReplica::report(const JobPtr& job, const Progress& progress, std::size_t batch_size) {
  using Made = Progress::Kind;
  using Told = Trailer::Kind;
  const Id attempt = job->trailer.id;
  const std::string& text = progress.message.metadata;
  const bool goes_on = progress.kind == Made::generator || progress.kind == Made::output;
  job->has_generator = goes_on && !program_.is_async();
  if (goes_on && !job->cancelled) {
    if (progress.kind == Made::output) tell({Told::output, attempt, job->outputs++}, text);
    return schedule_.resume(job, program_.is_async());
  }

  schedule_.end(job);
  if (job->orphaned) return;
  Trailer trailer{Told::failed, attempt, job->outputs, {}, {job->handler_time, batch_size}};
  if (job->cancelled) {
    trailer.kind = Told::dropped;
  } else if (progress.kind == Made::answer) {
    if (traits_.stage + 1 != job->trailer.ids.size()) return pass_on(*job, text, trailer.timing);
    trailer.kind = Told::result;
  } else if (progress.kind == Made::finished) {
    trailer.kind = Told::finished;
  } else if (progress.kind == Made::unhealthy) {
    trailer.kind = Told::unhealthy;
  } else if (progress.kind == Made::batch_failed) {
    trailer.kind = Told::batch_failed;
  } else {
    trailer.number = static_cast<std::uint64_t>(Errc::handler_failed);
  }
  tell(std::move(trailer), text);
}

void SimulatedReplica::send_busy_notices() {
  notice_due_ = false;
  std::vector<Id> running;
  for (const auto& [attempt, job] : schedule_.jobs_of(0)) {
    if (job->phase == Job::Phase::running) running.push_back(attempt);
  }
  if (running.empty() || traits_.concurrent) return;
  tell({Trailer::Kind::busy, 0, 1, std::move(running)});
}

}  // namespace manyworld::serving::sim
