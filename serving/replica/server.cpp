// A replica's life: joining, reading, taking turns, draining, and coming back from an eviction.
#include "replica/server.hpp"

#include <algorithm>
#include <thread>

#include "copies.hpp"
#include "distribution.hpp"
#include "manyworld/detail/wake_up.hpp"

namespace manyworld::serving {
namespace {

using namespace std::chrono_literals;

/// So that a replica which is thrown out whenever it joins does not spin.
constexpr Duration least_time_between_joins = 100ms;
/// The stand-in reads once a turn has lasted this long.
constexpr Duration lasting_turn = 2ms;

bool is_eviction(const Event& event) {
  return event.kind == EventKind::closed && event.error && event.error->code == Errc::evicted;
}

}  // namespace

Server::Server(ReplicaOptions options)
    : options_(std::move(options)),
      copier_(options_.world.pool_limit),
      schedule_(1 + options_.more_addresses.size()) {
  const std::size_t share = options_.max_conversations / (1 + options_.more_addresses.size());
  traits_ = {.stage = static_cast<std::size_t>(options_.stage),
             .model = options_.model,
             .version = options_.version,
             .resumable = options_.resumable,
             .max_conversations = std::max<std::size_t>(share, 1)};
}

Server::~Server() {
  // A Replica whose constructor has thrown was never closed.
  if (group_ && !fork_check_.inherited()) group_->close();
}

void Server::start() {
  ManagerOptions manager = options_.manager;
  const auto weakly = [this](void (Server::*method)(const Event&)) {
    return [weak = weak_from_this(), method](const Event& event) {
      if (const auto self = weak.lock()) ((*self).*method)(event);
    };
  };
  manager.on_event = detail::EventStages{weakly(&Server::on_event), weakly(&Server::tell_program)};
  manager_.emplace(std::move(manager));
  const Lock lock(mutex_);
  sessions_.emplace_back(*manager_, options_, options_.address);
  for (const std::string& address : options_.more_addresses) {
    sessions_.emplace_back(*manager_, options_, address);
  }
  const bool has_ranks = options_.group && options_.group.size() > 1;
  has_ranks ? start_group() : join_pools();
}

void Server::join_pools() {
  for (LeaderSession& session : sessions_) session.join();
  earliest_rejoin_ = Clock::now() + least_time_between_joins;
}

void Server::retry_refusing_pools() {
  // With no world at all, it has left its pools on purpose.
  const auto is_in = [](const LeaderSession& each) { return static_cast<bool>(each.world()); };
  if (outcome_ || draining_ || std::ranges::none_of(sessions_, is_in)) return;
  for (LeaderSession& session : sessions_) {
    if (session.refused() && !is_in(session)) session.join();
  }
}

void Server::leave_pools() {
  for (std::size_t session = 0; session < sessions_.size(); ++session) {
    forget_leader(session);
    sessions_[session].leave();
  }
}

std::size_t Server::leaders() const noexcept {
  return static_cast<std::size_t>(std::ranges::count_if(
      sessions_, [](const LeaderSession& each) { return static_cast<bool>(each.leader()); }));
}

template <class F>
void Server::guarded(Lock& lock, const F& action) {
  try {
    action();
  } catch (const Exception& refusal) {
    outcome_ = refusal.code() == Errc::closed ? Result<void>() : refusal.error();
  } catch (const std::bad_alloc&) {
    must_rejoin_ = true;
    unlocked(lock, [] { std::this_thread::sleep_for(1ms); });
  }
}

Result<bool> Server::run_for(const Program& program, Duration timeout) {
  if (fork_check_.inherited()) return ForkCheck::error();
  if (group_ && program.is_async()) {
    return make_error(Errc::invalid_argument,
                      "run_async does not work with a group, since the ranks would make their "
                      "collectives in different orders; use run or run_batches");
  }
  const TimePoint until = after(Clock::now(), timeout);
  Lock lock(mutex_);
  is_async_ = program.is_async();
  borrows_ = program.borrow;
  traits_.parallel = program.parallel;
  traits_.concurrent = is_async_ && program.parallel > 1;
  while (!outcome_) {
    // Messages are read before the next turn, since one may cancel a job or join its batch.
    bool was_message = false;
    guarded(lock, [&] { was_message = step(lock, program, until); });
    if (was_message) continue;
    const TimePoint now = Clock::now();
    if (now >= next_trim_) {
      next_trim_ = now + trim_interval;
      unlocked(lock, [&] { copier_.trim(); });
      guarded(lock, [&] { retry_refusing_pools(); });
    }
    if (now >= until && !outcome_) return true;
  }
  const Result<void> outcome = *outcome_;
  guarded(lock, [&] {
    for (std::size_t each = 0; each < sessions_.size(); ++each) schedule_.forget_session(each);
  });
  // An open Call may still use its state, which is then freed with this.
  const bool in_use = schedule_.running() != 0;
  unlocked(lock, [&] {
    close();
    if (!in_use) executor_.clear();
  });
  if (!outcome) return outcome.error();
  return false;
}

bool Server::step(Lock& lock, const Program& program, TimePoint until) {
  until = std::min(until, next_trim_);
  if (group_ && !attend_group(lock, program, until)) return false;
  if (!has_stand_in_ && !is_async_) {
    CallbackQueue().post([self = shared_from_this()] { self->stand_in(); });
    has_stand_in_ = true;
  }
  if (eviction_) {
    if (schedule_.next_turn_at(program) != never) run_turn(lock, program);
    rejoin_after_eviction(lock, until);
    return false;
  }
  if (must_rejoin_.exchange(false)) {
    leave_pools();
    if (!draining_) join_pools();
  }
  if (draining_ && leaders() == 0) {
    outcome_.emplace();
    return false;
  }

  if (is_async_ && schedule_.running() != 0) until = std::min(until, send_busy_notices());
  // Once it is closed no turn begins, though the news may have yet to be read.
  if (!closed_) until = std::min(until, schedule_.next_turn_at(program));
  if (!reading_) {
    if (read(lock, until)) return true;
  } else if (until > Clock::now()) {
    changed_.wait_until(lock, until);
    return false;
  }
  if (!closed_ && schedule_.next_turn_at(program) <= Clock::now()) run_turn(lock, program);
  return false;
}

bool Server::read(Lock& lock, TimePoint until) {
  if (!next_.valid()) next_ = manager_->recv_any();
  reading_ = true;
  bool has_news = false;
  unlocked(lock, [&] { has_news = next_.wait_for(until - Clock::now()); });
  reading_ = false;
  changed_.notify_all();
  if (!has_news) return false;
  Result<Message> news = std::exchange(next_, {}).wait();
  news ? receive(*news) : receive(news.error());
  // A tensor's deleter may block.
  if (news && !news->tensors.empty()) unlocked(lock, [&] { news->tensors.clear(); });
  return true;
}

void Server::wake() noexcept {
  if (reading_) next_.cancel();
  changed_.notify_all();
}

void Server::run_turn(Lock& lock, const Program& program) {
  const TimePoint start = Clock::now();
  Turn turn;
  std::vector<JobPtr> jobs;
  std::vector<Progress> results;
  std::vector<Outgoing> outgoing;
  // If memory runs out on the way, the sessions are replaced, and these must not stay running.
  const auto finish_turn = [&] {
    in_turn_ = false;
    for (const JobPtr& job : jobs) {
      if (job->phase == Job::Phase::running) schedule_.end(job);
    }
  };
  try {
    schedule_.take_turn(program, start, turn, jobs);
    for (std::size_t i = 0; i < turn.items.size(); ++i) {
      add_to(queue_microseconds_, start - jobs[i]->arrived_at);
      if (traits_.stage == 0 && !traits_.concurrent) continue;
      tell(jobs[i]->leader, {Trailer::Kind::started, jobs[i]->trailer.id});
    }
    ++turns_;
    in_turn_ = true;
    if (stand_in_asleep_) wake_stand_in_.notify_one();
    bool lost_rank = false;
    unlocked(lock, [&] {
      if (lockstep_) {
        lost_rank = !lockstep_->lead(program, turn, results);
        return;
      }
      executor_.run(program, turn, results);
      if (!is_async_ || jobs.empty()) return;
      start_call(*std::get<const AsyncHandler*>(program.handler), std::move(turn.items[0].request),
                 jobs[0]);
    });
    if (is_async_) jobs.clear();
    if (lost_rank) step_out();

    const Duration took = Clock::now() - start;
    std::vector<bool> timed(sessions_.size());
    outgoing.reserve(jobs.size());
    for (std::size_t i = 0; i < jobs.size(); ++i) {
      jobs[i]->handler_time += took;
      const bool is_first = !timed[jobs[i]->session];
      timed[jobs[i]->session] = true;
      outgoing.push_back(advance(jobs[i], std::move(results[i]), is_first ? jobs.size() : 0));
    }
    if (!jobs.empty()) count_call(outgoing[0].trailer.timing);
    // With nothing else to do, waiting for the send spares the copy. Only the leader is sure to
    // take a message promptly.
    if (outgoing.size() == 1 && outgoing[0].trailer.kind == Trailer::Kind::result) {
      outgoing[0].waits = !borrows_ && sessions_.size() == 1 && schedule_.queued() == 0 &&
                          total_bytes(outgoing[0].message.tensors) > small_message_bytes &&
                          (reading_ || !next_.done());
    }
    unlocked(lock, [&] {
      for (Outgoing& each : outgoing) transmit(each, stream_);
      outgoing.clear();
      results.clear();
    });
  } catch (const std::bad_alloc&) {
    unlocked(lock, [&] {
      outgoing.clear();
      results.clear();
      if (!lockstep_) executor_.free(turn);
      turn = {};
    });
    finish_turn();
    throw;
  }
  in_turn_ = false;
}

void Server::start_call(const AsyncHandler& handler, Request request, const JobPtr& job) {
  const Call call(std::make_shared<OpenCall>(shared_from_this(), job));
  try {
    handler(std::move(request), call);
  } catch (...) {
    report(job, Progress::of_thrown(), {});
  }
}

void Server::stand_in() {
  Lock lock(mutex_);
  for (std::uint64_t seen = 0; !closed_ && !outcome_;) {
    if (seen != turns_ || (in_turn_ && (eviction_ || must_rejoin_))) {
      seen = turns_;
      wake_stand_in_.wait_for(lock, eviction_ ? least_time_between_joins : lasting_turn);
    } else if (in_turn_) {
      guarded(lock, [&] { read(lock, send_busy_notices()); });
    } else {
      stand_in_asleep_ = true;
      wake_stand_in_.wait(lock);
      stand_in_asleep_ = false;
    }
  }
  changed_.notify_all();
}

void Server::rejoin_after_eviction(Lock& lock, TimePoint until) {
  const auto ended = [&] { return closed_ || draining_; };
  changed_.wait_until(lock, std::min(until, earliest_rejoin_), ended);
  const bool ready = changed_.wait_until(lock, until, [&] {
    return ended() || ((program_told_ || !options_.on_evicted) && schedule_.running() == 0);
  });
  if (ended()) {
    outcome_ = *eviction_;
  } else if (ready && Clock::now() >= earliest_rejoin_) {
    join_pools();
    eviction_.reset();
    program_told_ = false;
  }
}

void Server::drain() {
  if (fork_check_.inherited()) return;
  const Lock lock(mutex_);
  draining_ = true;
  if (group_ && !group_->leads()) group_->ask_to_drain();
  wake();
  for (const LeaderSession& session : sessions_) tell(session.leader(), {Trailer::Kind::draining});
}

void Server::close() noexcept {
  closed_ = true;
  if (group_ && !fork_check_.inherited()) group_->close();
  // The leader runs again what this cuts off.
  static_cast<void>(manager_->close(brief_leave));
  if (fork_check_.inherited()) return;
  const Lock lock(mutex_);
  changed_.notify_all();
  wake_stand_in_.notify_one();
}

void Server::release() noexcept {
  if (!fork_check_.inherited() && !is_async_) executor_.clear();
}

Result<void> Server::copy_output(std::span<Tensor> tensors, Stream stream) const noexcept {
  return replace_by_copies(tensors, stream, copier_, options_.world.max_message_bytes);
}

ReplicaActivity Server::status() {
  ReplicaActivity activity{options_.model, options_.version, options_.stage};
  if (fork_check_.inherited()) return activity;
  const Lock lock(mutex_);
  activity.leaders = closed_ ? 0 : leaders();
  if (closed_) {
    activity.not_ready = "the replica is closed";
  } else if (draining_) {
    activity.not_ready = "the replica is draining";
  } else if (eviction_) {
    activity.not_ready = "the replica has been evicted: " + eviction_->cause;
  } else if (unhealthy_) {
    activity.not_ready = "the handler has said that the replica is unhealthy: " + *unhealthy_;
  } else if (group_) {
    activity.not_ready = group_->obstacle();
  }
  if (group_ && !group_->leads()) {
    lockstep_->describe(activity);
  } else if (activity.not_ready.empty() && activity.leaders == 0) {
    activity.not_ready = "the replica is not running, or has reached no pool";
  }
  schedule_.describe(activity);
  activity.handlers = totals_;
  activity.queue_microseconds = queue_microseconds_;
  return activity;
}

void Server::on_event(const Event& event) {
  try {
    const Lock lock(mutex_);
    for (LeaderSession& session : sessions_) {
      if (event.kind == EventKind::peer_joined) session.on_joined(event);
      if (event.peer && event.error) session.on_lost(event.peer, *event.error);
    }
  } catch (const std::bad_alloc&) {
    must_rejoin_ = true;
  }
  if (is_eviction(event) && group_) evict_group(event);
}

void Server::tell_program(const Event& event) {
  const bool evicted = is_eviction(event) && options_.on_evicted;
  try {
    if (options_.manager.on_event) options_.manager.on_event(event);
  } catch (...) {
    if (evicted) on_evicted(*event.error);
    throw;
  }
  if (evicted) on_evicted(*event.error);
}

void Server::on_evicted(const Error& error) {
  try {
    options_.on_evicted(error);
  } catch (...) {
    close();
    throw;
  }
  const Lock lock(mutex_);
  program_told_ = true;
  changed_.notify_all();
}

}  // namespace manyworld::serving
