// Writes a status as metrics, with labels that outlast a replica's restart.
#include <map>

#include "cli/status.hpp"
#include "manyworld/detail/serving_worlds.hpp"
#include "manyworld/metrics.hpp"

namespace manyworld::cli {
namespace {

std::string without_random_part(const std::string& world) {
  return detail::replica_named_by(world) ? world.substr(0, world.rfind('/')) : world;
}

}  // namespace

std::string status_metrics(ManagerStatus status) {
  // Two worlds must never share a label, so replicas of one name keep their random parts.
  std::map<std::string, int> claims;
  for (const WorldStatus& world : status.worlds) {
    ++claims[world.name];
    if (detail::replica_named_by(world.name)) ++claims[without_random_part(world.name)];
  }
  for (WorldStatus& world : status.worlds) {
    std::string label = without_random_part(world.name);
    if (claims[label] == 1) world.name = std::move(label);
  }
  return to_prometheus(status);
}

}  // namespace manyworld::cli
