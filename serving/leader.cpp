// The leader's side of the protocol: trailers go into the Dispatcher, and its actions come out.
#include "leader.hpp"

#include <algorithm>

#include "copies.hpp"
#include "trailer.hpp"

namespace manyworld::serving {
namespace {

using Outcome = Dispatcher::Outcome;

/// Ends a replica's session without evicting it, so that it joins again.
void hang_up(const World& world) { world.leave({.timeout = Duration::zero()}).detach(); }

void welcome(const Event& joined, std::uint64_t stages) {
  try {
    const std::string seen_at = joined.world.status().peers.at(0).address;
    send(joined.peer, {.kind = Trailer::Kind::welcome, .number = stages}, seen_at).detach();
  } catch (const std::bad_alloc&) {
    hang_up(joined.world);
  }
}

ManagerOptions welcoming(ManagerOptions options, std::uint64_t stages) {
  options.on_event = [stages, users = std::move(options.on_event)](const Event& event) {
    if (event.kind == EventKind::peer_joined && event.world.name().starts_with(replica_prefix)) {
      welcome(event, stages);
    }
    if (users) users(event);
  };
  return options;
}

/// What a replica says went wrong. Its text may end up in a log or on a terminal.
Error error_from(const Message& message, Errc code) {
  std::string cause = message.metadata.substr(0, max_cause_bytes);
  std::ranges::replace_if(
      cause, [](unsigned char c) { return c < ' ' || c == 0x7f; }, ' ');
  return {code, message.from.world_name(), message.from.rank(), std::move(cause), message.from};
}

}  // namespace

Leader::Leader(PoolOptions options)
    : dispatcher_({static_cast<std::size_t>(options.stages), options.max_in_flight,
                   options.max_queued, options.max_attempts, options.handler_timeout}),
      transfer_timeout_(transfer_timeout_of(options.world)),
      max_message_bytes_(options.world.max_message_bytes),
      copier_(options.world.pool_limit),
      manager_(welcoming(std::move(options.manager), options.stages)),
      inbox_(manager_.make_inbox()) {
  options.world.inbox = inbox_;
  acceptor_ = manager_.accept({.pattern = std::string(replica_prefix) + "*",
                               .size = 2,
                               .address = options.address,
                               .world = std::move(options.world)});
}

void Leader::receive(const Error& error) {
  if (error.code == Errc::closed && error.world.empty()) {
    // Somebody has closed `manager()`.
    end_all();
  }
  const auto found = ids_.find(error.peer);
  if (found == ids_.end()) return;
  last_replica_left_ = error.code == Errc::peer_left;
  dispatcher_.on_lost(found->second, error);
  forget(found->second);
}

void Leader::receive(Message& message) {
  const auto refuse = [&](const char* why) { static_cast<void>(message.from.evict(why)); };
  const std::optional<Trailer> trailer = take_trailer(message);
  if (!trailer) return refuse("it is not a replica of this version");
  const auto found = ids_.find(message.from);
  if (found == ids_.end()) {
    if (trailer->kind != Trailer::Kind::ready) return;
    try {
      if (!dispatcher_.on_ready(trailer->id, trailer->number))
        return refuse("its id or stage is wrong");
      ids_[message.from] = trailer->id;
      sessions_[trailer->id] = {message.from, std::move(message.metadata)};
    } catch (const std::bad_alloc&) {
      hang_up(manager_.find(message.from.world_name()));
      throw;
    }
    last_replica_left_ = false;
    return;
  }

  const Id from = found->second;
  const auto report = [&](Outcome what) { return dispatcher_.on_report(from, trailer->id, what); };
  switch (trailer->kind) {
    case Trailer::Kind::result:
      message.tag = trailer->number;
      // A duplicate result is left in `message`, which the caller drops outside the lock.
      if (const Id request = report(Outcome::answered)) end(request, std::move(message));
      return;
    case Trailer::Kind::failed:
      return end(report(Outcome::failed), error_from(message, static_cast<Errc>(trailer->number)));
    case Trailer::Kind::started:
      return dispatcher_.on_started(from, trailer->id);
    case Trailer::Kind::passed:
      return static_cast<void>(report(Outcome::passed));
    case Trailer::Kind::dropped:
      return static_cast<void>(report(Outcome::dropped));
    case Trailer::Kind::linked:
      return dispatcher_.on_linked(from, trailer->id);
    case Trailer::Kind::unlinked:
      return dispatcher_.on_unlinked(from, trailer->id, error_from(message, Errc::peer_lost));
    case Trailer::Kind::draining:
      return dispatcher_.on_draining(from);
    default:
      return refuse("it sent what only a leader may");
  }
}

void Leader::dispatch(Id id, const Request& request) {
  dispatcher_.submit(id, request.deadline, request.options.retry,
                     request.options.timeout.value_or(Duration::zero()));
}

void Leader::act() {
  const TimePoint now = Clock::now();
  for (; !stale_sessions_.empty(); stale_sessions_.erase(stale_sessions_.begin())) {
    hang_up(manager_.find(stale_sessions_.begin()->second.peer.world_name()));
  }
  for (bool again = !closed_; again;) {
    dispatcher_.take_actions(now, actions_);
    again = false;
    for (const Action& action : actions_) again = !perform(action) || again;
  }
  // This needs no timer of its own: the dispatcher ticks while an attempt is open.
  if (now >= follow_at_) {
    for (const Id id : unfollowed_) {
      if (const auto found = requests_.find(id); found != requests_.end())
        follow_sends(found->second);
    }
    unfollowed_.clear();
    follow_at_ = never;
  }
  review_closing(now);
  end_goal_waits(now);
  if (now >= next_trim_) {
    next_trim_ = now + trim_interval;
    copier_.trim();
    unread_errors_.flush();
  }
  if (blocked_until_ && alarm() < *blocked_until_) next_.cancel();
}

bool Leader::perform(const Action& action) {
  const auto tell = [&](Trailer::Kind kind, std::string text = {}) {
    send(sessions_.at(action.replica).peer, {kind, action.id}, std::move(text)).detach();
  };
  switch (action.kind) {
    case Action::Kind::run:
      return run(action);
    case Action::Kind::drop:
      tell(Trailer::Kind::drop);
      break;
    case Action::Kind::link:
      tell(Trailer::Kind::link, sessions_.at(action.id).address);
      break;
    case Action::Kind::unlink:
      tell(Trailer::Kind::unlink);
      break;
    case Action::Kind::dismiss:
      tell(Trailer::Kind::dismiss);
      last_replica_left_ = true;
      forget(action.replica);
      break;
    case Action::Kind::evict:
      static_cast<void>(sessions_.at(action.replica).peer.evict(action.error.cause));
      forget(action.replica);
      break;
    case Action::Kind::fail:
      end(action.request, action.error);
      break;
  }
  return true;
}

bool Leader::run(const Action& action) {
  Request& request = requests_.at(action.request);
  const Message& message = request.message;
  Work<void> sent = send(sessions_.at(action.replica).peer,
                         {Trailer::Kind::run, action.id, message.tag, action.route},
                         message.metadata, message.tensors, request.options.stream);
  if (sent.done()) return on_sent(action.replica, action.id, sent.wait());
  request.sends.push_back({std::move(sent), action.replica, action.id});
  // A callback hands the transfer to the control thread. The thread that waits for the result moves
  // it faster, having just copied it, so a large one gets its callback only if it takes long.
  if (total_bytes(message.tensors) <= small_message_bytes) {
    follow_sends(request);
  } else {
    unfollowed_.push_back(action.request);
    follow_at_ = std::min(follow_at_, Clock::now() + std::chrono::milliseconds(20));
  }
  return true;
}

void Leader::follow_sends(Request& request) {
  for (Send& each : request.sends) {
    if (each.has_callback) continue;
    each.work.on_done(weakly([replica = each.replica, attempt = each.attempt,
                              held = request.options.borrow ? request.answer : nullptr](
                                 Leader& self, const Result<void>& result) {
      if (result) return;
      Lock lock(self.mutex_);
      self.transact(lock, [&] { self.on_sent(replica, attempt, result); });
    }));
    each.has_callback = true;
  }
}

bool Leader::on_sent(Id replica, Id attempt, const Result<void>& result) {
  // A loss comes through the inbox.
  if (result || is_loss(result.error()) || result.error().code == Errc::cancelled) return true;
  end(dispatcher_.on_report(replica, attempt, Outcome::refused), result.error());
  return false;
}

void Leader::start_over() noexcept {
  dispatcher_.clear();
  stale_sessions_.merge(sessions_);
  sessions_.clear();
  ids_.clear();
  try {
    for (auto next = requests_.begin(); next != requests_.end();) {
      const auto& [id, request] = *next++;
      request.options.retry ? dispatch(id, request) : end(id, out_of_memory_error());
    }
  } catch (const std::exception&) {
    dispatcher_.clear();
    while (!requests_.empty()) end(requests_.begin()->first, out_of_memory_error());
  }
  // Makes the thread that reads the inbox call `act` soon.
  next_trim_ = Clock::now() + std::chrono::milliseconds(1);
  if (blocked_until_) next_.cancel();
}

void Leader::end(Id id, Result<Message> result) noexcept {
  auto entry = requests_.extract(id);
  if (entry.empty()) return;
  entry.mapped().answer->result = std::move(result);
  if (entry.mapped().sleeping) --sleeping_requests_;
  ended_.insert(std::move(entry));
  wake_reader_of(id);
}

void Leader::end_all() noexcept {
  closed_ = true;
  while (!requests_.empty()) end(requests_.begin()->first, closed_error());
  wake_pump_.notify_one();
}

// Outside the lock, since a tensor's deleter may block.
void Leader::release_ended(Lock& lock) noexcept {
  std::map<Id, Request> ended = std::exchange(ended_, {});
  lock.unlock();
  for (auto& [id, request] : ended) {
    for (const Send& each : request.sends) each.work.cancel();
    if (std::ranges::all_of(request.sends, [](const Send& each) { return each.work.done(); })) {
      continue;
    }
    try {
      follow_sends(request);
    } catch (const std::exception&) {
      for (const Send& each : request.sends) static_cast<void>(each.work.wait_for(Duration::max()));
    }
  }
}

}  // namespace manyworld::serving
