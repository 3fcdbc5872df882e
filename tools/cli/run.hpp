// `manyworld run`: starts the ranks, and supervises them until all have ended.
#pragma once

#include "cli/flags.hpp"

namespace manyworld::cli {

/// Returns the exit status. Throws Interrupted once the ranks are gone, if a signal ended the run.
int run(const RunOptions& options);

}  // namespace manyworld::cli
