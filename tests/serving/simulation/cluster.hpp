// Cluster: starts the simulated replicas, strikes them with faults, and replaces them.
#pragma once

#include <list>

#include "serving/simulation/replica.hpp"

namespace manyworld::serving::sim {

class Cluster {
 public:
  /// Spreads its faults over the plan's length. After that, every model can be served.
  Cluster(Scene& scene, SimulatedLeader& leader);

  void require_empty() const;

 private:
  /// It gets the newest version.
  void start(const std::string& model, std::size_t stage);
  void replace(const SimulatedReplica& replica);
  void strike();
  void start_one_of_each();

  Scene& scene_;
  SimulatedLeader& leader_;
  std::list<SimulatedReplica> replicas_;
  int version_ = 1;
};

}  // namespace manyworld::serving::sim
