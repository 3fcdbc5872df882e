// Reports go into the Dispatcher, and its actions go out to the simulated replicas.
#include "serving/simulation/leader.hpp"

#include <numeric>

#include "serving/simulation/replica.hpp"

namespace manyworld::serving::sim {
namespace {

using Outcome = Dispatcher::Outcome;

Error error_of(Errc code) { return {.code = code, .cause = "simulated"}; }

}  // namespace

void SimulatedLeader::submit(Id request, RequestRecord record, Caller caller) {
  const Submission submission = record.submission;
  scene_.trace("submit", request, "conversation", submission.conversation, "length", record.length,
               "retry", submission.retry, "nature", static_cast<int>(record.nature));
  record.runs.resize(scene_.plan.settings.stages);
  scene_.requests[request] = std::move(record);
  Pending added{std::move(caller), std::to_string(request) + ','};
  added.last_read_at = scene_.now();
  // A step that was refused leaves a gap for as long as an earlier one is unfinished.
  added.behind_failure = submission.conversation != 0 && scene_.plan.tight;
  pending_[request] = std::move(added);
  dispatcher_.submit(request, submission);
  act();
}

void SimulatedLeader::cancel(Id request) {
  if (!pending_.contains(request)) return;
  pending_[request].behind_failure = true;
  end(request, error_of(Errc::cancelled));
  dispatcher_.cancel(request);
  act();
}

void SimulatedLeader::read(Id request) {
  const auto found = pending_.find(request);
  if (found == pending_.end()) return;
  scene_.trace("read", request);
  ++found->second.read;
  found->second.last_read_at = scene_.now();
  dispatcher_.on_read(request);
  act();
}

Id SimulatedLeader::open(const ConversationSettings& settings) {
  const Id id = next_id();
  scene_.trace("open", id, "replay", settings.replay, "limit", settings.max_replay_bytes);
  scene_.conversations[id] = {.settings = settings, .fragile = !settings.replay};
  if (settings.replay) histories_[id];
  dispatcher_.open(id, settings);
  act();
  return id;
}

void SimulatedLeader::close(Id conversation) {
  scene_.trace("close", conversation);
  dispatcher_.close(conversation);
  act();
}

void SimulatedLeader::on_lost(Id replica) {
  if (sessions_.erase(replica) == 0) return;
  scene_.trace("leader loses", replica);
  ++tally_["replicas lost"];
  note_loss(replica);
  dispatcher_.on_lost(replica, error_of(Errc::peer_lost));
  act();
}

void SimulatedLeader::receive(Id replica, const Trailer& trailer, const std::string& text) {
  static constexpr std::array names{"ready",     "linked",       "unlinked", "draining",
                                    "started",   "busy",         "kept",     "output",
                                    "passed",    "result",       "finished", "failed",
                                    "unhealthy", "batch_failed", "recalled", "dropped"};
  if (trailer.kind == Trailer::Kind::ready) {
    require(dispatcher_.on_ready(replica, trailer.traits), "a new replica is accepted");
    sessions_.insert(replica);
  } else if (sessions_.contains(replica)) {
    const auto kind =
        static_cast<std::size_t>(trailer.kind) - static_cast<std::size_t>(Trailer::Kind::ready);
    scene_.trace("from", replica, names.at(kind), trailer.id, trailer.number, text);
    receive_report(replica, trailer, text);
  }
  act();
}

void SimulatedLeader::receive_report(Id replica, const Trailer& trailer, const std::string& text) {
  using Told = Trailer::Kind;
  const Id id = trailer.id;
  const bool succeeded = trailer.kind >= Told::passed && trailer.kind <= Told::finished;
  dispatcher_.on_timing(replica, trailer.timing.handler_time, trailer.timing.batch_size, succeeded);
  switch (trailer.kind) {
    case Told::linked:
      return dispatcher_.on_linked(replica, id);
    case Told::unlinked:
      if (sessions_.contains(id)) note_loss(id);
      return dispatcher_.on_unlinked(replica, id, error_of(Errc::peer_lost));
    case Told::draining:
      return dispatcher_.on_draining(replica);
    case Told::started:
      return dispatcher_.on_started(replica, id);
    case Told::busy:
      return dispatcher_.on_busy(replica, trailer.ids, trailer.number != 0);
    case Told::kept:
      return dispatcher_.on_recall_refused(replica, id);
    case Told::output:
      return receive_output(replica, trailer, text);
    case Told::result:
    case Told::finished:
      return receive_answer(replica, trailer, text);
    case Told::failed:
      if (const Id request = dispatcher_.on_report(replica, id, Outcome::failed)) {
        end(request, error_of(static_cast<Errc>(trailer.number)));
      }
      return;
    case Told::unhealthy:
      return dispatcher_.on_unhealthy(replica, id, error_of(Errc::handler_failed));
    case Told::batch_failed:
      return dispatcher_.on_batch_failed(replica, id, error_of(Errc::handler_failed));
    case Told::recalled:
      return forward_recalled(replica, trailer, text);
    default:
      require(
          dispatcher_.on_report(replica, id, succeeded ? Outcome::passed : Outcome::dropped) == 0,
          "only an answer or a failure ends a request");
  }
}

void SimulatedLeader::receive_output(Id replica, const Trailer& trailer, const std::string& text) {
  const Id id = dispatcher_.on_output(replica, trailer.id, trailer.number, message_bytes);
  if (id == 0) return;
  require(pending_.contains(id), "no output comes after the end");
  Pending& request = pending_[id];
  const ReplicaTraits& maker = scene_.replicas.at(replica)->traits();
  if (request.outputs.empty()) request.maker = maker;
  require(maker.version == request.maker.version, "a generation stays on one version");
  const std::string& last =
      request.outputs.empty() ? request.input : request.outputs.back().metadata;
  require(text.size() == last.size() + 1 && text.starts_with(last),
          "each output continues the one before");
  request.outputs.push_back({.metadata = text});
  // A generation that resumes may make one more.
  const RequestRecord& record = scene_.requests.at(id);
  require(request.outputs.size() - request.read <=
              record.submission.max_unread + static_cast<std::size_t>(record.runs.back() - 1),
          "a reader holds its generator back");
  request.caller.on_output();
}

void SimulatedLeader::receive_answer(Id replica, const Trailer& trailer, const std::string& text) {
  const Id id = dispatcher_.on_report(replica, trailer.id, Outcome::answered, trailer.number);
  if (id == 0) return;
  require(pending_.contains(id), "a request ends only once");
  const RequestRecord& record = scene_.requests.at(id);
  const bool finished = trailer.kind == Trailer::Kind::finished;
  require(pending_[id].outputs.size() == (finished ? record.length : 0), "no output is missing");
  if (!finished) check_answer(id, text);
  const auto history = histories_.find(record.submission.conversation);
  if (history != histories_.end()) history->second.push_back(pending_[id].input);
  end(id, {});
}

void SimulatedLeader::forward_recalled(Id replica, Trailer trailer, const std::string& text) {
  ++tally_["recalls"];
  trailer.ids = dispatcher_.on_recalled(replica, trailer.id);
  if (trailer.ids.empty()) return;
  note_route(trailer.run.request, trailer.ids);
  trailer.kind = Trailer::Kind::run;
  const Id to = trailer.ids[scene_.replicas.at(replica)->traits().stage];
  scene_.trace("forward attempt", trailer.id, "to", to);
  require(sessions_.contains(to), "the leader sends only to replicas that it has");
  scene_.replicas.at(to)->send(to, std::move(trailer), text);
}

void SimulatedLeader::act() {
  dispatcher_.take_actions(scene_.now(), actions_);
  for (const Action& action : actions_) perform(action);
}

void SimulatedLeader::perform(const Action& action) {
  using Do = Action::Kind;
  require(action.replica == 0 || sessions_.contains(action.replica) || action.kind == Do::evict,
          "the leader sends only to replicas that it has");
  const auto order = [&](Trailer::Kind kind, const char* name) {
    scene_.trace("to", action.replica, name, action.id, action.count);
    scene_.replicas.at(action.replica)->send(action.replica, {kind, action.id, action.count});
  };
  switch (action.kind) {
    case Do::run:
      return run(action);
    case Do::drop:
      return order(Trailer::Kind::drop, "drop");
    case Do::recall:
      return order(Trailer::Kind::recall, "recall");
    case Do::allow:
      return order(Trailer::Kind::allow, "allow");
    case Do::forget:
      return order(Trailer::Kind::forget, "forget");
    case Do::link:
      require(sessions_.contains(action.id), "a link goes to a replica that the leader has");
      return order(Trailer::Kind::link, "link");
    case Do::unlink:
      return order(Trailer::Kind::unlink, "unlink");
    case Do::dismiss:
      ++tally_["replicas drained"];
      sessions_.erase(action.replica);
      return order(Trailer::Kind::dismiss, "dismiss");
    case Do::evict:
      scene_.trace("evict", action.replica);
      ++tally_["replicas evicted"];
      require(scene_.replicas.at(action.replica)->has_hung(), "only a stuck replica is evicted");
      sessions_.erase(action.replica);
      note_loss(action.replica);
      return scene_.replicas.at(action.replica)->evict(action.replica);
    case Do::fail:
      // The eviction that causes a failure comes after it.
      for (const Action& each : actions_) {
        if (each.kind == Do::evict && sessions_.contains(each.replica)) note_loss(each.replica);
      }
      return end(action.request, action.error);
    case Do::compact:
      return compact(action.id);
    case Do::restore:
      ++tally_["compactions undone"];
      histories_.at(action.id) = unmerged_.at(action.id);
      return;
    case Do::discard:
      unmerged_.erase(action.id);
      histories_.erase(action.id);
      return;
  }
}

void SimulatedLeader::run(const Action& action) {
  require(pending_.contains(action.request), "a request that has ended does not run");
  const Action::Run& plan = action.run;
  const Pending& request = pending_[action.request];
  const Id conversation = scene_.requests.at(action.request).submission.conversation;
  std::string route;
  for (const Id replica : action.route) route += '>' + std::to_string(replica);
  scene_.trace("run", action.request, "as attempt", action.id, route, "state", plan.state, "step",
               plan.step, plan.replaying ? "replaying" : "");
  // A stalled reader's generation is moved off a draining replica as if that were lost.
  if (!request.outputs.empty() && scene_.now() - request.last_read_at >= 1s) {
    const auto& replicas = dispatcher_.fleet().replicas();
    const auto before = replicas.find(request.route.back());
    if (before != replicas.end() && before->second.draining)
      ++scene_.requests.at(action.request).losses;
  }
  note_route(action.request, action.route);
  if (plan.replaying && plan.step == 0) ++tally_["replays"];
  if (!request.outputs.empty()) {
    ++tally_["resumptions"];
    require(dispatcher_.keeps_outputs(action.request), "the outputs to resume from were kept");
  }
  const Trailer trailer{.kind = Trailer::Kind::run,
                        .id = action.id,
                        .ids = action.route,
                        .run = {action.request,
                                plan.attempt,
                                plan.state,
                                plan.step,
                                plan.replaying,
                                plan.unbatched,
                                plan.allowed,
                                Duration::max(),
                                {},
                                request.outputs}};
  scene_.replicas.at(action.replica)
      ->send(action.replica, trailer,
             plan.replaying ? histories_.at(conversation).at(plan.step) : request.input);
}

void SimulatedLeader::compact(Id conversation) {
  const auto found = histories_.find(conversation);
  if (found == histories_.end()) return;
  ++tally_["compactions"];
  scene_.trace("compact", conversation);
  const std::string merged =
      std::accumulate(found->second.begin(), found->second.end(), std::string());
  scene_.in(scene_.random.spread(10us, 100ms), [this, conversation, merged] {
    const auto kept = histories_.find(conversation);
    if (kept == histories_.end()) return;
    // Sometimes `compact` throws.
    if (!scene_.random.one_in(5)) unmerged_[conversation] = std::exchange(kept->second, {merged});
    dispatcher_.on_compacted(conversation, kept->second.size(),
                             kept->second.size() * message_bytes);
    act();
  });
}

void SimulatedLeader::end(Id request, const std::optional<Error>& error) {
  const std::string outcome(error ? to_string(error->code) : "ok");
  scene_.trace("end", request, outcome, error ? error->cause : "");
  require(pending_.contains(request), "a request ends only once");
  if (error && !is_deserved(request, *error)) {
    throw std::runtime_error("an innocent request does not fail: " + outcome + ": " + error->cause);
  }
  ++tally_["requests " + outcome];
  const Id conversation = scene_.requests.at(request).submission.conversation;
  if (error && conversation != 0) {
    scene_.conversations.at(conversation).disturbed = true;
    for (auto later = pending_.upper_bound(request); later != pending_.end(); ++later) {
      const bool follows = scene_.requests.at(later->first).submission.conversation == conversation;
      later->second.behind_failure |= follows;
    }
  }
  if (const Caller caller = pending_.extract(request).mapped().caller; caller.on_end) {
    caller.on_end();
  }
}

void SimulatedLeader::require_empty() {
  require(pending_.empty(), "every request ends");
  require(dispatcher_.is_empty() && histories_.empty(), "the leader's tables are empty in the end");
  for (const auto& [id, replica] : dispatcher_.fleet().replicas()) {
    require(replica.load + replica.holding + replica.held_back == 0 && replica.reserved_for == 0 &&
                replica.recalling == 0 && replica.conversations.empty() && !replica.draining,
            "the leader's counts for each replica return to zero");
    require(scene_.replicas.at(id)->alive(), "the leader knows no replica that is gone");
  }
}

}  // namespace manyworld::serving::sim
