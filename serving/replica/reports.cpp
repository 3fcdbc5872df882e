// What a replica sends for each Progress: to the next stage, and to the leader.
#include <algorithm>

#include "distribution.hpp"
#include "manyworld/detail/wake_up.hpp"
#include "options.hpp"
#include "replica/server.hpp"

namespace manyworld::serving {
namespace {

Trailer::Kind report_for(Progress::Kind kind) {
  switch (kind) {
    case Progress::Kind::answer:
      return Trailer::Kind::result;
    case Progress::Kind::finished:
      return Trailer::Kind::finished;
    case Progress::Kind::unhealthy:
      return Trailer::Kind::unhealthy;
    case Progress::Kind::batch_failed:
      return Trailer::Kind::batch_failed;
    default:
      return Trailer::Kind::failed;
  }
}

void shorten(std::string& cause) { cause.resize(std::min(cause.size(), max_cause_bytes)); }

}  // namespace

std::string Server::misfit(const Job& job, const Progress& progress) const {
  using Kind = Progress::Kind;
  if (progress.kind == Kind::answer || progress.kind == Kind::output) {
    if (const Result<void> valid = check_names(progress.message); !valid) {
      return "the handler's output was refused: " + valid.error().cause;
    }
  }
  if (progress.kind < Kind::generator || progress.kind > Kind::finished) return {};
  if (traits_.stage + 1 != job.trailer.ids.size()) return "only the last stage may yield outputs";
  if (job.trailer.run.allowed == 0)
    return "the handler yields outputs, so call generate, not submit";
  if (progress.kind == Kind::output && !job.has_reader_room()) {
    return "the handler yielded an output before wait_for_reader had ended";
  }
  return {};
}

Server::Outgoing Server::advance(const JobPtr& job, Progress progress, std::size_t batch_size) {
  using Kind = Progress::Kind;
  job->has_generator =
      !is_async_ && (progress.kind == Kind::generator || progress.kind == Kind::output);
  const std::string cause = misfit(*job, progress);
  // The message goes with it whatever happens, so that it is dropped outside the lock.
  Outgoing outgoing{
      job, job->leader, {.id = job->trailer.id}, std::move(progress.message), borrows_};
  if (job->orphaned || closed_) outgoing.to = {};
  if (!cause.empty()) {
    progress.kind = Kind::failed;
    outgoing.message.metadata = cause;
  }

  const bool goes_on = progress.kind == Kind::generator || progress.kind == Kind::output;
  // A cancelled Call stays open until the program ends it, since its engine may still be at work.
  if (goes_on && (is_async_ || !job->cancelled)) {
    if (progress.kind == Kind::generator || job->cancelled) outgoing.to = {};
    outgoing.trailer.kind = Trailer::Kind::output;
    if (outgoing.to) outgoing.trailer.number = job->outputs++;
    if (progress.kind == Kind::output) unhealthy_.reset();
    schedule_.resume(job, is_async_);
    return outgoing;
  }

  schedule_.end(job);
  outgoing.trailer.timing = {job->handler_time, batch_size};
  outgoing.trailer.kind = job->cancelled ? Trailer::Kind::dropped : report_for(progress.kind);
  if (job->cancelled) return outgoing;
  if (progress.kind == Kind::answer || progress.kind == Kind::finished) {
    ++totals_.served;
    unhealthy_.reset();
    outgoing.trailer.number = job->outputs;
    if (traits_.stage + 1 != job->trailer.ids.size()) address_answer(outgoing);
  } else {
    totals_.failed += progress.kind != Kind::batch_failed ? 1 : 0;
    outgoing.trailer.number = static_cast<std::uint64_t>(Errc::handler_failed);
    if (progress.kind == Kind::unhealthy) {
      unhealthy_ = outgoing.message.metadata.substr(0, max_cause_bytes);
    } else if (progress.kind == Kind::failed && job->trailer.run.replaying) {
      outgoing.message.metadata.insert(0, in_a_replay);
    }
  }
  return outgoing;
}

void Server::address_answer(Outgoing& outgoing) {
  Job& job = *outgoing.job;
  const Peer next = sessions_[job.session].successor(job.trailer.ids[traits_.stage + 1]);
  if (!next || !outgoing.to) {
    outgoing.trailer.kind = Trailer::Kind::dropped;
    return;
  }
  outgoing.to = next;
  outgoing.trailer.kind = Trailer::Kind::run;
  outgoing.trailer.ids = job.trailer.ids;
  outgoing.trailer.run = job.trailer.run;
  outgoing.trailer.run.time_left = job.time_left();
}

void Server::count_call(const CallTiming& timing) noexcept {
  if (timing.batch_size == 0) return;
  add_to(totals_.batch_size, timing.batch_size);
  add_to(totals_.handler_microseconds, timing.handler_time);
}

void Server::transmit(Outgoing& outgoing, Stream stream) {
  using Kind = Trailer::Kind;
  const Trailer& trailer = outgoing.trailer;
  Message& message = outgoing.message;
  if (!outgoing.to) return;
  if (trailer.kind == Kind::result && outgoing.job->trailer.run.replaying) {
    return tell(outgoing.to, trailer);
  }
  if (trailer.kind != Kind::run && trailer.kind != Kind::result && trailer.kind != Kind::output) {
    shorten(message.metadata);
    return tell(outgoing.to, trailer, trailer.kind != Kind::dropped ? message.metadata : "");
  }

  if (!outgoing.borrow && !outgoing.waits) {
    const Result<void> copied = copy_output(message.tensors, stream);
    if (!copied) return on_sent(outgoing.job, outgoing.to, trailer.timing, copied);
  }
  Work<void> sent = send(outgoing.to, trailer, message, stream);
  if (outgoing.waits || sent.done()) {
    return on_sent(outgoing.job, outgoing.to, trailer.timing, sent.wait());
  }
  // Not before the send has ended, so that a hung kernel counts against this replica.
  detail::wake_on_done(sent, [weak = weak_from_this(), job = outgoing.job, to = outgoing.to,
                              timing = trailer.timing](const Result<void>& result) {
    if (const auto self = weak.lock()) self->on_sent(job, to, timing, result);
  });
}

void Server::on_sent(const JobPtr& job, const Peer& to, const CallTiming& timing,
                     const Result<void>& result) {
  try {
    const Id attempt = job->trailer.id;
    if (!result && !is_loss(result.error())) {
      std::string cause = "the handler's output was refused: " + result.error().cause;
      shorten(cause);
      tell(job->leader,
           {Trailer::Kind::failed,
            attempt,
            static_cast<std::uint64_t>(result.error().code),
            {},
            timing},
           std::move(cause));
      // That was its final report, so no `drop` will come for a generator.
      const Lock lock(mutex_);
      if (job->phase == Job::Phase::ended) return;
      schedule_.cancel(job);
      return wake();
    }
    if (to == job->leader) return;
    if (!result) {
      const Lock lock(mutex_);
      sessions_[job->session].on_lost(to, result.error());
    }
    tell(job->leader,
         {result ? Trailer::Kind::passed : Trailer::Kind::dropped, attempt, 0, {}, timing});
  } catch (const std::bad_alloc&) {
    must_rejoin_ = true;
  }
}

TimePoint Server::send_busy_notices() {
  const TimePoint now = Clock::now();
  if (now < next_notice_) return next_notice_;
  next_notice_ =
      now +
      std::ranges::min_element(sessions_, {}, &LeaderSession::notice_interval)->notice_interval();

  std::vector<std::vector<Id>> running(sessions_.size());
  bool is_timed = false;
  for (std::size_t session = 0; session < sessions_.size(); ++session) {
    for (const auto& [attempt, job] : schedule_.jobs_of(session)) {
      if (job->phase != Job::Phase::running) continue;
      is_timed = true;
      if (running[session].size() < max_listed_ids) running[session].push_back(attempt);
    }
  }
  for (std::size_t session = 0; session < sessions_.size() && schedule_.running() != 0; ++session) {
    // The leader of a concurrent replica has been told of each start.
    if (schedule_.jobs_of(session).empty() || (traits_.concurrent && !running[session].empty())) {
      continue;
    }
    tell(sessions_[session].leader(),
         {Trailer::Kind::busy, 0, is_timed ? 1U : 0U, std::move(running[session])});
  }
  return next_notice_;
}

void Server::report(const JobPtr& job, Progress progress, Stream stream) {
  if (fork_check_.inherited()) return;
  try {
    Outgoing outgoing;
    {
      const Lock lock(mutex_);
      if (job->phase == Job::Phase::ended) return;
      job->handler_time = Clock::now() - job->running_since;
      outgoing = advance(job, std::move(progress), 1);
      count_call(outgoing.trailer.timing);
      const bool is_awaited = schedule_.queued() != 0 || job->frees_state || eviction_;
      if (job->phase != Job::Phase::running && is_awaited) wake();
    }
    transmit(outgoing, stream);
  } catch (const std::bad_alloc&) {
    must_rejoin_ = true;
  }
}

Work<void> Server::wait_for_reader(Job& job) {
  const Lock lock(mutex_);
  Work<void> work = job.reader_waits.add();
  if (job.cancelled) job.reader_waits.fail(Errc::cancelled, "the request was cancelled");
  if (job.phase == Job::Phase::ended) job.reader_waits.fail(Errc::closed, "the call has ended");
  if (job.phase != Job::Phase::held_back) job.reader_waits.succeed();
  return work;
}

Work<void> Server::wait_cancelled(Job& job) {
  const Lock lock(mutex_);
  Work<void> work = job.cancel_waits.add();
  if (job.cancelled) job.cancel_waits.succeed();
  if (job.phase == Job::Phase::ended) job.cancel_waits.fail(Errc::closed, "the call has ended");
  return work;
}

}  // namespace manyworld::serving
