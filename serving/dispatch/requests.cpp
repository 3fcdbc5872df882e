// A request's way from the backlog into attempts and back, until it ends.
#include "dispatch/requests.hpp"

#include <algorithm>

namespace manyworld::serving {
namespace {

Action failure_of(Id request, Error error) {
  return {.kind = Action::Kind::fail, .request = request, .error = std::move(error)};
}

Error earlier_step_error() {
  return {.code = Errc::cancelled,
          .cause = "an earlier step of the conversation failed or was cancelled"};
}

/// Empty if the request may be sent again.
std::string why_not_retried(const OpenRequest& request) {
  if (!request.retry) return "the request was not to be retried: ";
  if (request.outputs == 0 || request.can_resume()) return {};
  return request.resumable ? "the generation cannot resume, since its outputs have passed "
                             "max_delivered_bytes: "
                           : "the generation cannot resume, since its replica is not resumable: ";
}

}  // namespace

OpenRequest* Requests::find(Id id) noexcept {
  const auto found = requests_.find(id);
  return found != requests_.end() ? &found->second : nullptr;
}

std::pair<TimePoint, Id> Requests::next_deadline() const noexcept {
  return deadlines_.empty() ? std::pair{never, Id{0}} : *deadlines_.begin();
}

bool Requests::has_room(const std::string& model) const {
  std::size_t waiting = 0;
  if (fleet_.models().contains(model)) {
    if (const auto found = counts_.find(model); found != counts_.end()) {
      waiting = found->second.limited;
    }
  } else {
    for (const auto& [name, counts] : counts_) {
      if (!fleet_.models().contains(name)) waiting += counts.limited;
    }
  }
  return waiting < settings_.max_queued;
}

std::optional<Error> Requests::refusal(const OpenRequest& request,
                                       const Conversations::Entry* conversation) const {
  if (conversation != nullptr && !conversation->lost.empty()) {
    return Error{.code = Errc::conversation_lost, .cause = conversation->lost};
  }
  if (conversation != nullptr && conversation->has_gap) return earlier_step_error();
  if (request.max_unread != 0 && generations_ >= settings_.max_generations) {
    return Error{.code = Errc::queue_full,
                 .cause = "max_generations (" + std::to_string(settings_.max_generations) +
                          ") generations are unfinished already"};
  }
  if (!request.limited || has_room(request.model)) return {};
  const std::string obstacle = fleet_.obstacle(request.model);
  return Error{.code = Errc::queue_full,
               .cause = "max_queued (" + std::to_string(settings_.max_queued) +
                        ") requests wait for a replica already; " +
                        (obstacle.empty() ? "use wait_for_room" : obstacle)};
}

void Requests::submit(Id id, Submission submission) {
  OpenRequest request{std::move(submission)};
  request.timeout = std::max(request.timeout, settings_.handler_timeout);
  Conversations::Entry* const conversation = conversations_.find(request.conversation);
  request.limited =
      conversation == nullptr || conversation->inputs == 0 || !conversation->steps.empty();
  if (std::optional<Error> error = refusal(request, conversation)) {
    if (conversation != nullptr) conversation->has_gap = !conversation->steps.empty();
    return actions_.push_back(failure_of(id, std::move(*error)));
  }
  OpenRequest& added = requests_.emplace(id, std::move(request)).first->second;
  Counts& counts = counts_[added.model];
  ++counts.waiting;
  counts.limited += added.limited ? 1 : 0;
  generations_ += added.max_unread != 0 ? 1 : 0;
  if (added.deadline != never) deadlines_.emplace(added.deadline, id);
  if (conversation != nullptr) conversations_.add_step(*conversation, id);
  enqueue(id, added);
}

void Requests::enqueue(Id id, OpenRequest& request) {
  if (request.conversation != 0) return review(request.conversation);
  Needs needs;
  if (request.outputs != 0) needs.version = request.version;
  request.place = backlog_.add(id, request.model, std::move(needs));
}

Id Requests::dequeue(Id id, OpenRequest& request) noexcept {
  return request.place ? backlog_.remove(id, *std::exchange(request.place, {})) : 0;
}

void Requests::review(Id conversation) {
  Conversations::Entry* const entry = conversations_.find(conversation);
  if (entry == nullptr) return;
  if (!entry->steps.empty() && at(entry->steps.front()).attempt != 0) return;
  conversations_.check_route(*entry);
  if (!entry->lost.empty()) {
    for (const Id step : std::exchange(entry->steps, {})) {
      forget(step);
      actions_.push_back(failure_of(step, {.code = Errc::conversation_lost, .cause = entry->lost}));
    }
  }
  if (entry->steps.empty()) return conversations_.rest(*entry);

  const Id id = entry->steps.front();
  OpenRequest& step = at(id);
  dequeue(id, step);
  if (conversations_.awaits_compaction(*entry)) return;
  Needs needs{entry->route};
  if (entry->route.empty()) needs = {.room = true, .version = entry->version};
  step.place = backlog_.add(id, step.model, std::move(needs));
}

void Requests::set_attempt(OpenRequest& request, Id attempt) {
  Counts& counts = counts_.at(request.model);
  const auto move = [](bool out, std::size_t& count) { out ? --count : ++count; };
  move(attempt != 0, counts.waiting);
  if (request.limited) move(attempt != 0, counts.limited);
  move(attempt == 0, counts.in_flight);
  request.attempt = attempt;
}

Id Requests::start(Id id, RouteIds route) {
  OpenRequest& request = at(id);
  const Id next = dequeue(id, request);
  Action::Run run{.attempt = request.tries, .unbatched = request.unbatched};
  if (Conversations::Entry* const conversation = conversations_.find(request.conversation)) {
    if (conversation->route.empty()) conversations_.pin(*conversation, route);
    run.state = conversation->state;
    run.step = conversation->seen;
    run.replaying = conversation->seen < conversation->inputs;
  }
  if (request.max_unread != 0) {
    // At least one, so that no `allow` is needed before the last stage is known to have it.
    run.allowed = std::max(request.read + request.max_unread, request.outputs + 1);
    request.allowed = run.allowed;
  }
  // One that has met trouble stays where the rules for it have put it.
  const bool movable = request.conversation == 0 && request.tries == 1;
  const bool probes =
      std::ranges::any_of(route, [&](Id each) { return fleet_.at(each).health.stepped_out(); });
  const Id attempt =
      attempts_.add({id, route, request.timeout, run.replaying, movable, probes}).first;
  set_attempt(request, attempt);
  for (std::size_t stage = 0; stage < route.size(); ++stage) {
    if ((request.suspect & stage_bit(stage)) != 0) fleet_.at(route[stage]).reserved_for = attempt;
  }
  const Id first = route.front();
  actions_.push_back({Action::Kind::run, first, attempt, id, std::move(route), {}, run});
  return next;
}

bool Requests::succeed(Id id, bool replaying) {
  OpenRequest& request = at(id);
  abandon(request);
  Conversations::Entry* const conversation = conversations_.find(request.conversation);
  if (conversation == nullptr) {
    forget(id);
    return true;
  }
  if (replaying) {
    ++conversation->seen;
  } else {
    conversations_.record(*conversation, request.bytes);
  }
  if (!replaying || request.withdrawn) {
    conversation->steps.pop_front();
    forget(id);
  }
  review(conversation->id);
  return !replaying;
}

bool Requests::is_replaying(const OpenRequest& request) {
  return request.attempt != 0 && attempts_.find(request.attempt)->second.replaying;
}

void Requests::withdraw(Id id) {
  OpenRequest* const request = find(id);
  if (request == nullptr || request->withdrawn) return;
  if (!is_replaying(*request)) return cancel(id);
  request->withdrawn = true;
  deadlines_.erase({request->deadline, id});
  fail_behind(*conversations_.find(request->conversation), id);
}

void Requests::cancel(Id id, Errc failure) {
  OpenRequest* const request = find(id);
  if (request == nullptr) return;
  Conversations::Entry* const conversation = conversations_.find(request->conversation);
  const bool was_sent = request->attempt != 0;
  const bool was_replaying = is_replaying(*request);
  abandon(*request);
  if (conversation == nullptr) return forget(id);

  if (was_sent) conversations_.unpin(*conversation, "a step failed or was cancelled");
  if (was_replaying) {
    conversations_.on_replay_failed(*conversation,
                                    failure == Errc::timeout || failure == Errc::too_many_attempts);
  }
  if (!request->withdrawn) fail_behind(*conversation, id);
  conversation->steps.remove(id);
  forget(id);
  review(conversation->id);
}

void Requests::fail_behind(Conversations::Entry& conversation, Id step) {
  std::list<Id>& steps = conversation.steps;
  for (auto behind = std::next(std::ranges::find(steps, step)); behind != steps.end();
       behind = steps.erase(behind)) {
    forget(*behind);
    actions_.push_back(failure_of(*behind, earlier_step_error()));
  }
}

void Requests::fail(Id id, Error error) {
  OpenRequest& request = at(id);
  if (is_replaying(request)) error.cause = std::string(in_a_replay) + error.cause;
  if (!request.withdrawn) actions_.push_back(failure_of(id, error));
  cancel(id, error.code);
}

bool Requests::retry_unmerged(Id id) {
  OpenRequest& request = at(id);
  Conversations::Entry* const conversation = conversations_.find(request.conversation);
  if (!is_replaying(request) || !conversation->unmerged || request.withdrawn) return false;
  abandon(request);
  conversations_.unpin(*conversation, {});
  conversations_.on_replay_failed(*conversation, /*costly=*/false);
  review(conversation->id);
  return true;
}

bool Requests::retry(Id id, Error error) {
  OpenRequest& request = at(id);
  if (const std::string why = why_not_retried(request); !why.empty() && !request.withdrawn) {
    error.cause = why + error.cause;
    fail(id, std::move(error));
    return false;
  }
  abandon(request);
  ++request.tries;
  if (Conversations::Entry* const conversation = conversations_.find(request.conversation)) {
    conversations_.unpin(*conversation, "a step was cut off (" + error.cause + ")");
  }
  request.withdrawn ? cancel(id) : enqueue(id, request);
  return requests_.contains(id);
}

void Requests::take_back(Id id) {
  OpenRequest& request = at(id);
  abandon(request);
  enqueue(id, request);
}

void Requests::abandon(OpenRequest& request) {
  if (request.attempt == 0) return;
  Attempts::Entry& entry = *attempts_.find(request.attempt);
  Attempt& attempt = entry.second;
  attempts_.set_held_back(entry, false);
  for (std::size_t stage = 0; stage < attempt.route.size(); ++stage) {
    if (!attempt.is_open(stage)) continue;
    actions_.push_back({Action::Kind::drop, attempt.route[stage], entry.first});
  }
  attempt.request = 0;
  set_attempt(request, 0);
}

void Requests::forget(Id id) {
  OpenRequest& request = at(id);
  dequeue(id, request);
  deadlines_.erase({request.deadline, id});
  generations_ -= request.max_unread != 0 ? 1 : 0;
  const auto counts = counts_.find(request.model);
  counts->second.limited -= request.limited ? 1 : 0;
  if (--counts->second.waiting + counts->second.in_flight == 0) counts_.erase(counts);
  requests_.erase(id);
}

void Requests::clear() noexcept {
  requests_.clear();
  backlog_.clear();
  deadlines_.clear();
  counts_.clear();
  generations_ = 0;
}

}  // namespace manyworld::serving
