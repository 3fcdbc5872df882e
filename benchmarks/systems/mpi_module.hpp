// The entry point of the module that holds all calls to MPI. Only MPI's own ranks load it, so the
// other systems' processes have none of its libraries, hooks or threads.
#pragma once

#include <memory>

#include "contender.hpp"

/// Initialises MPI, in a process that mpirun started.
extern "C" void manyworld_bench_connect_mpi(std::unique_ptr<manyworld::bench::Endpoint>& endpoint);
