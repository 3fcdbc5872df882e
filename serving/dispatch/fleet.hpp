// Fleet: the replicas that a leader knows, and the best route through them.
//
// A replica is linked only to those of the next stage that have its model and its version. A route
// follows links, so it cannot mix either.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <unordered_set>
#include <vector>

#include "common.hpp"
#include "dispatch/health.hpp"
#include "dispatch/pace.hpp"

namespace manyworld::serving {

/// A replica for each stage.
using RouteIds = std::vector<Id>;

/// What the replicas of one stage of one model have in common.
struct StageGroup {
  std::set<Id> replicas{};
  std::uint64_t served = 0;
  /// The replica that got the last request, and since when it has got them all.
  Id warm = 0;
  Duration warm_since{};
};

/// Its times are on the dispatcher's AwakeClock.
struct KnownReplica : ReplicaTraits {
  StageGroup* group = nullptr;
  /// Its open hops. `holding` are those that it could work on: they wait neither for an earlier
  /// stage nor, as `held_back` do, for a reader.
  std::size_t load = 0;
  std::size_t holding = 0;
  std::size_t held_back = 0;
  /// The attempt that may have killed another replica, and has this one to itself.
  Id reserved_for = 0;
  /// The attempt that it has been asked to give back.
  Id recalling = 0;
  bool draining = false;
  /// The replicas of the next stage that it has a session with.
  std::set<Id> links{};
  std::unordered_set<Id> conversations{};
  Duration progressed_at{};
  Id last_attempt = 0;
  /// The attempts that it last said its handler had.
  std::vector<Id> running{};
  /// Since its last progress, it has said that its handler has no attempt of this leader.
  bool busy_elsewhere = false;
  std::uint64_t served = 0;
  std::uint64_t failed = 0;
  Health health{};
  Pace pace{};
  /// The last roll call that it has answered. One that began before it joined counts as answered.
  Id answered = 0;

  [[nodiscard]] std::size_t active() const noexcept { return load - held_back; }
  /// How long it has been at a request that takes far longer than usual, or zero. Such a request
  /// is expected to take as long again.
  [[nodiscard]] Duration overdue(Duration now) const noexcept;
};

class Fleet {
 public:
  using Models = std::map<std::string, std::vector<StageGroup>, std::less<>>;

  explicit Fleet(std::size_t stages) noexcept : stages_(stages) {}

  /// Null if the id is taken or the stage does not exist.
  KnownReplica* add(Id id, const ReplicaTraits& traits);
  /// Returns those that send to it.
  std::vector<Id> remove(Id id);
  void clear() noexcept;

  [[nodiscard]] KnownReplica* find(Id id) noexcept;
  [[nodiscard]] KnownReplica& at(Id id) { return replicas_.at(id); }
  [[nodiscard]] const KnownReplica& at(Id id) const { return replicas_.at(id); }
  [[nodiscard]] const std::map<Id, KnownReplica>& replicas() const noexcept { return replicas_; }
  /// Those that have a replica.
  [[nodiscard]] const Models& models() const noexcept { return models_; }
  [[nodiscard]] static bool precedes(const KnownReplica& from, const KnownReplica& to) noexcept;
  /// Whether each of its replicas is here, and is linked to the next.
  [[nodiscard]] bool is_connected(const RouteIds& route) const;

  struct Choice {
    Duration now{};
    /// The request brings a conversation, so those that a replica has count as its load.
    bool for_conversation = false;
  };

  /// Completes `route`, stage by stage, with the `usable` replicas that are expected to finish
  /// first. It is empty if there is none. It begins with one of `first`, and takes none that
  /// drains.
  template <class Usable>
  [[nodiscard]] RouteIds find_route(const StageGroup& first, const Choice& choice,
                                    const Usable& usable) const {
    RouteIds route;
    std::set<Id> dead_ends;
    std::size_t length = 1;
    while (route.size() < length) {
      const std::set<Id>& choices = route.empty() ? first.replicas : at(route.back()).links;
      const Id best = best_of(choices, choice, [&](Id id, const KnownReplica& replica) {
        return !replica.draining && !dead_ends.contains(id) && usable(id, replica);
      });
      if (best != 0) {
        if (route.empty()) length = stages_ - at(best).stage;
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

  template <class Usable>
  [[nodiscard]] bool has_route(std::string_view model, const Usable& usable) const {
    const auto found = models_.find(model);
    return found != models_.end() &&
           !find_route(found->second[0], {}, [&](Id, const KnownReplica& replica) {
              return usable(replica);
            }).empty();
  }

  /// Whether a replica that is not failing can do this one's work.
  [[nodiscard]] bool has_sound_peer(const KnownReplica& replica) const;
  /// Whether it is broken, and gets only probes.
  [[nodiscard]] bool is_out(const KnownReplica& replica) const;
  /// Why no request for the model could be served even if the replicas were idle; empty if one
  /// could.
  [[nodiscard]] std::string obstacle(const std::string& model) const;
  /// The same for all models.
  [[nodiscard]] std::string obstacle() const;

 private:
  /// Lower is better.
  using Rank = std::tuple<Duration, std::size_t, bool, Id>;

  template <class Usable>
  [[nodiscard]] Id best_of(const std::set<Id>& ids, const Choice& choice,
                           const Usable& usable) const {
    const Duration fastest = fastest_of(ids, choice.now);
    Id best = 0;
    Rank least;
    for (const Id id : ids) {
      const KnownReplica& replica = at(id);
      if (!usable(id, replica)) continue;
      const Rank rank = rank_of(id, replica, fastest, choice);
      if (best == 0 || rank < least) std::tie(best, least) = std::pair{id, rank};
    }
    return best;
  }

  [[nodiscard]] Duration fastest_of(const std::set<Id>& ids, Duration now) const;
  [[nodiscard]] static Rank rank_of(Id id, const KnownReplica& replica, Duration fastest,
                                    const Choice& choice) noexcept;

  std::size_t stages_;
  std::map<Id, KnownReplica> replicas_;
  Models models_;
};

}  // namespace manyworld::serving
