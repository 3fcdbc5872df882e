// Adds the present queues and replicas to the dispatcher's totals.
#include "leader/pool_status.hpp"

#include <algorithm>

namespace manyworld::serving {

PoolStatus status_of(const Dispatcher& dispatcher, bool closed,
                     const std::function<void(Id, ReplicaStatus&)>& identify) {
  PoolStatus status;
  const Fleet& fleet = dispatcher.fleet();
  Totals totals = dispatcher.totals();
  if (totals.models().empty()) totals.add("");
  if (!closed) {
    status.conversations = dispatcher.conversations().size();
    for (const auto& [model, counts] : dispatcher.requests().counts()) {
      totals.of(model).queued += counts.waiting;
      totals.of(model).in_flight += counts.in_flight;
    }
    for (const auto& [id, replica] : fleet.replicas()) {
      const bool out = fleet.is_out(replica);
      status.replicas.push_back({{},
                                 static_cast<int>(replica.stage),
                                 0,
                                 replica.load,
                                 replica.served,
                                 replica.links.size(),
                                 replica.draining,
                                 replica.failed,
                                 out,
                                 replica.model,
                                 replica.version,
                                 replica.conversations.size()});
      identify(id, status.replicas.back());
      totals.of(replica.model).stages[replica.stage].replicas += out || replica.draining ? 0 : 1;
    }
    std::ranges::stable_sort(status.replicas, {}, &ReplicaStatus::stage);
  }

  for (const auto& [name, model] : totals.models()) {
    status.models.emplace_back(model).not_ready =
        closed ? "the pool is closed" : fleet.obstacle(name);
    status.queued += model.queued;
    status.in_flight += model.in_flight;
    status.retries += model.retries;
    status.replays += model.replays;
    for (const StageStatus& stage : model.stages) {
      status.replicas_lost += stage.replicas_lost;
      status.handler_failures += stage.handlers.failed;
    }
  }
  return status;
}

}  // namespace manyworld::serving
