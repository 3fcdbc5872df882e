// The rules for which replicas may take a request now.
#include "dispatch/placement.hpp"

#include <algorithm>
#include <functional>

namespace manyworld::serving {
namespace {

/// A recall costs a few messages, so it must gain more than this.
constexpr Duration least_gain = std::chrono::milliseconds(1);

bool has_room_for_conversation(const KnownReplica& replica) {
  return replica.conversations.size() < replica.max_conversations;
}

}  // namespace

TimePoint Placement::start_waiting(TimePoint now, Duration awake) {
  TimePoint alarm = never;
  for (const auto& [model, groups] : fleet_.models()) {
    Pass pass{groups, now, awake};
    heads_.clear();
    requests_.backlog().append_heads(model, heads_);
    const TimePoint next_probe = prepare_probes(pass);
    if (!heads_.empty()) alarm = std::min(alarm, next_probe);

    // The oldest first, whichever queue it is in.
    std::ranges::make_heap(heads_, std::greater());
    while (!heads_.empty()) {
      std::ranges::pop_heap(heads_, std::greater());
      heads_.back() = try_to_start(heads_.back(), pass);
      if (heads_.back() == 0) {
        heads_.pop_back();
      } else {
        std::ranges::push_heap(heads_, std::greater());
      }
    }
  }
  return alarm;
}

TimePoint Placement::prepare_probes(Pass& pass) {
  TimePoint next = never;
  for (const StageGroup& group : pass.groups) {
    for (const Id id : group.replicas) {
      KnownReplica& replica = fleet_.at(id);
      if (!replica.health.failing()) continue;
      replica.health.start_pause(pass.now);
      if (replica.health.next_probe() > pass.now) {
        next = std::min(next, replica.health.next_probe());
      }
      if (fleet_.has_sound_peer(replica)) pass.probed |= stage_bit(replica.stage);
    }
  }
  return next;
}

Id Placement::try_to_start(Id id, Pass& pass) {
  OpenRequest& request = requests_.at(id);
  RouteIds route = choose_route(request, pass, /*ignore_load=*/false);
  if (!route.empty()) {
    for (const Id replica : route) {
      StageGroup& group = *fleet_.at(replica).group;
      if (std::exchange(group.warm, replica) != replica) group.warm_since = pass.awake;
    }
    return requests_.start(id, std::move(route));
  }

  if (request.suspect != 0) {
    for (const Id replica : choose_route(request, pass, /*ignore_load=*/true)) {
      if ((request.suspect & stage_bit(fleet_.at(replica).stage)) != 0)
        pass.claimed.insert(replica);
    }
  } else if (is_at_conversation_limit(request)) {
    const std::set<Id>& queue = request.place->queue->second;
    const Id next = queue.size() > 1 ? *std::next(queue.begin()) : 0;
    requests_.fail(
        id, {.code = Errc::queue_full,
             .cause = "too many conversations: the replicas of " + describe_model(request.model) +
                      " have max_conversations each; close some, or add replicas"});
    return next;
  }
  return 0;
}

// Only a conversation that has never had a route is refused. One that has to move waits.
bool Placement::is_at_conversation_limit(const OpenRequest& request) const {
  const Needs& needs = request.place->needs();
  return needs.room && !needs.version &&
         !fleet_.has_route(request.model, has_room_for_conversation) &&
         fleet_.obstacle(request.model).empty();
}

RouteIds Placement::choose_route(const OpenRequest& request, const Pass& pass,
                                 bool ignore_load) const {
  const Needs& needs = request.place->needs();
  const auto is_free = [&](Id id) { return ignore_load || can_take(id, request, pass); };
  if (!needs.route.empty()) {
    const bool ready =
        fleet_.is_connected(needs.route) && std::ranges::all_of(needs.route, is_free);
    return ready ? needs.route : RouteIds();
  }

  const auto fits = [&](const KnownReplica& replica) {
    if (needs.room) return has_room_for_conversation(replica);
    return !needs.version || replica.resumable || replica.stage + 1 != settings_.stages;
  };
  const auto keeps_version = [&](const KnownReplica& replica) {
    return replica.version == needs.version && fits(replica) && !replica.health.failing();
  };
  const bool any_version =
      !needs.version || (needs.room && !fleet_.has_route(request.model, keeps_version));

  const auto is_usable = [&](Id id, const KnownReplica& replica) {
    if (!fits(replica) || !(any_version || replica.version == needs.version)) return false;
    // A request that needs its version may have no choice but a failing replica.
    const bool has_sound_peer = (pass.probed & stage_bit(replica.stage)) != 0;
    if (replica.health.stepped_out() || (has_sound_peer && replica.health.failing())) {
      const bool spared = request.was_probe && has_sound_peer && any_version;
      if (spared || replica.active() != 0 || replica.health.next_probe() > pass.now) return false;
    }
    return is_free(id);
  };
  return fleet_.find_route(pass.groups[0], {pass.awake, needs.room}, is_usable);
}

bool Placement::can_take(Id id, const OpenRequest& request, const Pass& pass) const {
  const KnownReplica& replica = fleet_.at(id);
  if (replica.answered < request.roll_call || pass.claimed.contains(id)) return false;
  if ((request.suspect & stage_bit(replica.stage)) != 0) return replica.active() == 0;
  // With twice as many as it runs, its next batch is there when the last one ends.
  const std::size_t capacity =
      std::max(settings_.max_in_flight, replica.parallel > 1 ? 2 * replica.parallel : 0);
  return replica.reserved_for == 0 && replica.holding < capacity;
}

RouteIds Placement::route_instead_of(const KnownReplica& from, Duration awake) const {
  return fleet_.find_route(*from.group, {awake}, [&](Id, const KnownReplica& replica) {
    return (from.stage == 0 || replica.version == from.version) && !replica.health.failing() &&
           replica.reserved_for == 0;
  });
}

void Placement::recall_stuck(Duration awake) {
  for (const auto& [id, busy] : fleet_.replicas()) {
    if (busy.holding <= busy.parallel || busy.recalling != 0) continue;
    // The first that waits there is done after the rest of the running one, and its own time.
    const Duration done_there = busy.overdue(awake) + busy.pace.typical(awake) * 3 / 2;
    if (done_there <= least_gain) continue;
    const RouteIds instead = route_instead_of(busy, awake);
    if (instead.empty()) continue;
    const KnownReplica& idle = fleet_.at(instead.front());
    if (idle.active() != 0 || idle.pace.typical(awake) + least_gain >= done_there) continue;

    const Stages here = stage_bit(busy.stage);
    std::size_t ahead = 0;
    for (auto& [number, attempt] : attempts_) {
      if (attempt.route[busy.stage] != id || (attempt.holding() & here) == 0) continue;
      // Stage 0 begins them in order. Later stages say which they have begun.
      if (busy.stage == 0 && ahead++ < busy.parallel) continue;
      const bool begun = attempt.begun && attempt.reached == busy.stage;
      if (begun || !attempt.movable || attempt.request == 0 || (attempt.recalled & here) != 0) {
        continue;
      }
      attempt.recalled |= here;
      fleet_.at(id).recalling = number;
      actions_.push_back({Action::Kind::recall, id, number});
      break;
    }
  }
}

}  // namespace manyworld::serving
