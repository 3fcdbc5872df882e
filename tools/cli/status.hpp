// The forms in which `manyworld status` prints a manager's status. Peers' text stays text in each.
#pragma once

#include <string>
#include <vector>

#include "manyworld/status.hpp"

namespace manyworld::cli {

/// For a terminal: a paragraph for each world, with a row for each peer. A pool's replicas share
/// one table.
std::vector<std::string> status_table(const ManagerStatus& status);

/// ASCII alone. Bytes that are not UTF-8 become U+FFFD.
std::string status_json(const ManagerStatus& status);

/// As `to_prometheus`, but a replica's world is labelled `replica/<name>`.
std::string status_metrics(ManagerStatus status);

}  // namespace manyworld::cli
