// The rules for routing, retrying, isolating, draining and evicting.
#include "dispatcher.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

namespace manyworld::serving {
namespace {

using Do = Dispatcher::Action::Kind;

constexpr std::uint64_t bit(std::size_t stage) { return std::uint64_t{1} << stage; }

/// A roll call is a `drop` of an attempt that does not exist: its number with this bit.
constexpr Id roll_call_mark = bit(63);

}  // namespace

bool Dispatcher::Attempt::is_open(std::size_t stage) const noexcept {
  return stage < route.size() && (open & bit(stage)) != 0;
}

bool Dispatcher::Attempt::depends_on(Id replica, std::size_t stage) const noexcept {
  return request != 0 && route[stage] == replica && (is_open(stage) || is_open(stage + 1));
}

void Dispatcher::submit(Id request, TimePoint deadline, bool retry, Duration timeout) {
  if (!has_room()) {
    return fail(request, {.code = Errc::queue_full,
                          .cause = "max_queued (" + std::to_string(settings_.max_queued) +
                                   ") requests wait for a replica already; use wait_for_room"});
  }
  requests_[request] = {deadline, retry, std::max(timeout, settings_.handler_timeout)};
  queue_.insert(request);
  if (deadline != never) deadlines_.emplace(deadline, request);
  alarm_ = std::min(alarm_, deadline);
}

void Dispatcher::cancel(Id request) {
  const auto found = requests_.find(request);
  if (found == requests_.end()) return;
  if (const Id attempt = found->second.attempt) abandon(attempt, attempts_.at(attempt));
  forget_request(request);
}

bool Dispatcher::on_ready(Id replica, std::size_t stage) {
  if (replica == 0 || stage >= stages_.size() || replicas_.contains(replica)) return false;
  replicas_[replica] = {.stage = stage, .answered = roll_call_};
  stages_[stage].replicas.insert(replica);
  for (const auto& [id, other] : replicas_) {
    if (other.stage + 1 == stage) actions_.push_back({Do::link, id, replica});
    if (other.stage == stage + 1) actions_.push_back({Do::link, replica, id});
  }
  return true;
}

void Dispatcher::on_draining(Id replica) {
  if (!replicas_.contains(replica)) return;
  replicas_.at(replica).draining = true;
  draining_.insert(replica);
}

void Dispatcher::on_lost(Id replica, const Error& cause) {
  if (replicas_.contains(replica)) lose(replica, cause, 0);
}

void Dispatcher::lose(Id replica, const Error& cause, Id culprit) {
  ++replicas_lost_;
  const std::size_t stage = replicas_.at(replica).stage;
  // Recover all attempts before closing any hop. Otherwise the last one would seem to have been
  // alone on the replica, and be blamed for its death.
  for (auto& [id, attempt] : attempts_) {
    if (attempt.depends_on(replica, stage)) recover(id, attempt, stage, cause, culprit);
  }
  for (auto& [id, attempt] : attempts_) {
    if (attempt.route[stage] == replica) close_hop(attempt, stage);
  }
  std::erase_if(attempts_, [](const auto& each) { return each.second.open == 0; });
  forget_replica(replica);
}

void Dispatcher::on_linked(Id from, Id to) {
  if (!replicas_.contains(from) || !replicas_.contains(to)) return;
  Replica& sender = replicas_.at(from);
  if (sender.stage + 1 == replicas_.at(to).stage) sender.links.insert(to);
}

void Dispatcher::on_unlinked(Id from, Id to, const Error& cause) {
  if (!replicas_.contains(from) || replicas_.at(from).links.erase(to) == 0) return;
  // A broken link is often the first sign that the receiver has died, so it counts as a loss for
  // these attempts.
  const std::size_t stage = replicas_.at(to).stage;
  for (auto& [id, attempt] : attempts_) {
    const bool crosses = attempt.route[stage - 1] == from && attempt.route[stage] == to;
    if (crosses && attempt.request != 0 && attempt.is_open(stage))
      recover(id, attempt, stage, cause);
  }
}

void Dispatcher::on_started(Id replica, Id attempt) {
  if (replicas_.contains(replica)) replicas_.at(replica).started = attempt;
}

Id Dispatcher::on_report(Id replica, Id attempt, Outcome outcome) {
  if (!replicas_.contains(replica)) return 0;
  Replica& reporter = replicas_.at(replica);
  if ((attempt & roll_call_mark) != 0) reporter.answered = attempt & ~roll_call_mark;
  const auto found = attempts_.find(attempt);
  if (found == attempts_.end()) return 0;
  Attempt& reported = found->second;
  if (reported.route[reporter.stage] != replica || !reported.is_open(reporter.stage)) return 0;

  // If this replica has run the attempt, the earlier stages have finished it, even if their reports
  // have not arrived.
  const std::size_t first = outcome == Outcome::dropped ? reporter.stage : 0;
  for (std::size_t stage = first; stage <= reporter.stage; ++stage) {
    if (!reported.is_open(stage)) continue;
    if (stage != reporter.stage || outcome == Outcome::passed || outcome == Outcome::answered) {
      count_success(reported.route[stage]);
    }
    close_hop(reported, stage);
  }
  Id ended = 0;
  if (outcome != Outcome::passed && outcome != Outcome::dropped) {
    ended = abandon(attempt, reported);
  } else if (reported.request != 0 && (outcome == Outcome::dropped || reported.open == 0)) {
    // Only a faulty replica says this of an attempt that is still wanted.
    fail(abandon(attempt, reported),
         {.code = Errc::internal, .cause = "a replica gave the request up without an answer"});
  }
  if (reported.open == 0) attempts_.erase(found);

  if (outcome == Outcome::failed) {
    // The request was used to probe a replica that is known to be broken, so it is retried and its
    // caller sees no error.
    if (ended != 0 && is_out(reporter) && requests_.at(ended).retry &&
        !std::exchange(requests_.at(ended).was_probe, true)) {
      requeue(std::exchange(ended, 0));
    }
    count_failure(replica);
  }
  forget_request(ended);
  return ended;
}

void Dispatcher::count_success(Id replica) {
  Replica& counted = replicas_.at(replica);
  ++counted.served;
  ++stages_[counted.stage].served;
  if (counted.health.failing()) failing_.erase(replica);
  counted.health.on_success();
}

void Dispatcher::count_failure(Id replica) {
  Replica& counted = replicas_.at(replica);
  ++counted.failed;
  ++handler_failures_;
  if (counted.health.on_failure(stages_[counted.stage].served)) {
    for (const Id id : failing_) {
      if (Replica& other = replicas_.at(id); other.stage == counted.stage) other.health.excuse();
    }
  }
  if (counted.health.failing()) failing_.insert(replica);
}

void Dispatcher::clear() noexcept {
  replicas_.clear();
  for (Stage& stage : stages_) stage.replicas.clear();
  requests_.clear();
  queue_.clear();
  deadlines_.clear();
  attempts_.clear();
  progressed_.clear();
  draining_.clear();
  failing_.clear();
  actions_.clear();
}

void Dispatcher::take_actions(TimePoint now, std::vector<Action>& actions) {
  const auto restart_clocks = [&] {
    for (const Id id : progressed_) {
      if (const auto found = replicas_.find(id); found != replicas_.end()) {
        found->second.progressed_at = clock_.elapsed();
      }
    }
    progressed_.clear();
  };
  clock_.advance(now);
  restart_clocks();
  if (now >= alarm_) {
    expire_requests(now);
    alarm_ = deadlines_.empty() ? never : deadlines_.begin()->first;
    // Last stage first: a stuck replica also holds up those that send to it, and they are innocent.
    for (std::size_t stage = stages_.size(); stage-- > 0;) {
      for (const Id id : std::set(stages_[stage].replicas)) evict_if_overdue(id);
      restart_clocks();
    }
  }
  dismiss_drained();
  if (std::exchange(roll_call_due_, false)) call_roll();
  start_queued(now);
  restart_clocks();
  if (!attempts_.empty()) alarm_ = std::min(alarm_, clock_.next_tick());
  actions.clear();
  actions.swap(actions_);
}

template <class Usable>
std::vector<Id> Dispatcher::find_route(const Usable& usable) const {
  std::vector<Id> route;
  std::set<Id> dead_ends;
  while (route.size() < stages_.size()) {
    const std::set<Id>& choices =
        route.empty() ? stages_[0].replicas : replicas_.at(route.back()).links;
    Id best = 0;
    std::pair<std::size_t, Id> least;
    for (const Id id : choices) {
      const Replica& replica = replicas_.at(id);
      if (replica.draining || !usable(replica) || dead_ends.contains(id)) continue;
      // Among equals, the one that has waited longest.
      const std::pair rank{replica.load, replica.last_attempt};
      if (best == 0 || rank < least) std::tie(best, least) = std::pair{id, rank};
    }
    if (best != 0) {
      route.push_back(best);
    } else if (route.empty()) {
      break;
    } else {
      dead_ends.insert(route.back());
      route.pop_back();
    }
  }
  return route;
}

// Replicas often die together, with their machine, and the news comes one by one. Without this, a
// request could use up its attempts on replicas that were dead before it got to them.
void Dispatcher::call_roll() {
  for (const auto& [id, replica] : replicas_) {
    actions_.push_back({Do::drop, id, roll_call_ | roll_call_mark});
  }
}

bool Dispatcher::has_sound_replica(std::size_t stage) const {
  const auto usable = [&](const Replica& replica) {
    return replica.stage != stage || !replica.health.failing();
  };
  return !find_route(usable).empty();
}

bool Dispatcher::is_out(const Replica& replica) const {
  return replica.health.broken() && has_sound_replica(replica.stage);
}

// Requests start strictly in order. So while one waits for an idle replica to run alone on, no
// later one keeps the replicas busy.
void Dispatcher::start_queued(TimePoint now) {
  Stages with_failing = 0;
  for (const Id id : failing_) {
    Replica& replica = replicas_.at(id);
    replica.health.start_pause(now);
    with_failing |= bit(replica.stage);
    if (!queue_.empty() && replica.health.next_probe() > now) {
      alarm_ = std::min(alarm_, replica.health.next_probe());
    }
  }
  // The stages whose failing replicas get only probes.
  Stages probed = 0;
  for (std::size_t stage = 0; with_failing != 0 && stage < stages_.size(); ++stage) {
    if ((with_failing & bit(stage)) != 0 && has_sound_replica(stage)) probed |= bit(stage);
  }

  while (!queue_.empty()) {
    const Request& next = requests_.at(*queue_.begin());
    std::vector<Id> route = find_route([&](const Replica& replica) {
      if (replica.answered < next.roll_call) return false;
      if ((probed & bit(replica.stage)) != 0 && replica.health.failing()) {
        return replica.load == 0 && replica.health.next_probe() <= now && !next.was_probe;
      }
      if ((next.suspect & bit(replica.stage)) != 0) return replica.load == 0;
      return !replica.reserved && replica.holding < settings_.max_in_flight;
    });
    if (route.empty()) return;
    start(queue_.extract(queue_.begin()).value(), std::move(route));
  }
}

void Dispatcher::start(Id request, std::vector<Id> route) {
  Request& started = requests_.at(request);
  started.attempt = ++last_attempt_;
  Attempt& attempt = attempts_[started.attempt] = {request, route, started.handler_timeout};
  for (const Id id : route) {
    Replica& replica = replicas_.at(id);
    attempt.open |= bit(replica.stage);
    ++replica.load;
    replica.reserved = (started.suspect & bit(replica.stage)) != 0;
    replica.last_attempt = started.attempt;
  }
  const Id first = route.front();
  if (replicas_.at(first).holding++ == 0) progressed_.push_back(first);
  actions_.push_back({Do::run, first, started.attempt, request, std::move(route)});
}

void Dispatcher::close_hop(Attempt& attempt, std::size_t stage) {
  if (!attempt.is_open(stage)) return;
  attempt.open &= ~bit(stage);
  Replica& replica = replicas_.at(attempt.route[stage]);
  --replica.load;
  replica.reserved = false;
  if (stage == 0 || !attempt.is_open(stage - 1)) --replica.holding;
  progressed_.push_back(attempt.route[stage]);
  if (!attempt.is_open(stage + 1)) return;
  const Id next = attempt.route[stage + 1];
  if (replicas_.at(next).holding++ == 0) progressed_.push_back(next);
}

Id Dispatcher::abandon(Id id, Attempt& attempt) {
  if (attempt.request == 0) return 0;
  for (std::size_t stage = 0; stage < attempt.route.size(); ++stage) {
    if (attempt.is_open(stage)) actions_.push_back({Do::drop, attempt.route[stage], id});
  }
  return std::exchange(attempt.request, 0);
}

void Dispatcher::recover(Id id, Attempt& attempt, std::size_t stage, const Error& cause,
                         Id culprit) {
  const Id wanted = abandon(id, attempt);
  Request& request = requests_.at(wanted);
  const auto give_up = [&](Errc code, const std::string& why) {
    Error error = cause;
    error.code = code;
    error.cause = why + cause.cause;
    fail(wanted, std::move(error));
  };
  if (!request.retry) return give_up(Errc::peer_lost, "the request was not to be retried: ");

  if (id == culprit) return give_up(Errc::timeout, "the request overran, and is not retried: ");

  // The request is suspect even if the previous stage has not reported sending it, since that
  // report can arrive after the news of the death.
  if (culprit == 0 && attempt.is_open(stage)) {
    request.suspect |= bit(stage);
    const bool alone = replicas_.at(attempt.route[stage]).load == 1;
    if (++request.losses >= settings_.max_attempts && alone) {
      return give_up(Errc::too_many_attempts,
                     "the request met " + std::to_string(request.losses) +
                         " losses and may be their cause; the last, at stage " +
                         std::to_string(stage) + ": ");
    }
    if (request.losses + 1 >= settings_.max_attempts) {
      request.roll_call = ++roll_call_;
      roll_call_due_ = true;
    }
  }
  requeue(wanted);
}

void Dispatcher::requeue(Id request) {
  requests_.at(request).attempt = 0;
  queue_.insert(request);
  ++retries_;
}

void Dispatcher::fail(Id request, Error error) {
  forget_request(request);
  actions_.push_back({.kind = Do::fail, .request = request, .error = std::move(error)});
}

void Dispatcher::forget_request(Id request) {
  const auto entry = requests_.extract(request);
  if (entry.empty()) return;
  queue_.erase(request);
  deadlines_.erase({entry.mapped().deadline, request});
}

void Dispatcher::forget_replica(Id id) {
  const std::size_t stage = replicas_.extract(id).mapped().stage;
  stages_[stage].replicas.erase(id);
  draining_.erase(id);
  failing_.erase(id);
  std::erase_if(actions_, [&](const Action& action) {
    return action.replica == id || (action.kind == Do::link && action.id == id);
  });
  if (stage == 0) return;
  for (const Id sender : stages_[stage - 1].replicas) {
    replicas_.at(sender).links.erase(id);
    actions_.push_back({Do::unlink, sender, id});
  }
}

void Dispatcher::expire_requests(TimePoint now) {
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    const Id request = deadlines_.begin()->second;
    std::string state = queue_.contains(request) ? obstacle() : "a replica still had it";
    if (state.empty()) state = "it was queued, with all replicas busy";
    cancel(request);
    fail(request, {.code = Errc::timeout, .cause = "the request timed out: " + state});
  }
}

Id Dispatcher::running_on(Id id) const {
  const Replica& replica = replicas_.at(id);
  const auto is_there = [&](const auto& each) {
    return each.second.route[replica.stage] == id && each.second.is_open(replica.stage);
  };
  const auto found = replica.stage == 0 ? std::ranges::find_if(attempts_, is_there)
                                        : attempts_.find(replica.started);
  return found != attempts_.end() && is_there(*found) ? found->first : 0;
}

void Dispatcher::evict_if_overdue(Id id) {
  const Replica& replica = replicas_.at(id);
  const Duration quiet = clock_.elapsed() - replica.progressed_at;
  if (replica.holding == 0 || (replica.stage == 0 && quiet < settings_.handler_timeout)) return;
  const Id running = running_on(id);
  const Duration limit =
      running != 0 ? attempts_.at(running).handler_timeout : settings_.handler_timeout;

  // Replicas that send to this one may be blocked by it, so their timeouts start again.
  if (replica.stage != 0 && (quiet >= limit || limit > settings_.handler_timeout)) {
    const std::size_t previous = replica.stage - 1;
    for (const auto& [number, attempt] : attempts_) {
      if (attempt.route[replica.stage] == id && attempt.is_open(previous)) {
        progressed_.push_back(attempt.route[previous]);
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
  actions_.push_back({.kind = Do::evict, .replica = id, .error = cause});
}

void Dispatcher::dismiss_drained() {
  for (const Id id : std::set(draining_)) {
    const Replica& replica = replicas_.at(id);
    const auto needs_it = [&](const auto& each) {
      return each.second.depends_on(id, replica.stage);
    };
    if (replica.load != 0 || std::ranges::any_of(attempts_, needs_it)) continue;
    forget_replica(id);
    actions_.push_back({Do::dismiss, id});
  }
}

std::uint64_t Dispatcher::hops_finished() const noexcept {
  std::uint64_t total = handler_failures_;
  for (const Stage& stage : stages_) total += stage.served;
  return total;
}

std::string Dispatcher::obstacle() const {
  if (!find_route([](const Replica&) { return true; }).empty()) return {};
  for (std::size_t stage = 0; stage < stages_.size(); ++stage) {
    if (std::ranges::all_of(stages_[stage].replicas,
                            [&](Id id) { return draining_.contains(id); })) {
      return stages_.size() == 1 ? "there is no replica"
                                 : "stage " + std::to_string(stage) + " has no replica";
    }
  }
  return "the replicas of some stage cannot reach those of the next; see advertise_address";
}

}  // namespace manyworld::serving
