// The demos' `main`, and the starting of a process for each rank.
#pragma once

#include <string>
#include <vector>

#include "common/options.hpp"
#include "process/child.hpp"

namespace demo {

/// Parses the command line, prepares the GPU if one is needed, and calls `run`. Prints what that
/// throws, and returns the exit status.
int run_main(Program program, int argc, char** argv, int (*run)(const Options&));

/// Starts this program again with the same flags and `extra_flags`, and prints its process id.
mw::tools::Child start_rank(const Options& options, int rank,
                            const std::vector<std::string>& extra_flags);

/// Starts every rank and waits for all of them. One that is killed does not end the others.
int launch_ranks(const Options& options);

}  // namespace demo
