// A simulated replica's sessions and links, the orders that it gets, and the faults that hit it.
#include "serving/simulation/replica.hpp"

#include "serving/simulation/leader.hpp"

namespace manyworld::serving::sim {

using Kind = Trailer::Kind;

SimulatedReplica::SimulatedReplica(Scene& scene, SimulatedLeader& leader, ReplicaTraits traits)
    : scene_(scene),
      leader_(leader),
      traits_(std::move(traits)),
      program_{static_cast<const GeneratorHandler*>(nullptr)},
      usual_time_(scene.random.spread(20us, 20ms)) {
  Random& random = scene.random;
  const int mode = random.below(4);
  if (mode == 0) {
    program_ = {.handler = static_cast<const BatchHandler*>(nullptr),
                .parallel = 1 + random.index_below(4),
                .max_wait = random.among<Duration>({0s, 5ms})};
  } else if (mode == 1) {
    program_ = {.handler = static_cast<const AsyncHandler*>(nullptr),
                .parallel = 1 + random.index_below(4)};
  }
  traits_.parallel = program_.parallel;
  traits_.concurrent = program_.is_async() && program_.parallel > 1;
  traits_.resumable = mode != 0 && !random.one_in(4);
  traits_.max_conversations = scene.plan.tight ? 1 + random.index_below(3) : 1000;
  join();
}

void SimulatedReplica::happen(const std::function<void()>& event) {
  if (frozen_) return missed_.push_back(event);
  if (alive_) event();
  if (alive_) take_turns();
}

void SimulatedReplica::in(Duration delay, std::function<void()> event) {
  scene_.in(delay, [this, event = std::move(event)] { happen(event); });
}

void SimulatedReplica::join() {
  id_ = scene_.replicas.size() + 1;
  scene_.replicas[id_] = this;
  scene_.trace("replica", id_, "joins: stage", traits_.stage, "model", traits_.model, "version",
               traits_.version, "parallel", traits_.parallel, "async", program_.is_async(),
               "resumable", traits_.resumable);
  tell({.kind = Kind::ready, .id = id_, .traits = traits_});
}

void SimulatedReplica::disconnect() {
  if (id_ != 0) to_leader_.send(scene_, [this, id = id_] { leader_.on_lost(id); });
  for (const auto& [id, link] : successors_) {
    if (link) cut(link);
  }
  for (const LinkPtr& link : std::exchange(predecessors_, {})) cut(link);
}

void SimulatedReplica::forget_leader() {
  disconnect();
  id_ = 0;
  successors_.clear();
  schedule_.forget_session(0);
}

void SimulatedReplica::rejoin() {
  forget_leader();
  alive_ = !draining_;
  must_rejoin_ = true;
}

void SimulatedReplica::tell(Trailer trailer, std::string text) {
  if (id_ == 0) return;
  to_leader_.send(scene_, [this, id = id_, trailer = std::move(trailer), text = std::move(text)] {
    leader_.receive(id, trailer, text);
  });
}

void SimulatedReplica::send(Id id, Trailer trailer, std::string text) {
  std::function<void()> arrival = [this, id, trailer = std::move(trailer), text = std::move(text)] {
    if (id == id_) obey(trailer, text);
  };
  from_leader_.send(scene_, [this, arrival = std::move(arrival)] { happen(arrival); });
}

void SimulatedReplica::evict(Id id) {
  in(scene_.delay(), [this, id] {
    if (id == id_) rejoin();
  });
}

void SimulatedReplica::obey(const Trailer& trailer, const std::string& text) {
  switch (trailer.kind) {
    case Kind::run:
      return enqueue(trailer, text);
    case Kind::drop:
      return drop(trailer.id);
    case Kind::recall:
      return recall(trailer.id);
    case Kind::allow:
      if (const JobPtr job = schedule_.find(0, trailer.id)) {
        schedule_.allow(job, trailer.number, program_.is_async());
      }
      return;
    case Kind::forget:
      return schedule_.forget_state(0, trailer.id);
    case Kind::link:
      return dial(trailer.id);
    case Kind::unlink:
      successors_.erase(trailer.id);
      return;
    default:
      require(draining_, "only a draining replica is dismissed");
      forget_leader();
      alive_ = false;
  }
}

void SimulatedReplica::enqueue(const Trailer& trailer, const std::string& text) {
  if (trailer.ids.at(traits_.stage) != id_) return;
  require(!schedule_.find(0, trailer.id), "a replica has an attempt only once at a time");
  const JobPtr job = std::make_shared<Job>();
  job->trailer = trailer;
  job->input.metadata = text;
  job->arrived_at = scene_.now();
  if (schedule_.add(job) == Schedule::Admission::out_of_order) {
    tell({Kind::failed, trailer.id, static_cast<std::uint64_t>(Errc::internal)});
  }
}

void SimulatedReplica::drop(Id attempt) {
  const JobPtr job = schedule_.find(0, attempt);
  if (job && !schedule_.cancel(job)) return;
  if (!job && traits_.stage != 0) schedule_.drop_on_arrival(0, attempt);
  tell({Kind::dropped, attempt});
}

void SimulatedReplica::recall(Id attempt) {
  const JobPtr job = schedule_.find(0, attempt);
  if (!job || job->phase != Job::Phase::queued || job->has_generator) {
    return tell({Kind::kept, attempt});
  }
  schedule_.end(job);
  job->trailer.kind = Kind::recalled;
  tell(job->trailer, job->input.metadata);
}

void SimulatedReplica::dial(Id successor) {
  successors_.try_emplace(successor);
  in(scene_.delay(), [this, successor] {
    const auto found = successors_.find(successor);
    SimulatedReplica& next = *scene_.replicas.at(successor);
    if (found == successors_.end() || found->second || !next.alive_ || next.id_ != successor)
      return;
    found->second = next.predecessors_.emplace_back(std::make_shared<Link>(Link{this, successor}));
    tell({Kind::linked, successor});
  });
}

void SimulatedReplica::cut(const LinkPtr& link) {
  if (!std::exchange(link->up, false)) return;
  link->loses = scene_.random.one_in(2);
  link->from->in(scene_.delay(), [link] { link->from->notice_cut(link); });
}

void SimulatedReplica::notice_cut(const LinkPtr& link) {
  const auto found = successors_.find(link->to);
  if (found == successors_.end() || found->second != link) return;
  tell({Kind::unlinked, link->to});
  found->second = nullptr;
  in(scene_.random.spread(100us, 300ms), [this, to = link->to] {
    if (successors_.contains(to)) dial(to);
  });
}

void SimulatedReplica::pass_on(const Job& job, const std::string& text, const CallTiming& timing) {
  const auto found = successors_.find(job.trailer.ids[traits_.stage + 1]);
  const LinkPtr link = found != successors_.end() ? found->second : nullptr;
  // A send on a link that has broken may fail, or may seem to succeed.
  const bool fails = !link || (!link->up && scene_.random.one_in(2));
  if (link && fails) notice_cut(link);
  if (link && link->up) {
    SimulatedReplica* const next = scene_.replicas.at(link->to);
    link->wire.send(scene_, [link, next, trailer = job.trailer, text] {
      if (!link->loses) next->happen([=] { next->enqueue(trailer, text); });
    });
  }
  tell({fails ? Kind::dropped : Kind::passed, job.trailer.id, 0, {}, timing});
}

void SimulatedReplica::kill() {
  if (!std::exchange(alive_, false)) return;
  scene_.trace("replica", id_, "dies");
  disconnect();
  if (!draining_) on_death();
}

void SimulatedReplica::freeze(Duration length) {
  constexpr Duration watchdog = 200ms;
  if (std::exchange(frozen_, true)) return;
  scene_.trace("replica", id_, "freezes for", length / 1us);
  if (length > watchdog) scene_.in(watchdog, [this] { disconnect(); });
  scene_.in(length, [this, lost = length > watchdog, id = id_] {
    frozen_ = false;
    if (lost) evict(id);
    for (const auto& event : std::exchange(missed_, {})) happen(event);
  });
}

void SimulatedReplica::drain() {
  draining_ = true;
  happen([this] {
    scene_.trace("replica", id_, "drains");
    alive_ = id_ != 0;
    tell({Kind::draining});
  });
}

void SimulatedReplica::cut_a_link() {
  if (predecessors_.empty()) return;
  scene_.trace("a link to replica", id_, "breaks");
  cut(predecessors_[scene_.random.index_below(predecessors_.size())]);
}

void SimulatedReplica::break_down(Progress::Kind failure, Duration length) {
  breakdown_ = failure;
  broken_until_ = scene_.now() + length;
}

void SimulatedReplica::require_empty() const {
  if (!alive_) return;
  require(!draining_, "a draining replica is dismissed in the end");
  ReplicaActivity activity;
  schedule_.describe(activity);
  require(activity.queued + activity.running + schedule_.running() == 0 && texts_.empty(),
          "no job or generator is left on a replica");
  require(activity.conversations == 0 && states_.empty(), "no state is left on a replica");
}

}  // namespace manyworld::serving::sim
