// Backlog: the requests that wait at the leader, in queues that do not hold each other up.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "dispatch/fleet.hpp"

namespace manyworld::serving {

/// Which of its model's replicas a request can go to. Requests with equal needs share a queue.
struct Needs {
  /// Its conversation's state is on these.
  RouteIds route{};
  /// Its conversation has no state yet, so the replicas need room for one more.
  bool room = false;
  /// A generation can resume only on this version. A conversation stays on it if it can.
  std::optional<std::string> version{};

  friend bool operator<(const Needs& a, const Needs& b) {
    return std::tie(a.route, a.room, a.version) < std::tie(b.route, b.room, b.version);
  }
};

class Backlog {
  using Queues = std::map<Needs, std::set<Id>>;
  using Models = std::map<std::string, Queues, std::less<>>;

 public:
  struct Place {
    Models::iterator model;
    Queues::iterator queue;

    [[nodiscard]] const Needs& needs() const noexcept { return queue->first; }
  };

  Place add(Id request, const std::string& model, Needs needs) {
    const auto of_model = models_.try_emplace(model).first;
    const auto queue = of_model->second.try_emplace(std::move(needs)).first;
    queue->second.insert(request);
    return {of_model, queue};
  }

  /// Returns the oldest that is left in its queue, or 0.
  Id remove(Id request, const Place& place) noexcept {
    std::set<Id>& queue = place.queue->second;
    queue.erase(request);
    if (!queue.empty()) return *queue.begin();
    place.model->second.erase(place.queue);
    if (place.model->second.empty()) models_.erase(place.model);
    return 0;
  }

  /// Appends the oldest request of each of the model's queues.
  void append_heads(std::string_view model, std::vector<Id>& heads) const {
    const auto found = models_.find(model);
    if (found == models_.end()) return;
    for (const auto& [needs, queue] : found->second) heads.push_back(*queue.begin());
  }

  [[nodiscard]] bool has(std::string_view model) const { return models_.contains(model); }
  [[nodiscard]] bool empty() const noexcept { return models_.empty(); }
  void clear() noexcept { models_.clear(); }

 private:
  Models models_;
};

}  // namespace manyworld::serving
