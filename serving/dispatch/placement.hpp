// Placement: starts the requests that wait, and recalls those that wait on the wrong replica.
#pragma once

#include "dispatch/requests.hpp"

namespace manyworld::serving {

class Placement {
 public:
  Placement(const DispatchSettings& settings, Fleet& fleet, Attempts& attempts, Requests& requests,
            std::vector<Action>& actions) noexcept
      : settings_(settings),
        fleet_(fleet),
        attempts_(attempts),
        requests_(requests),
        actions_(actions) {}

  /// `awake` is the time on the AwakeClock. Returns when a probe that a request waits for is due.
  TimePoint start_waiting(TimePoint now, Duration awake);
  /// Asks for a request back wherever an idle replica would finish it sooner.
  void recall_stuck(Duration awake);
  /// The rest of the route for an attempt that `from` has given back; empty if there is none.
  [[nodiscard]] RouteIds route_instead_of(const KnownReplica& from, Duration awake) const;

 private:
  /// What holds while the requests of one model are being started.
  struct Pass {
    const std::vector<StageGroup>& groups;
    TimePoint now;
    Duration awake;
    /// The stages whose failing replicas get only probes, since they have a sound one.
    Stages probed = 0;
    /// The replicas that an older suspect waits to have to itself.
    std::set<Id> claimed{};
  };

  TimePoint prepare_probes(Pass& pass);
  /// Returns the next request of its queue, or 0 if that queue cannot go on.
  Id try_to_start(Id id, Pass& pass);
  [[nodiscard]] RouteIds choose_route(const OpenRequest& request, const Pass& pass,
                                      bool ignore_load) const;
  [[nodiscard]] bool can_take(Id id, const OpenRequest& request, const Pass& pass) const;
  [[nodiscard]] bool is_at_conversation_limit(const OpenRequest& request) const;

  const DispatchSettings& settings_;
  Fleet& fleet_;
  Attempts& attempts_;
  Requests& requests_;
  std::vector<Action>& actions_;
  std::vector<Id> heads_;
};

}  // namespace manyworld::serving
