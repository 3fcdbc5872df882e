// What a replica does with each message from a leader, or from the previous stage.
#include <algorithm>

#include "manyworld/detail/wake_up.hpp"
#include "replica/server.hpp"

namespace manyworld::serving {

std::optional<std::size_t> Server::session_in(const std::string& world) const {
  for (std::size_t session = 0; session < sessions_.size(); ++session) {
    if (sessions_[session].world() && sessions_[session].world().name() == world) return session;
  }
  return {};
}

void Server::receive(const Error& error) {
  if (error.code == Errc::cancelled) return;
  const std::optional<std::size_t> session = session_in(error.world);
  // What happens to a link is its sender's to report.
  if (!error.world.empty() && !session) return;
  if (error.code == Errc::closed) {
    // The inbox of a closed manager does not say what became of its worlds.
    outcome_ = eviction_ ? Result<void>(*eviction_) : Result<void>();
    for (const LeaderSession& each : sessions_) {
      const std::optional<Error> end = each.world() ? each.world().status().closed : std::nullopt;
      if (end && end->code == Errc::evicted) outcome_ = *end;
    }
  } else if (session && (error.code == Errc::peer_lost || error.code == Errc::peer_left)) {
    forget_leader(*session);
  } else if (error.code == Errc::evicted) {
    // Its handler is stuck for the other pools too.
    eviction_ = error;
    leave_pools();
  } else if (error.code == Errc::resource_exhausted) {
    must_rejoin_ = true;
  } else if (session && sessions_.size() > 1) {
    // One pool may be ahead of the others in a change of token or release.
    forget_leader(*session);
    sessions_[*session].on_refused(error);
    if (std::ranges::all_of(sessions_, &LeaderSession::refused)) outcome_ = error;
  } else {
    outcome_ = error;
  }
}

void Server::receive(Message& message) {
  std::optional<Trailer> trailer = take_trailer(message);
  if (trailer && trailer->kind == Trailer::Kind::run) return enqueue(std::move(*trailer), message);
  const std::optional<std::size_t> session = session_in(message.from.world_name());
  if (!session) return;
  if (!trailer) {
    throw Exception({Errc::incompatible, message.from.world_name(), 0,
                     "its host is not a pool of this version"});
  }
  obey(*session, *trailer, message);
}

void Server::obey(std::size_t session, const Trailer& trailer, Message& message) {
  using Kind = Trailer::Kind;
  LeaderSession& with = sessions_[session];
  if (trailer.kind == Kind::welcome && group_) {
    welcomes_.emplace_back(trailer, message);
    return;
  }
  if (trailer.kind == Kind::welcome && !draining_) with.on_welcome(message, trailer, traits_);
  if (message.from != with.leader()) return;
  switch (trailer.kind) {
    case Kind::drop:
      return drop(session, trailer.id);
    case Kind::recall:
      return recall(session, trailer.id);
    case Kind::allow:
      if (const JobPtr job = schedule_.find(session, trailer.id)) {
        schedule_.allow(job, trailer.number, is_async_);
      }
      return;
    case Kind::forget:
      for (const Id state : trailer.ids) schedule_.forget_state(session, state);
      return;
    case Kind::link:
      return with.dial_successor(trailer.id, std::move(message.metadata));
    case Kind::unlink:
      return with.forget_successor(trailer.id);
    case Kind::dismiss:
      forget_leader(session);
      return with.leave();
    default:
      return;
  }
}

void Server::forget_leader(std::size_t session) {
  schedule_.forget_session(session);
  sessions_[session].forget_leader();
}

void Server::enqueue(Trailer trailer, Message& input) {
  const Id meant_for = traits_.stage < trailer.ids.size() ? trailer.ids[traits_.stage] : 0;
  const auto with = std::ranges::find(sessions_, meant_for, &LeaderSession::id);
  if (meant_for == 0 || with == sessions_.end()) return;
  const JobPtr job = std::make_shared<Job>();
  job->session = static_cast<std::size_t>(with - sessions_.begin());
  job->leader = with->leader();
  job->trailer = std::move(trailer);
  job->input = std::move(input);
  job->patience = std::min(with->handler_timeout(), job->trailer.run.time_left) / 2;
  const Schedule::Admission admission = schedule_.add(job);
  if (admission != Schedule::Admission::queued) schedule_.ended().push_back(job);
  if (admission == Schedule::Admission::out_of_order) {
    tell(job->leader,
         {Trailer::Kind::failed, job->trailer.id, static_cast<std::uint64_t>(Errc::internal)},
         "a step did not find its conversation's state as the previous step left it");
  }
}

void Server::drop(std::size_t session, Id attempt) {
  const JobPtr job = schedule_.find(session, attempt);
  // One that the handler has is reported when it ends.
  if (job && !schedule_.cancel(job)) return;
  if (!job && traits_.stage != 0) schedule_.drop_on_arrival(session, attempt);
  tell(sessions_[session].leader(), {Trailer::Kind::dropped, attempt});
}

void Server::recall(std::size_t session, Id attempt) {
  const JobPtr job = schedule_.find(session, attempt);
  const Peer& leader = sessions_[session].leader();
  // The leader may have no GPU, and would then pass such a tensor on from its CPU.
  const auto on_gpu = [](const Tensor& tensor) { return tensor.device().type != DeviceType::cpu; };
  if (!job || job->phase != Job::Phase::queued || job->has_generator ||
      (traits_.stage != 0 && std::ranges::any_of(job->input.tensors, on_gpu))) {
    return tell(leader, {Trailer::Kind::kept, attempt});
  }
  schedule_.end(job);
  if (traits_.stage == 0) return tell(leader, {Trailer::Kind::recalled, attempt});
  job->trailer.kind = Trailer::Kind::recalled;
  job->trailer.run.time_left = job->time_left();
  // If the leader cannot take it, the session is replaced, and the request runs again.
  Work<void> sending = send(leader, job->trailer, job->input);
  detail::wake_on_done(sending, [weak = weak_from_this()](const Result<void>& sent) {
    const auto self = weak.lock();
    if (self && !sent && !is_loss(sent.error())) self->must_rejoin_ = true;
  });
}

}  // namespace manyworld::serving
