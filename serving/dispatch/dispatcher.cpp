// The rules for reports, retries, suspects, drains and evictions.
#include "dispatch/dispatcher.hpp"

#include <algorithm>
#include <utility>

#include "distribution.hpp"

namespace manyworld::serving {
namespace {

/// A roll call is a `drop` of an attempt that does not exist: its number with this bit.
constexpr Id roll_call_mark = Id{1} << 63U;

/// A reader that has taken nothing for this long no longer keeps its generation on a draining
/// replica.
constexpr Duration stalled_reader = std::chrono::seconds(1);

Error reworded(Error error, Errc code, const std::string& prefix) {
  error.code = code;
  error.cause = prefix + error.cause;
  return error;
}

}  // namespace

void Dispatcher::submit(Id request, Submission submission) {
  alarm_ = std::min(alarm_, submission.deadline);
  requests_.submit(request, std::move(submission));
}

void Dispatcher::open(Id conversation, ConversationSettings settings) {
  conversations_.open(conversation, std::move(settings));
}

void Dispatcher::close(Id conversation) {
  Conversations::Entry* const entry = conversations_.find(conversation);
  if (entry == nullptr) return;
  entry->closed = true;
  conversations_.rest(*entry);
}

void Dispatcher::on_compacted(Id conversation, std::size_t inputs, std::size_t bytes) {
  Conversations::Entry* const entry = conversations_.find(conversation);
  if (entry == nullptr) return;
  entry->compacting = false;
  if (inputs != entry->inputs) entry->unmerged.emplace(entry->inputs, entry->input_bytes);
  entry->inputs = inputs;
  entry->input_bytes = bytes;
  requests_.review(conversation);
}

bool Dispatcher::on_ready(Id replica, const ReplicaTraits& traits) {
  KnownReplica* const added = fleet_.add(replica, traits);
  if (added == nullptr) return false;
  added->answered = roll_call_;
  totals_.add(traits.model);
  ++fleet_changes_;
  for (const auto& [id, other] : fleet_.replicas()) {
    if (Fleet::precedes(other, *added)) actions_.push_back({Action::Kind::link, id, replica});
    if (Fleet::precedes(*added, other)) actions_.push_back({Action::Kind::link, replica, id});
  }
  return true;
}

void Dispatcher::on_draining(Id replica) {
  KnownReplica* const known = fleet_.find(replica);
  if (known == nullptr) return;
  known->draining = true;
  draining_.insert(replica);
  ++fleet_changes_;
  review_conversations(*known);
}

void Dispatcher::review_conversations(const KnownReplica& replica) {
  for (const Id id : std::vector(replica.conversations.begin(), replica.conversations.end())) {
    requests_.review(id);
  }
}

void Dispatcher::on_lost(Id replica, const Error& cause) {
  if (fleet_.find(replica) != nullptr) lose(replica, cause, {});
}

void Dispatcher::lose(Id replica, const Error& cause,
                      const std::optional<std::vector<Id>>& overran) {
  const KnownReplica& lost = fleet_.at(replica);
  const std::size_t stage = lost.stage;
  ++totals_.of(lost.model).stages[stage].replicas_lost;
  // Recover all attempts before closing any hop. Otherwise the last one would seem to have been
  // alone on the replica, and be blamed for its death.
  for (Entry& entry : attempts_) {
    if (entry.second.depends_on(replica, stage)) recover(entry, stage, cause, overran);
  }
  for (Entry& entry : attempts_) {
    if (entry.second.route[stage] == replica) attempts_.close_hop(entry, stage);
  }
  attempts_.erase_closed();
  forget_replica(replica);
}

void Dispatcher::forget_replica(Id id) {
  const std::unordered_set<Id> conversations = std::move(fleet_.at(id).conversations);
  std::erase_if(actions_, [&](const Action& action) {
    return action.replica == id || (action.kind == Action::Kind::link && action.id == id);
  });
  for (const Id sender : fleet_.remove(id)) actions_.push_back({Action::Kind::unlink, sender, id});
  draining_.erase(id);
  ++fleet_changes_;
  for (const Id conversation : conversations) requests_.review(conversation);
}

void Dispatcher::on_linked(Id from, Id to) {
  KnownReplica* const sender = fleet_.find(from);
  const KnownReplica* const receiver = fleet_.find(to);
  if (sender == nullptr || receiver == nullptr || !Fleet::precedes(*sender, *receiver)) return;
  sender->links.insert(to);
  ++fleet_changes_;
}

void Dispatcher::on_unlinked(Id from, Id to, const Error& cause) {
  KnownReplica* const sender = fleet_.find(from);
  if (sender == nullptr || sender->links.erase(to) == 0) return;
  ++fleet_changes_;
  // A broken link is often the first sign that the receiver has died, so it counts as a loss for
  // these attempts.
  const std::size_t stage = sender->stage;
  for (Entry& entry : attempts_) {
    const Attempt& attempt = entry.second;
    const bool crosses = attempt.route[stage] == from && attempt.route[stage + 1] == to;
    if (crosses && attempt.request != 0 && attempt.is_leaving(stage)) {
      recover(entry, stage + 1, cause);
    }
  }
  review_conversations(*sender);
}

void Dispatcher::reach(Entry& entry, std::size_t stage) {
  Attempt& attempt = entry.second;
  for (std::size_t earlier = 0; earlier < stage; ++earlier) {
    if (!attempt.is_open(earlier)) continue;
    count_success(fleet_.at(attempt.route[earlier]));
    attempts_.note_progress(attempt.route[earlier]);
    attempts_.close_hop(entry, earlier);
  }
  if (attempt.reached < stage) attempt.begun = false;
  attempt.reached = std::max(attempt.reached, stage);
}

void Dispatcher::end_hop(Entry& entry, std::size_t stage) {
  attempts_.note_progress(entry.second.route[stage]);
  attempts_.close_hop(entry, stage);
}

void Dispatcher::on_started(Id replica, Id attempt) {
  Entry* const entry = attempts_.find_open(attempt, replica);
  if (entry == nullptr) return;
  KnownReplica& known = fleet_.at(replica);
  reach(*entry, known.stage);
  entry->second.begun = true;
  attempts_.note_progress(*entry);
  if (known.parallel == 1) known.running.assign(1, attempt);
  // Its previous call has ended, though one that has only made a generator is not reported.
  if (!known.concurrent) attempts_.note_progress(replica);
}

void Dispatcher::on_busy(Id replica, std::vector<Id> attempts, bool excused) {
  KnownReplica* const known = fleet_.find(replica);
  if (known == nullptr) return;
  // This is how a stage 0, which does not say what it starts, shows that a call has ended.
  if (!attempts.empty() && !std::ranges::is_permutation(attempts, known->running)) {
    attempts_.note_progress(replica);
  }
  known->busy_elsewhere = attempts.empty();
  known->running = std::move(attempts);
  if (!known->busy_elsewhere || !excused) return;
  attempts_.note_progress(replica);
  // So are those that send to it, which it may be blocking.
  for (const auto& [id, attempt] : attempts_) {
    const std::size_t stage = known->stage;
    if (stage != 0 && attempt.route[stage] == replica && attempt.is_open(stage - 1)) {
      attempts_.note_progress(attempt.route[stage - 1]);
    }
  }
}

void Dispatcher::on_timing(Id replica, Duration handler_time, std::size_t batch_size,
                           bool succeeded) {
  KnownReplica* const known = fleet_.find(replica);
  if (known == nullptr || batch_size == 0) return;
  HandlerTotals& totals = totals_.of(known->model).stages[known->stage].handlers;
  add_to(totals.batch_size, batch_size);
  add_to(totals.handler_microseconds, handler_time);
  // A replica that fails at once must not look fast.
  if (succeeded) known->pace.add(handler_time, clock_.elapsed());
}

Id Dispatcher::on_output(Id replica, Id attempt, std::uint64_t index, std::size_t bytes) {
  Entry* const entry = attempts_.find_open(attempt, replica);
  if (entry == nullptr) return 0;
  OpenRequest* const request = requests_.find(entry->second.request);
  KnownReplica& known = fleet_.at(replica);
  // After an output that could not be sent, the later ones must not close the gap.
  if (request == nullptr || known.stage + 1 != settings_.stages || index != request->outputs ||
      index >= request->allowed) {
    return 0;
  }
  reach(*entry, known.stage);
  entry->second.begun = true;
  attempts_.note_progress(*entry);
  attempts_.note_progress(replica);
  if (known.reserved_for == attempt) known.reserved_for = 0;
  if (known.health.failing()) ++fleet_changes_;
  known.health.on_success();

  if (request->outputs++ == 0) {
    request->version = known.version;
    request->resumable = known.resumable;
  }
  request->delivered_bytes += bytes;
  request->losses = request->unhealthy_replicas = 0;
  request->suspect = request->roll_call = 0;
  allow_outputs(*entry, *request);
  return entry->second.request;
}

void Dispatcher::on_read(Id request) {
  OpenRequest* const open = requests_.find(request);
  if (open == nullptr) return;
  ++open->read;
  Entry* const entry = attempts_.find(open->attempt);
  if (entry == nullptr || !entry->second.begun || entry->second.reached + 1 != settings_.stages) {
    return;
  }
  if (entry->second.held_back) attempts_.note_progress(*entry);
  allow_outputs(*entry, *open);
}

void Dispatcher::allow_outputs(Entry& entry, OpenRequest& request) {
  // Half a window at a time, to spare messages.
  const std::uint64_t allowed = request.read + request.max_unread;
  if (allowed >= request.allowed + (request.max_unread + 1) / 2) {
    request.allowed = allowed;
    actions_.push_back({.kind = Action::Kind::allow,
                        .replica = entry.second.route.back(),
                        .id = entry.first,
                        .count = allowed});
  }
  attempts_.set_held_back(entry, request.outputs == request.allowed);
}

bool Dispatcher::keeps_outputs(Id request) {
  const OpenRequest* const open = requests_.find(request);
  return open != nullptr && open->retry && open->can_resume();
}

Id Dispatcher::on_report(Id replica, Id attempt, Outcome outcome, std::uint64_t outputs) {
  KnownReplica* const reporter = fleet_.find(replica);
  if (reporter != nullptr && (attempt & roll_call_mark) != 0) {
    reporter->answered = attempt & ~roll_call_mark;
  }
  Entry* const entry = attempts_.find_open(attempt, replica);
  if (entry == nullptr) return 0;
  Id id = entry->second.request;
  OpenRequest* const request = requests_.find(id);
  if (outcome == Outcome::answered && request != nullptr && outputs != request->outputs) return 0;

  if (outcome != Outcome::dropped) reach(*entry, reporter->stage);
  if (outcome == Outcome::passed || outcome == Outcome::answered) count_success(*reporter);
  end_hop(*entry, reporter->stage);

  if (request == nullptr) {
    // Nobody wants it any more.
  } else if (outcome == Outcome::answered) {
    if (!requests_.succeed(id, entry->second.replaying)) id = 0;
  } else if (outcome == Outcome::passed && entry->second.open != 0) {
    id = 0;
  } else if (outcome == Outcome::passed || outcome == Outcome::dropped) {
    // Only a faulty replica says this of an attempt that is still wanted.
    requests_.fail(std::exchange(id, 0), {.code = Errc::internal,
                                          .cause = "a replica gave the request up with no answer"});
  } else if (outcome == Outcome::failed && request->retry && request->outputs == 0 &&
             fleet_.is_out(*reporter) && !std::exchange(request->was_probe, true)) {
    // The request was used to probe a replica that is known to be broken, so its caller sees no
    // error.
    retry(std::exchange(id, 0), {.code = Errc::handler_failed, .cause = "its replica is broken"});
  } else {
    const Id failed = request->withdrawn ? std::exchange(id, 0) : id;
    if (requests_.retry_unmerged(failed)) {
      id = 0;
    } else {
      requests_.cancel(failed);
    }
  }
  if (outcome == Outcome::failed) count_failure(*reporter);
  attempts_.erase_if_closed(*entry);
  return id;
}

void Dispatcher::on_unhealthy(Id replica, Id attempt, const Error& cause) {
  Entry* const entry = attempts_.find_open(attempt, replica);
  if (entry == nullptr) return;
  KnownReplica& reporter = fleet_.at(replica);
  reach(*entry, reporter.stage);
  end_hop(*entry, reporter.stage);
  ++reporter.failed;
  ++totals_.of(reporter.model).stages[reporter.stage].handlers.failed;
  // The requests that it already held say nothing new, so they do not lengthen its pause.
  if (!reporter.health.stepped_out() || entry->second.probes) reporter.health.step_out();
  ++fleet_changes_;

  const Id id = entry->second.request;
  if (OpenRequest* const request = requests_.find(id)) {
    request->was_probe = true;
    if (++request->unhealthy_replicas < settings_.max_attempts) {
      retry(id, reworded(cause, request->outputs != 0 ? Errc::peer_lost : cause.code, ""));
    } else {
      requests_.fail(id,
                     reworded(cause, cause.code, "each replica that it reached was unhealthy: "));
    }
  }
  attempts_.erase_if_closed(*entry);
  review_conversations(reporter);
}

void Dispatcher::on_batch_failed(Id replica, Id attempt, const Error& cause) {
  Entry* const entry = attempts_.find_open(attempt, replica);
  if (entry == nullptr) return;
  const std::size_t stage = fleet_.at(replica).stage;
  reach(*entry, stage);
  end_hop(*entry, stage);
  if (OpenRequest* const request = requests_.find(entry->second.request)) {
    request->unbatched = true;
    retry(entry->second.request, reworded(cause, cause.code, "its batch failed: "));
  }
  attempts_.erase_if_closed(*entry);
}

RouteIds Dispatcher::on_recalled(Id replica, Id attempt) {
  Entry* const entry = attempts_.find_open(attempt, replica);
  if (entry == nullptr) return {};
  Attempt& recalled = entry->second;
  const KnownReplica& from = fleet_.at(replica);
  reach(*entry, from.stage);
  if (recalled.request != 0 && from.stage != 0) {
    if (const RouteIds rest = placement_.route_instead_of(from, clock_.elapsed()); !rest.empty()) {
      attempts_.reroute(*entry, rest);
      return recalled.route;
    }
    // It goes back to where it was.
    fleet_.at(replica).recalling = 0;
    return recalled.route;
  }
  // The later stages of one that is wanted have not heard of it, and never will.
  const std::size_t end = recalled.request != 0 ? settings_.stages : from.stage + 1;
  for (std::size_t stage = end; stage-- > from.stage;) attempts_.close_hop(*entry, stage);
  if (recalled.request != 0) requests_.take_back(recalled.request);
  attempts_.erase_if_closed(*entry);
  return {};
}

void Dispatcher::on_recall_refused(Id replica, Id attempt) {
  KnownReplica* const known = fleet_.find(replica);
  if (known != nullptr && known->recalling == attempt) known->recalling = 0;
}

void Dispatcher::count_success(KnownReplica& replica) {
  ++replica.served;
  ++replica.group->served;
  ++totals_.of(replica.model).stages[replica.stage].handlers.served;
  if (replica.health.failing()) ++fleet_changes_;
  replica.health.on_success();
}

void Dispatcher::count_failure(KnownReplica& replica) {
  ++replica.failed;
  ++totals_.of(replica.model).stages[replica.stage].handlers.failed;
  if (!replica.health.on_failure(replica.group->served)) return;
  for (const Id id : replica.group->replicas) {
    if (Health& other = fleet_.at(id).health; other.failing()) other.excuse();
  }
}

void Dispatcher::retry(Id request, Error error) {
  if (!requests_.retry(request, std::move(error))) return;
  const OpenRequest& retried = requests_.at(request);
  ++totals_.of(retried.model).retries;
  if (retried.outputs != 0) resuming_[request].reset();
}

void Dispatcher::recover(Entry& entry, std::size_t stage, const Error& cause,
                         const std::optional<std::vector<Id>>& overran) {
  const Attempt& attempt = entry.second;
  const Id id = attempt.request;
  OpenRequest& request = requests_.at(id);
  const bool was_running = overran && std::ranges::count(*overran, entry.first) != 0;
  if (request.retry && was_running && overran->size() == 1) {
    return requests_.fail(
        id, reworded(cause, Errc::timeout, "the request overran, and is not retried: "));
  }

  // The request is suspect even if the previous stage has not reported sending it, since that
  // report can arrive after the news of the death.
  if (request.retry && (!overran || was_running) && attempt.is_open(stage) && !attempt.held_back) {
    const KnownReplica& replica = fleet_.at(attempt.route[stage]);
    if (++request.losses >= settings_.max_attempts && replica.active() == 1) {
      return requests_.fail(id, reworded(cause, Errc::too_many_attempts,
                                         "the request met " + std::to_string(request.losses) +
                                             " losses and may be their cause; the last, at stage " +
                                             std::to_string(stage) + ": "));
    }
    const bool next_may_be_last = request.losses + 1 >= settings_.max_attempts;
    if (next_may_be_last) {
      request.roll_call = ++roll_call_;
      roll_call_due_ = true;
    }
    // To give each of many conversations or generations a replica to itself would stall them all,
    // so one loss is not enough for that.
    const bool shares =
        replica.parallel > 1 || request.conversation != 0 || request.max_unread != 0;
    if (!shares || next_may_be_last || request.losses > 1) request.suspect |= stage_bit(stage);
    request.unbatched |= was_running;
  }
  retry(id, reworded(cause, Errc::peer_lost, ""));
}

bool Dispatcher::recount_inputs(Id conversation, std::size_t inputs, std::size_t bytes) noexcept {
  Conversations::Entry* const entry = conversations_.find(conversation);
  if (entry == nullptr || !entry->lost.empty()) return false;
  entry->inputs = inputs;
  entry->input_bytes = bytes;
  return true;
}

void Dispatcher::start_over() noexcept {
  requests_.clear();
  conversations_.start_over();
  attempts_.clear();
  fleet_.clear();
  draining_.clear();
  resuming_.clear();
  actions_.clear();
  ++fleet_changes_;
}

void Dispatcher::take_actions(TimePoint now, std::vector<Action>& actions) {
  clock_.advance(now);
  attempts_.restart_clocks(clock_.elapsed());
  if (now >= alarm_) {
    expire_requests(now);
    expire_attempts();
    alarm_ = requests_.next_deadline().first;
    // Last stage first: a stuck replica also holds up those that send to it, and they are innocent.
    std::vector<std::pair<std::size_t, Id>> by_stage;
    for (const auto& [id, replica] : fleet_.replicas()) by_stage.emplace_back(replica.stage, id);
    std::ranges::sort(by_stage, std::greater());
    for (const auto& [stage, id] : by_stage) {
      attempts_.restart_clocks(clock_.elapsed());
      evict_if_overdue(id);
    }
  }
  alarm_ = std::min(alarm_, conversations_.expire_idle(now));
  dismiss_drained();
  // Replicas often die together, with their machine, and the news comes one by one. Without a roll
  // call, a request could use up its attempts on replicas that were dead before it got to them.
  if (std::exchange(roll_call_due_, false)) {
    for (const auto& [id, replica] : fleet_.replicas()) {
      actions_.push_back({Action::Kind::drop, id, roll_call_ | roll_call_mark});
    }
  }
  alarm_ = std::min(alarm_, placement_.start_waiting(now, clock_.elapsed()));
  expire_resumptions(now);
  attempts_.restart_clocks(clock_.elapsed());
  placement_.recall_stuck(clock_.elapsed());
  if (!attempts_.empty()) alarm_ = std::min(alarm_, clock_.next_tick());
  actions.clear();
  actions.swap(actions_);
}

void Dispatcher::expire_requests(TimePoint now) {
  for (auto due = requests_.next_deadline(); due.first <= now; due = requests_.next_deadline()) {
    const OpenRequest& request = requests_.at(due.second);
    std::string state =
        request.attempt != 0 ? "a replica still had it" : fleet_.obstacle(request.model);
    if (state.empty() && !request.place) state = "it waited for an earlier step, or for compact";
    if (state.empty()) state = "it was queued, with all replicas busy";
    const Conversations::Entry* const conversation = conversations_.find(request.conversation);
    if (conversation != nullptr && !conversation->route.empty() &&
        conversation->seen < conversation->inputs) {
      state = "its conversation was being replayed; the next step goes on from there";
    }
    actions_.push_back(
        {.kind = Action::Kind::fail,
         .request = due.second,
         .error = {.code = Errc::timeout, .cause = "the request timed out: " + state}});
    requests_.withdraw(due.second);
  }
}

void Dispatcher::expire_attempts() {
  for (auto& [id, attempt] : attempts_) {
    if (attempt.request == 0 || !attempt.begun || !attempt.is_open(attempt.reached)) continue;
    const Duration quiet = clock_.elapsed() - attempt.progressed_at;
    const KnownReplica& replica = fleet_.at(attempt.route[attempt.reached]);
    if (attempt.held_back) {
      if (quiet < settings_.idle_timeout) continue;
      requests_.fail(attempt.request,
                     {.code = Errc::timeout,
                      .cause = "nobody read the generation's outputs for idle_timeout (" +
                               in_milliseconds(settings_.idle_timeout) + ")"});
    } else if (replica.concurrent && quiet >= attempt.handler_timeout &&
               clock_.elapsed() - replica.progressed_at < settings_.handler_timeout / 2) {
      // Its replica serves others. One that does not is evicted, and its requests go elsewhere.
      requests_.fail(attempt.request,
                     {.code = Errc::timeout,
                      .cause = "the request overran handler_timeout (" +
                               in_milliseconds(attempt.handler_timeout) + "), and is not retried"});
    }
  }
}

bool Dispatcher::resumes(const KnownReplica& replica, const std::string& version) const noexcept {
  return replica.version == version && (replica.resumable || replica.stage + 1 != settings_.stages);
}

void Dispatcher::expire_resumptions(TimePoint now) {
  for (auto next = resuming_.begin(); next != resuming_.end();) {
    auto& [id, due] = *next;
    const OpenRequest* const request = requests_.find(id);
    if (request == nullptr || request->attempt != 0) {
      next = resuming_.erase(next);
      continue;
    }
    const auto can_resume = [&](const KnownReplica& replica) {
      return resumes(replica, request->version);
    };
    // Those that have stepped out count too, since this request cannot probe them.
    if (due && now >= *due && !fleet_.has_route(request->model, can_resume) &&
        fleet_.has_route(request->model, [](const KnownReplica&) { return true; })) {
      requests_.fail(id, {.code = Errc::peer_lost,
                          .cause = "the generation lost its replica, and no resumable one has "
                                   "its version, \"" +
                                   request->version + '"'});
    }
    if (!due || now >= *due) due = after(now, settings_.version_patience);
    alarm_ = std::min(alarm_, *due);
    ++next;
  }
}

std::optional<std::vector<Id>> Dispatcher::running_on(Id id) {
  const KnownReplica& replica = fleet_.at(id);
  std::vector<Id> running;
  if (replica.busy_elsewhere) return running;
  if (replica.concurrent) {
    for (const auto& [number, attempt] : attempts_) {
      const bool begun = attempt.begun && attempt.reached == replica.stage && !attempt.held_back;
      if (begun && attempt.is_open_on(id, replica.stage)) running.push_back(number);
    }
    return running;
  }
  for (const Id attempt : replica.running) {
    const Entry* const entry = attempts_.find_open(attempt, id);
    if (entry != nullptr && !entry->second.held_back) running.push_back(attempt);
  }
  if (!running.empty()) return running;
  if (replica.stage != 0 || replica.parallel != 1) return {};
  // Stage 0 begins them in order.
  for (const auto& [number, attempt] : attempts_) {
    if (attempt.is_open_on(id, 0) && !attempt.held_back) return std::vector{number};
  }
  return {};
}

void Dispatcher::evict_if_overdue(Id id) {
  const KnownReplica& replica = fleet_.at(id);
  const Duration quiet = clock_.elapsed() - replica.progressed_at;
  if (replica.holding == 0 || (replica.stage == 0 && quiet < settings_.handler_timeout)) return;
  const std::optional<std::vector<Id>> running = running_on(id);
  Duration limit = settings_.handler_timeout;
  for (const Id attempt : running.value_or(std::vector<Id>())) {
    limit = std::max(limit, attempts_.find(attempt)->second.handler_timeout);
  }

  // Replicas that send to this one may be blocked by it, so their timeouts start again.
  if (replica.stage != 0 && (quiet >= limit || limit > settings_.handler_timeout)) {
    const std::size_t previous = replica.stage - 1;
    for (const auto& [number, attempt] : attempts_) {
      if (attempt.route[replica.stage] == id && attempt.is_open(previous)) {
        attempts_.note_progress(attempt.route[previous]);
      }
    }
  }
  if (quiet < limit) return;
  const char* const extension =
      limit > settings_.handler_timeout ? ", as extended by the request's timeout" : "";
  const Error cause{.code = Errc::peer_lost,
                    .cause = "a replica finished no request within handler_timeout (" +
                             in_milliseconds(limit) + extension + ")"};
  lose(id, cause, running);
  actions_.push_back({.kind = Action::Kind::evict, .replica = id, .error = cause});
}

void Dispatcher::move_held_back(Id replica) {
  const KnownReplica& leaving = fleet_.at(replica);
  // One at a time, and only if it can start at once. While it waited, its version might go.
  const auto is_free = [&](const KnownReplica& other) {
    return resumes(other, leaving.version) && !other.health.failing() && other.reserved_for == 0 &&
           other.holding < settings_.max_in_flight;
  };
  if (leaving.held_back == 0 || requests_.backlog().has(leaving.model) ||
      !fleet_.has_route(leaving.model, is_free)) {
    return;
  }
  for (const auto& [id, attempt] : attempts_) {
    if (attempt.held_back && attempt.route.back() == replica && keeps_outputs(attempt.request) &&
        clock_.elapsed() - attempt.progressed_at >= stalled_reader) {
      return retry(attempt.request, {.code = Errc::peer_lost, .cause = "its replica drains"});
    }
  }
}

void Dispatcher::dismiss_drained() {
  for (const Id id : std::set(draining_)) {
    move_held_back(id);
    const KnownReplica& replica = fleet_.at(id);
    const auto needs_it = [&](const Entry& each) {
      return each.second.depends_on(id, replica.stage);
    };
    if (replica.load != 0 || !replica.conversations.empty() ||
        std::any_of(attempts_.begin(), attempts_.end(), needs_it)) {
      continue;
    }
    forget_replica(id);
    actions_.push_back({Action::Kind::dismiss, id});
  }
}

bool Dispatcher::is_empty() const noexcept {
  return requests_.empty() && attempts_.empty() && conversations_.empty() && draining_.empty() &&
         resuming_.empty();
}

bool Dispatcher::has_room() const {
  const auto has_room_for = [&](const auto& model) { return requests_.has_room(model.first); };
  return fleet_.models().empty() ? requests_.has_room("")
                                 : std::ranges::all_of(fleet_.models(), has_room_for);
}

}  // namespace manyworld::serving
