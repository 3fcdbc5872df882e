// Which replica is expected to finish first, and why there is no route.
#include "dispatch/fleet.hpp"

#include <algorithm>

namespace manyworld::serving {
namespace {

using namespace std::chrono_literals;

/// A replica that has just answered is still awake, while another must be woken. For a handler
/// that is this short, that is most of a request's time. So among equals the last one keeps the
/// requests, though only for a moment, so that all of them get their share.
constexpr Duration short_handler = 200us;
constexpr Duration longest_streak = 20ms;

}  // namespace

Duration KnownReplica::overdue(Duration now) const noexcept {
  const Duration quiet = now - progressed_at;
  return holding != 0 && quiet > std::max<Duration>(4 * pace.typical(now), 100ms) ? quiet : 0s;
}

KnownReplica* Fleet::add(Id id, const ReplicaTraits& traits) {
  if (id == 0 || traits.stage >= stages_ || traits.parallel == 0 || replicas_.contains(id)) {
    return nullptr;
  }
  StageGroup& group = models_.try_emplace(traits.model, stages_).first->second[traits.stage];
  group.replicas.insert(id);
  return &replicas_.emplace(id, KnownReplica{traits, &group}).first->second;
}

std::vector<Id> Fleet::remove(Id id) {
  const KnownReplica gone = std::move(replicas_.extract(id).mapped());
  gone.group->replicas.erase(id);
  std::vector<Id> senders;
  for (auto& [other_id, other] : replicas_) {
    if (!precedes(other, gone)) continue;
    other.links.erase(id);
    senders.push_back(other_id);
  }
  const auto is_empty = [](const StageGroup& group) { return group.replicas.empty(); };
  if (std::ranges::all_of(models_.at(gone.model), is_empty)) models_.erase(gone.model);
  return senders;
}

void Fleet::clear() noexcept {
  replicas_.clear();
  models_.clear();
}

KnownReplica* Fleet::find(Id id) noexcept {
  const auto found = replicas_.find(id);
  return found != replicas_.end() ? &found->second : nullptr;
}

bool Fleet::precedes(const KnownReplica& from, const KnownReplica& to) noexcept {
  return from.stage + 1 == to.stage && from.model == to.model && from.version == to.version;
}

bool Fleet::is_connected(const RouteIds& route) const {
  if (!replicas_.contains(route.front())) return false;
  const auto is_cut = [&](Id from, Id to) { return !at(from).links.contains(to); };
  return std::ranges::adjacent_find(route, is_cut) == route.end();
}

Duration Fleet::fastest_of(const std::set<Id>& ids, Duration now) const {
  Duration fastest{};
  for (const Id id : ids) {
    const Duration typical = at(id).pace.typical(now);
    if (typical != 0s && (fastest == 0s || typical < fastest)) fastest = typical;
  }
  return std::max<Duration>(fastest, short_handler);
}

Fleet::Rank Fleet::rank_of(Id id, const KnownReplica& replica, Duration fastest,
                           const Choice& choice) noexcept {
  // Requests differ too, so a replica counts as slower only from twice the time on.
  const Duration typical = replica.pace.typical(choice.now);
  const Duration each = typical < 2 * fastest ? fastest : typical;
  const std::size_t load =
      replica.active() + (choice.for_conversation ? replica.conversations.size() : 0);
  const auto rounds = static_cast<Duration::rep>(load / replica.parallel + 1);
  const bool warm = replica.group->warm == id && typical != 0s && typical < short_handler &&
                    choice.now - replica.group->warm_since < longest_streak;
  // The last: among equals, the one that has waited longest.
  return {rounds * each + replica.overdue(choice.now), load, !warm, replica.last_attempt};
}

bool Fleet::has_sound_peer(const KnownReplica& replica) const {
  return has_route(replica.model, [&](const KnownReplica& other) {
    return other.stage != replica.stage || !other.health.failing();
  });
}

bool Fleet::is_out(const KnownReplica& replica) const {
  return replica.health.stepped_out() || (replica.health.broken() && has_sound_peer(replica));
}

std::string Fleet::obstacle(const std::string& model) const {
  const auto is_in = [](const KnownReplica& replica) { return !replica.health.stepped_out(); };
  if (has_route(model, is_in)) return {};
  const auto found = models_.find(model);
  const bool is_only_model = model.empty() && models_.size() == (found != models_.end() ? 1 : 0);
  const std::string of_model = is_only_model ? "" : " of " + describe_model(model);
  const auto lacking = [&](std::size_t stage) {
    return (stages_ == 1 ? "there is" : "stage " + std::to_string(stage) + " has") +
           std::string(" no replica") + of_model;
  };
  if (found == models_.end()) {
    std::string others;
    for (const auto& [name, groups] : models_) {
      others += (others.empty() ? "; the replicas have " : ", ") + describe_model(name);
    }
    return lacking(0) + others;
  }

  std::map<std::string, std::set<std::size_t>> stages_by_version;
  for (std::size_t stage = 0; stage < stages_; ++stage) {
    bool any = false;
    for (const Id id : found->second[stage].replicas) {
      if (at(id).draining) continue;
      any = true;
      stages_by_version[at(id).version].insert(stage);
    }
    if (!any) return lacking(stage);
  }
  if (has_route(model, [](const KnownReplica&) { return true; })) {
    return "the replicas of some stage" + of_model + " have all said that they are unhealthy";
  }
  const auto is_whole = [&](const auto& each) { return each.second.size() == stages_; };
  if (std::ranges::none_of(stages_by_version, is_whole)) {
    return "no version" + of_model + " has a replica in every stage";
  }
  return "the replicas of some stage" + of_model +
         " cannot reach those of the next: their logs say why; see also advertise_address";
}

std::string Fleet::obstacle() const {
  if (models_.empty()) return obstacle("");
  std::string all;
  for (const auto& [name, groups] : models_) {
    const std::string one = obstacle(name);
    if (one.empty()) return {};
    all += (all.empty() ? "" : "; ") + one;
  }
  return all;
}

}  // namespace manyworld::serving
