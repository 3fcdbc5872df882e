// A replica's side of the protocol.
#include "server.hpp"

#include <algorithm>
#include <random>
#include <thread>

#include "copies.hpp"

namespace manyworld::serving {
namespace {

using Kind = Trailer::Kind;

/// Drops that arrive before their attempt. If one is forgotten, the attempt runs and its result is
/// ignored.
constexpr std::size_t max_early_drops = 1024;
/// So that a replica which is thrown out whenever it joins does not spin.
constexpr Duration least_time_between_joins = std::chrono::milliseconds(100);

Id random_id() {
  std::random_device source;
  return std::uniform_int_distribution<Id>(1)(source);
}

/// With the receiver's id in the name, a dial cannot reach another process that has its port now.
std::string link_prefix(Id receiver) { return "link/" + std::to_string(receiver) + "/"; }

/// Where the previous stage dials, with port 0 for a free one.
std::string address_for_previous_stage(const std::string& advertised, const std::string& seen_at) {
  if (advertised.empty()) return seen_at.substr(0, seen_at.rfind(':')) + ":0";
  const auto colons = std::ranges::count(advertised, ':');
  if (colons == 0 || advertised.ends_with(']')) return advertised + ":0";
  return colons == 1 || advertised.starts_with('[') ? advertised : "[" + advertised + "]:0";
}

void report_failure(const Peer& leader, Id attempt, Errc code, std::string cause) {
  cause.resize(std::min(cause.size(), max_cause_bytes));
  send(leader, {Kind::failed, attempt, static_cast<std::uint64_t>(code)}, std::move(cause))
      .detach();
}

}  // namespace

Server::Server(ReplicaOptions options)
    : options_(std::move(options)),
      stage_(static_cast<std::size_t>(options_.stage)),
      copier_(options_.world.pool_limit) {}

void Server::start() {
  ManagerOptions manager = options_.manager;
  manager.on_event = [weak = weak_from_this()](const Event& event) {
    if (const auto self = weak.lock()) self->on_event(event);
  };
  manager_.emplace(std::move(manager));
  join_pool();
}

World Server::join(std::string name, std::string address) {
  WorldOptions world = options_.world;
  world.name = std::move(name);
  world.rank = 1;
  world.size = 2;
  world.address = std::move(address);
  return manager_->join(world);
}

void Server::join_pool() {
  world_.leave({.timeout = Duration::zero()}).detach();
  world_ = join(world_name_for(options_.name, random_id()), options_.address);
  earliest_rejoin_ = Clock::now() + least_time_between_joins;
}

Result<bool> Server::run_for(const Handler& handler, Duration timeout,
                             const HandlerOptions& options) {
  const TimePoint until = after(Clock::now(), timeout);
  while (!outcome_) {
    try {
      // Messages are read before the next attempt runs, since one may cancel it.
      if (step(handler, options, until)) continue;
    } catch (const Exception& refusal) {
      outcome_ = refusal.code() == Errc::closed ? Result<void>() : refusal.error();
    } catch (const std::bad_alloc&) {
      must_rejoin_ = true;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    const TimePoint now = Clock::now();
    if (now >= next_trim_) {
      next_trim_ = now + trim_interval;
      copier_.trim();
    }
    if (now >= until && !outcome_) return true;
  }
  jobs_.clear();
  close();
  if (!*outcome_) return outcome_->error();
  return false;
}

bool Server::step(const Handler& handler, const HandlerOptions& options, TimePoint until) {
  if (eviction_) {
    rejoin_after_eviction(*eviction_, std::min(until, next_trim_));
    return false;
  }
  if (must_rejoin_) {
    must_rejoin_ = false;
    forget_leader();
    if (!outcome_) join_pool();
    return false;
  }
  if (!next_.valid()) next_ = manager_->recv_any();
  const Duration patience =
      jobs_.empty() ? std::min(until, next_trim_) - Clock::now() : Duration::zero();
  if (next_.wait_for(patience)) {
    Result<Message> news = std::exchange(next_, {}).wait();
    news ? receive(*news) : receive(news.error());
    return true;
  }
  if (!jobs_.empty()) run_job(handler, options);
  return false;
}

void Server::rejoin_after_eviction(const Error& eviction, TimePoint until) {
  forget_leader();
  std::unique_lock lock(mutex_);
  const auto ended = [&] { return closed_ || draining_; };
  changed_.wait_until(lock, std::min(until, earliest_rejoin_), ended);
  const bool told = changed_.wait_until(
      lock, until, [&] { return ended() || program_told_ || !options_.on_evicted; });
  if (ended()) {
    outcome_ = eviction;
  } else if (told && Clock::now() >= earliest_rejoin_) {
    lock.unlock();
    join_pool();
    eviction_.reset();
    lock.lock();
    program_told_ = false;
  }
}

void Server::drain() {
  const std::lock_guard lock(mutex_);
  draining_ = true;
  changed_.notify_all();
  if (!leader_) return manager_->inbox().close();
  send(leader_, {Kind::draining}).detach();
}

void Server::close() noexcept {
  closed_ = true;
  // The leader runs again what this cuts off.
  static_cast<void>(manager_->close(brief_leave));
}

Result<void> Server::copy_output(std::span<Tensor> tensors, Stream stream) const noexcept {
  return replace_by_copies(tensors, stream, copier_, options_.world.max_message_bytes);
}

void Server::on_event(const Event& event) {
  try {
    if (event.kind == EventKind::peer_joined) link(event);
    if (event.peer && event.error) unlink(event.peer, *event.error);
  } catch (const std::bad_alloc&) {
    must_rejoin_ = true;
  }
  const bool evicted = event.kind == EventKind::closed && event.error &&
                       event.error->code == Errc::evicted && options_.on_evicted;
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
  const std::lock_guard lock(mutex_);
  program_told_ = true;
  changed_.notify_all();
}

void Server::link(const Event& joined) {
  const std::lock_guard lock(mutex_);
  for (auto& [id, each] : successors_) {
    if (each.world != joined.world) continue;
    each.peer = joined.peer;
    send(leader_, {Kind::linked, id}).detach();
  }
}

void Server::unlink(const Peer& lost, const Error& error) {
  const std::lock_guard lock(mutex_);
  for (auto& [id, each] : successors_) {
    if (each.peer != lost) continue;
    each.peer = {};
    send(leader_, {Kind::unlinked, id}, "the link to the next stage ended: " + error.cause)
        .detach();
  }
}

void Server::receive(const Error& error) {
  // What happens to a link is its sender's to report.
  if (!error.world.empty() && error.world != world_.name() && error.code != Errc::forked) return;
  if (error.code == Errc::closed) {
    // The inbox of a closed manager does not say what became of its worlds.
    const std::optional<Error> end = world_.status().closed;
    outcome_ = end && end->code == Errc::evicted ? Result<void>(*end) : Result<void>();
  } else if (error.code == Errc::peer_lost || error.code == Errc::peer_left) {
    forget_leader();
  } else if (error.code == Errc::evicted) {
    eviction_ = error;
  } else if (error.code == Errc::resource_exhausted) {
    must_rejoin_ = true;
  } else {
    outcome_ = error;
  }
}

void Server::receive(Message& message) {
  std::optional<Trailer> trailer = take_trailer(message);
  const bool from_leader = message.from.world_name() == world_.name();
  if (!trailer && from_leader) {
    throw Exception(
        {Errc::incompatible, world_.name(), 0, "its host is not a pool of this version"});
  }
  if (trailer && trailer->kind == Kind::run)
    return enqueue(std::move(*trailer), std::move(message));
  if (!from_leader) return;
  if (trailer->kind == Kind::welcome) return on_welcome(message, trailer->number);
  if (trailer->kind == Kind::drop) return drop(trailer->id);
  if (trailer->kind == Kind::dismiss) outcome_.emplace();

  const std::lock_guard lock(mutex_);
  if (trailer->kind == Kind::link) {
    successors_[trailer->id] = {
        join(link_prefix(trailer->id) + std::to_string(id_), message.metadata)};
  } else if (trailer->kind == Kind::unlink && successors_.contains(trailer->id)) {
    successors_.extract(trailer->id).mapped().world.leave({.timeout = brief_leave}).detach();
  }
}

void Server::on_welcome(const Message& welcome, std::uint64_t stages) {
  if (stage_ >= stages) {
    throw Exception({Errc::invalid_argument, world_.name(), 0,
                     "there is no stage " + std::to_string(stage_) + ": the pool has stages 0 to " +
                         std::to_string(stages - 1)});
  }
  id_ = random_id();
  if (stage_ != 0) {
    const std::string address =
        address_for_previous_stage(options_.world.advertise_address, welcome.metadata);
    // The old one goes last, so that a fixed port stays bound.
    std::exchange(acceptor_, manager_->accept({link_prefix(id_) + "*", 2, address, options_.world}))
        .close();
  }
  const std::lock_guard lock(mutex_);
  if (draining_) return;
  leader_ = welcome.from;
  send(leader_, {Kind::ready, id_, stage_}, acceptor_.address()).detach();
}

void Server::forget_leader() {
  id_ = 0;
  jobs_.clear();
  early_drops_.clear();
  const std::lock_guard lock(mutex_);
  leader_ = {};
  for (const auto& [id, each] : std::exchange(successors_, {}))
    each.world.leave({.timeout = brief_leave}).detach();
  if (draining_) outcome_.emplace();
}

void Server::enqueue(Trailer trailer, Message input) {
  const bool meant_for_this_session = stage_ < trailer.route.size() && trailer.route[stage_] == id_;
  if (!meant_for_this_session || std::erase(early_drops_, trailer.id) != 0) return;
  input.tag = trailer.number;
  jobs_.push_back({std::move(trailer), std::move(input)});
}

void Server::drop(Id attempt) {
  const auto is_it = [&](const QueuedAttempt& job) { return job.trailer.id == attempt; };
  // It may still be on its way from the previous stage.
  if (std::erase_if(jobs_, is_it) == 0 && stage_ != 0) early_drops_.push_back(attempt);
  if (early_drops_.size() > max_early_drops) early_drops_.pop_front();
  send(leader_, {Kind::dropped, attempt}).detach();
}

void Server::run_job(const Handler& handler, const HandlerOptions& options) {
  QueuedAttempt job = std::move(jobs_.front());
  jobs_.pop_front();
  if (stage_ != 0) send(leader_, {Kind::started, job.trailer.id}).detach();
  Message output;
  try {
    output = handler(std::move(job.input));
  } catch (const std::exception& thrown) {
    return report_failure(leader_, job.trailer.id, Errc::handler_failed, thrown.what());
  } catch (...) {
    // The unwinding of pthread_exit has no exception_ptr, and must go on.
    if (!std::current_exception()) throw;
    return report_failure(leader_, job.trailer.id, Errc::handler_failed,
                          "the handler threw something that is not a std::exception");
  }
  if (!closed_) pass_on(std::move(job.trailer), std::move(output), options);
}

void Server::pass_on(Trailer trailer, Message output, const HandlerOptions& options) {
  const bool last = stage_ + 1 == trailer.route.size();
  const Peer next = last ? leader_ : peer_of(trailer.route[stage_ + 1]);
  if (!next) return send(leader_, {Kind::dropped, trailer.id}).detach();

  // With nothing else to do, waiting for the send spares the copy. Only the leader is sure to take
  // a message promptly.
  const bool wait_for_send = !options.borrow && last && jobs_.empty() &&
                             total_bytes(output.tensors) > small_message_bytes && !next_.done();
  if (!options.borrow && !wait_for_send) {
    const Result<void> copied = copy_output(output.tensors, stream_);
    if (!copied) return report_sent(leader_, next, trailer.id, copied);
  }
  trailer.kind = last ? Kind::result : Kind::run;
  trailer.number = output.tag;
  Work<void> sent = send(next, trailer, std::move(output.metadata), output.tensors, stream_);
  if (wait_for_send || sent.done()) return report_sent(leader_, next, trailer.id, sent.wait());

  // Not before the send has ended, so that a hung kernel counts against this replica.
  sent.on_done([weak = weak_from_this(), leader = leader_, next,
                id = trailer.id](const Result<void>& result) {
    if (const auto self = weak.lock()) self->report_sent(leader, next, id, result);
  });
}

void Server::report_sent(const Peer& leader, const Peer& next, Id attempt,
                         const Result<void>& result) {
  try {
    if (!result && !is_loss(result.error())) {
      return report_failure(leader, attempt, result.error().code,
                            "the handler's output was refused: " + result.error().cause);
    }
    if (next == leader) return;
    if (!result) unlink(next, result.error());
    send(leader, {result ? Kind::passed : Kind::dropped, attempt}).detach();
  } catch (const std::bad_alloc&) {
    must_rejoin_ = true;
  }
}

Peer Server::peer_of(Id replica) {
  const std::lock_guard lock(mutex_);
  const auto found = successors_.find(replica);
  return found != successors_.end() ? found->second.peer : Peer();
}

}  // namespace manyworld::serving
