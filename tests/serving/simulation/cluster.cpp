// Draws the faults, the drains and the upgrades of a run.
#include "serving/simulation/cluster.hpp"

namespace manyworld::serving::sim {

Cluster::Cluster(Scene& scene, SimulatedLeader& leader) : scene_(scene), leader_(leader) {
  Random& random = scene.random;
  // Soon after one of the moments at which callers start.
  const auto some_time = [&] {
    const Duration moment = scene.plan.length * random.below(20) / 20;
    return std::min(moment + random.spread(100us, 200ms), scene.plan.length);
  };
  for (int copies = random.between(1, 3); copies > 0; --copies) start_one_of_each();
  for (int faults = random.below(25); faults > 0; --faults) {
    scene.in(some_time(), [this] { strike(); });
  }
  if (!scene.plan.upgrades) return;
  scene.in(some_time(), [this] { ++version_; });
  // Replicas that were replaced one by one may leave no version with all its stages.
  scene.in(scene.plan.length, [this] { start_one_of_each(); });
}

void Cluster::start_one_of_each() {
  for (const std::string& model : scene_.plan.models) {
    for (std::size_t stage = 0; stage < scene_.plan.settings.stages; ++stage) start(model, stage);
  }
}

void Cluster::start(const std::string& model, std::size_t stage) {
  SimulatedReplica& replica = replicas_.emplace_back(
      scene_, leader_, ReplicaTraits{stage, model, "v" + std::to_string(version_)});
  replica.on_death = [this, &replica] { replace(replica); };
}

void Cluster::replace(const SimulatedReplica& replica) {
  scene_.in(scene_.random.spread(100us, 1s),
            [this, &replica] { start(replica.traits().model, replica.traits().stage); });
}

void Cluster::strike() {
  Random& random = scene_.random;
  const Plan& plan = scene_.plan;
  std::vector<SimulatedReplica*> living;
  for (SimulatedReplica& replica : replicas_) {
    if (replica.alive()) living.push_back(&replica);
  }
  SimulatedReplica* const victim = random.among(living);
  if (victim == nullptr) return;
  const int fault = random.below(6);
  if (fault == 0 && plan.kills) {
    victim->kill();
  } else if (fault == 1 && plan.freezes) {
    victim->freeze(random.spread(20ms, 2s));
  } else if (fault == 2 && plan.cuts) {
    victim->cut_a_link();
  } else if (fault == 3 && plan.hangs) {
    victim->hang_next_call();
  } else if (fault == 4 && plan.breakdowns) {
    victim->break_down(random.among({Progress::Kind::failed, Progress::Kind::unhealthy}),
                       random.spread(1ms, 3s));
  } else if (victim->serves() && random.one_in(2)) {
    victim->drain();
    replace(*victim);
  }
}

void Cluster::require_empty() const {
  for (const SimulatedReplica& replica : replicas_) replica.require_empty();
}

}  // namespace manyworld::serving::sim
