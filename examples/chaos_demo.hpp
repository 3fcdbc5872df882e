// `multi_world --chaos`: breaks senders on purpose, and checks that the promises hold.
#pragma once

#include "common/options.hpp"

namespace demo {

/// Runs the leader, which starts, kills, freezes and restarts its senders and ends with a table;
/// or one of those senders. Returns the exit status.
int run_chaos(const Options& options);

}  // namespace demo
