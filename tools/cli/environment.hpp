// The variables that tell a rank who it is: torchrun's, and a few of our own.
#pragma once

#include <map>
#include <string>

#include "cli/flags.hpp"

namespace manyworld::cli {

/// `restarts` counts the earlier processes of this one rank.
std::map<std::string, std::string> environment_of(const RunOptions& options, int port,
                                                  int local_rank, int restarts);

}  // namespace manyworld::cli
