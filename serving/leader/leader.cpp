// The leader's side of the protocol: trailers go into the Dispatcher, and its actions come out.
#include "leader/leader.hpp"

#include <algorithm>

#include "copies.hpp"
#include "distribution.hpp"
#include "manyworld/detail/wake_up.hpp"

namespace manyworld::serving {
namespace {

using Outcome = Dispatcher::Outcome;

/// Ends a replica's session without evicting it, so that it joins again.
void hang_up(const World& world) { leave_quietly(world); }

void welcome(const Event& joined, const Trailer& greeting) {
  try {
    tell(joined.peer, greeting, joined.world.status().peers.at(0).address);
  } catch (const std::bad_alloc&) {
    hang_up(joined.world);
  }
}

ManagerOptions welcoming(const PoolOptions& pool) {
  ManagerOptions options = pool.manager;
  const auto greet = [greeting =
                          Trailer{.kind = Trailer::Kind::welcome,
                                  .number = static_cast<std::uint64_t>(pool.stages),
                                  .handler_timeout = pool.handler_timeout}](const Event& event) {
    if (event.kind == EventKind::peer_joined && event.world.name().starts_with(replica_prefix)) {
      welcome(event, greeting);
    }
  };
  options.on_event = detail::EventStages{greet, pool.manager.on_event};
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
    : transfer_timeout_(transfer_timeout_of(options.world)),
      dispatcher_({static_cast<std::size_t>(options.stages), options.max_in_flight,
                   options.max_queued, options.max_attempts, options.handler_timeout,
                   options.idle_timeout, options.max_generations, transfer_timeout_}),
      max_message_bytes_(options.world.max_message_bytes),
      copier_(options.world.pool_limit),
      manager_(welcoming(options)),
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
  std::optional<Trailer> trailer = take_trailer(message);
  if (!trailer) return refuse("it is not a replica of this version");
  const auto found = ids_.find(message.from);
  if (found == ids_.end()) {
    if (trailer->kind != Trailer::Kind::ready) return;
    try {
      if (!dispatcher_.on_ready(trailer->id, trailer->traits))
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

  if (trailer->kind < Trailer::Kind::linked) return refuse("it sent what only a leader may");
  receive_report(found->second, *trailer, message);
}

// A message that is not wanted is left where it is, and the caller drops it outside the lock.
void Leader::receive_report(Id replica, Trailer& trailer, Message& message) {
  using Kind = Trailer::Kind;
  const Id id = trailer.id;
  const bool succeeded = trailer.kind >= Kind::passed && trailer.kind <= Kind::finished;
  dispatcher_.on_timing(replica, trailer.timing.handler_time, trailer.timing.batch_size, succeeded);
  switch (trailer.kind) {
    case Kind::linked:
      return dispatcher_.on_linked(replica, id);
    case Kind::unlinked:
      return dispatcher_.on_unlinked(replica, id, error_from(message, Errc::peer_lost));
    case Kind::draining:
      return dispatcher_.on_draining(replica);
    case Kind::started:
      return dispatcher_.on_started(replica, id);
    case Kind::busy:
      return dispatcher_.on_busy(replica, std::move(trailer.ids), trailer.number != 0);
    case Kind::kept:
      return dispatcher_.on_recall_refused(replica, id);
    case Kind::output:
      return receive_output(replica, trailer, message);
    case Kind::result:
    case Kind::finished:
      return receive_answer(replica, trailer, message);
    case Kind::failed:
      return end(dispatcher_.on_report(replica, id, Outcome::failed),
                 error_from(message, static_cast<Errc>(trailer.number)));
    case Kind::unhealthy:
      return dispatcher_.on_unhealthy(replica, id, error_from(message, Errc::handler_failed));
    case Kind::batch_failed:
      return dispatcher_.on_batch_failed(replica, id, error_from(message, Errc::handler_failed));
    case Kind::recalled:
      return forward_recalled(replica, trailer, message);
    default:
      dispatcher_.on_report(replica, id, succeeded ? Outcome::passed : Outcome::dropped);
  }
}

void Leader::receive_output(Id replica, const Trailer& trailer, Message& message) {
  const Id id = dispatcher_.on_output(replica, trailer.id, trailer.number, kept_bytes(message));
  if (id == 0) return;
  Pending& request = requests_.at(id);
  note_first_output(request);
  if (dispatcher_.keeps_outputs(id)) {
    // A copy, since the caller may write to what it is given.
    Message kept{message.tensors, message.tag, message.metadata, {}, message.names};
    const Result<void> copied = replace_by_copies(kept.tensors, {}, copier_, max_message_bytes_);
    if (!copied) {
      dispatcher_.cancel(id);
      return end(id, copied.error());
    }
    request.delivered.push_back(std::move(kept));
  } else {
    request.delivered = {};
  }
  request.outputs->push(std::move(message));
}

void Leader::receive_answer(Id replica, const Trailer& trailer, Message& message) {
  const Id id = dispatcher_.on_report(replica, trailer.id, Outcome::answered, trailer.number);
  if (id == 0) return;
  Pending& request = requests_.at(id);
  if (trailer.kind == Trailer::Kind::result) note_first_output(request);
  // Nothing may throw once a step is in its history, or it would fail and yet be replayed.
  if (const auto history = histories_.find(request.conversation); history != histories_.end()) {
    history->second.unmerged = {};
    history->second.inputs.push_back(
        {std::move(request.message), std::move(request.options.params)});
  }
  if (!request.outputs) return end(id, std::move(message));
  if (trailer.kind == Trailer::Kind::result) request.outputs->push(std::move(message));
  end(id, Message());
}

void Leader::note_first_output(Pending& request) {
  if (std::exchange(request.has_output, true)) return;
  add_to(dispatcher_.totals().of(request.options.model).first_output_microseconds,
         Clock::now() - request.submitted_at);
}

void Leader::forward_recalled(Id replica, Trailer& trailer, const Message& message) {
  const std::size_t stage = dispatcher_.fleet().at(replica).stage;
  trailer.ids = dispatcher_.on_recalled(replica, trailer.id);
  if (trailer.ids.empty()) return;
  trailer.kind = Trailer::Kind::run;
  const Id to = trailer.ids[stage];
  Work<void> sent = send(sessions_.at(to).peer, trailer, message);
  follow(sent, to, trailer.id, nullptr);
}

void Leader::dispatch(Id id, const Pending& request) {
  Submission submission{request.deadline, request.options.retry,
                        request.options.timeout.value_or(Duration::zero()), request.options.model,
                        request.conversation};
  if (request.conversation != 0) {
    submission.bytes = kept_bytes(request.message) + request.options.params.size();
  }
  if (request.outputs) {
    submission.max_unread = request.limits.max_unread;
    submission.max_delivered_bytes = request.limits.max_delivered_bytes;
  }
  dispatcher_.submit(id, std::move(submission));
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
    send_forgets();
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
  if (std::exchange(readiness_as_of_, dispatcher_.fleet_changes()) != dispatcher_.fleet_changes()) {
    manager_.set_not_ready(reason_not_ready());
  }
  end_goal_waits(now);
  if (now >= next_trim_) {
    next_trim_ = now + trim_interval;
    copier_.trim();
    unread_errors_.flush();
  }
  if (blocked_until_ && alarm() < *blocked_until_) next_.cancel();
}

bool Leader::perform(const Action& action) {
  const auto order = [&](Trailer::Kind kind, std::string text = {}) {
    tell(sessions_.at(action.replica).peer, {kind, action.id, action.count}, std::move(text));
  };
  switch (action.kind) {
    case Action::Kind::run:
      return run(action);
    case Action::Kind::drop:
      order(Trailer::Kind::drop);
      break;
    case Action::Kind::recall:
      order(Trailer::Kind::recall);
      break;
    case Action::Kind::allow:
      order(Trailer::Kind::allow);
      break;
    case Action::Kind::forget:
      forgets_[action.replica].push_back(action.id);
      break;
    case Action::Kind::link:
      order(Trailer::Kind::link, sessions_.at(action.id).address);
      break;
    case Action::Kind::unlink:
      order(Trailer::Kind::unlink);
      break;
    case Action::Kind::dismiss:
      order(Trailer::Kind::dismiss);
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
    case Action::Kind::compact:
      start_compaction(action.id);
      break;
    case Action::Kind::restore:
      if (const auto history = histories_.find(action.id); history != histories_.end()) {
        history->second.inputs = std::exchange(history->second.unmerged, {});
        manager_.log(
            LogLevel::error,
            "a handler failed on what compact returned, so the steps are replayed one by one");
      }
      break;
    case Action::Kind::discard:
      discarded_.insert(histories_.extract(action.id));
      break;
  }
  return true;
}

// One loss can move thousands of conversations, and a session takes only so many sends at once.
void Leader::send_forgets() {
  for (const auto& [replica, states] : std::exchange(forgets_, {})) {
    const auto session = sessions_.find(replica);
    for (std::span rest = states; !rest.empty() && session != sessions_.end();) {
      const std::span part = rest.first(std::min(rest.size(), max_listed_ids));
      tell(session->second.peer,
           {.kind = Trailer::Kind::forget, .ids = {part.begin(), part.end()}});
      rest = rest.subspan(part.size());
    }
  }
}

void Leader::start_compaction(Id conversation) {
  const auto found = histories_.find(conversation);
  if (found == histories_.end()) return;
  // A queue of its own, so that a slow one holds up no other.
  CallbackQueue().post(weakly([conversation, history = found->second,
                               as_of = fresh_starts_](Leader& self) {
    std::vector<KeptInput> inputs;
    try {
      inputs.push_back(
          compacted(*history.compact, history.inputs, self.copier_, self.max_message_bytes_));
    } catch (...) {
      self.log_failed_compaction();
    }
    Lock lock(self.mutex_);
    self.transact(lock, [&] {
      const auto kept = self.histories_.find(conversation);
      if (kept == self.histories_.end() || as_of != self.fresh_starts_) return;
      if (!inputs.empty())
        kept->second.unmerged = std::exchange(kept->second.inputs, std::move(inputs));
      self.dispatcher_.on_compacted(conversation, kept->second.inputs.size(), kept->second.bytes());
    });
  }));
}

void Leader::log_failed_compaction() noexcept {
  try {
    manager_.log(LogLevel::error,
                 "compact failed, so the steps are replayed one by one: " + describe_thrown());
  } catch (const std::bad_alloc&) {
    return;
  }
}

bool Leader::run(const Action& action) {
  Pending& request = requests_.at(action.request);
  const Action::Run& plan = action.run;
  const TimePoint now = Clock::now();
  ModelStatus& totals = dispatcher_.totals().of(request.options.model);
  if (!std::exchange(request.has_left, true)) {
    add_to(totals.queue_microseconds, now - request.submitted_at);
  }
  if (plan.replaying && plan.step == 0) ++totals.replays;

  const KeptInput* const replayed =
      plan.replaying ? &histories_.at(request.conversation).inputs.at(plan.step) : nullptr;
  const Message& message = replayed != nullptr ? replayed->message : request.message;
  const Trailer trailer{
      .kind = Trailer::Kind::run,
      .id = action.id,
      .ids = action.route,
      .run = {action.request, plan.attempt, plan.state, plan.step, plan.replaying, plan.unbatched,
              plan.allowed, request.deadline == never ? Duration::max() : request.deadline - now,
              replayed != nullptr ? replayed->params : request.options.params, request.delivered}};
  Work<void> sent =
      send(sessions_.at(action.replica).peer, trailer, message, request.options.stream);
  if (sent.done()) return on_sent(action.replica, action.id, sent.wait());
  if (plan.replaying) {
    // Not among the request's sends, which end with it: a replay outlasts a step that is withdrawn.
    follow(sent, action.replica, action.id, nullptr);
    return true;
  }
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

void Leader::follow(Work<void>& sent, Id replica, Id attempt, std::shared_ptr<PendingResult> held) {
  detail::wake_on_done(sent, weakly([replica, attempt, held = std::move(held)](
                                        Leader& self, const Result<void>& result) {
                         if (result) return;
                         Lock lock(self.mutex_);
                         self.transact(lock, [&] { self.on_sent(replica, attempt, result); });
                       }));
}

void Leader::follow_sends(Pending& request) {
  for (Send& each : request.sends) {
    if (each.has_callback) continue;
    follow(each.work, each.replica, each.attempt,
           request.options.borrow ? request.answer : nullptr);
    each.has_callback = true;
  }
}

bool Leader::on_sent(Id replica, Id attempt, const Result<void>& result) {
  // A loss comes through the inbox.
  if (result || is_loss(result.error()) || result.error().code == Errc::cancelled) return true;
  end(dispatcher_.on_report(replica, attempt, Outcome::refused), result.error());
  return false;
}

void Leader::recount_histories() noexcept {
  for (auto next = histories_.begin(); next != histories_.end();) {
    const auto each = next++;
    History& history = each->second;
    // No handler has been seen to take the merged input.
    if (!history.unmerged.empty()) history.inputs = std::exchange(history.unmerged, {});
    if (!dispatcher_.recount_inputs(each->first, history.inputs.size(), history.bytes())) {
      discarded_.insert(histories_.extract(each));
    }
  }
}

void Leader::start_over() noexcept {
  ++fresh_starts_;
  dispatcher_.start_over();
  stale_sessions_.merge(sessions_);
  sessions_.clear();
  ids_.clear();
  forgets_.clear();
  recount_histories();
  try {
    for (auto next = requests_.begin(); next != requests_.end();) {
      const auto& [id, request] = *next++;
      const bool can_repeat = request.options.retry && request.conversation == 0 &&
                              !(request.outputs && request.has_output);
      can_repeat ? dispatch(id, request) : end(id, out_of_memory_error());
    }
  } catch (const std::exception&) {
    dispatcher_.start_over();
    while (!requests_.empty()) end(requests_.begin()->first, out_of_memory_error());
  }
  // Makes the thread that reads the inbox call `act` soon.
  next_trim_ = Clock::now() + std::chrono::milliseconds(1);
  if (blocked_until_) next_.cancel();
}

void Leader::end(Id id, Result<Message> result) noexcept {
  auto entry = requests_.extract(id);
  if (entry.empty()) return;
  Pending& request = entry.mapped();
  count_ending(request, result);
  if (request.outputs) {
    request.outputs->end(result ? Result<void>() : std::move(result).error());
  } else {
    request.answer->result = std::move(result);
  }
  if (request.sleeping) --sleeping_requests_;
  ended_.insert(std::move(entry));
  wake_reader_of(id);
}

void Leader::count_ending(const Pending& request, const Result<Message>& result) noexcept {
  try {
    const std::string outcome(result ? "ok" : to_string(result.error().code));
    ++dispatcher_.totals().of(request.options.model).requests[outcome];
  } catch (const std::bad_alloc&) {
    return;
  }
}

void Leader::end_all() noexcept {
  closed_ = true;
  readiness_as_of_.reset();
  while (!requests_.empty()) end(requests_.begin()->first, closed_error());
  wake_pump_.notify_one();
}

// Outside the lock, since a tensor's deleter may block.
void Leader::release_ended(Lock& lock) noexcept {
  std::map<Id, Pending> ended = std::exchange(ended_, {});
  const std::map<Id, History> discarded = std::exchange(discarded_, {});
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
