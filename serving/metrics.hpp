// A pool's and a replica's metrics, in Prometheus's text format.
#pragma once

#include <string>

#include "manyworld/serving/status.hpp"
#include "manyworld/status.hpp"

namespace manyworld::serving {

/// Labelled by model and stage, so that a restart adds no series. The manager's worlds to replicas
/// and between them have random names, and appear only as sums. Its other worlds appear as in
/// `to_prometheus`.
std::string metrics_page(const PoolStatus& pool, const ManagerStatus& manager);
std::string metrics_page(const ReplicaActivity& replica, const ManagerStatus& manager);

}  // namespace manyworld::serving
