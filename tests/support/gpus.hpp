// The GPUs that tests run on: the double in tests/gpu/double, or with MANYWORLD_TEST_GPU=real the
// machine's own.
#pragma once

#include <cstdint>
#include <string>

#include "manyworld/manyworld.hpp"

namespace manyworld::test {

/// Whether this build has GPU support, and so has the double.
bool has_gpu_support();
/// False if MANYWORLD_TEST_GPU asks for the real GPUs.
bool on_double();

/// Makes the GPUs ready for use and returns how many there are. Call it before the library first
/// needs CUDA. Throws if there are none.
int load_gpus();

/// `load_gpus` for a test whose ranks are all in its own process. NCCL refuses two ranks on one GPU
/// in one process, so with one GPU the library gets the NCCL of tests/gpu/rank_processes.
int load_gpus_for_local_ranks();
/// Joins as `options.rank` of a world whose backend is `nccl`. Rank N takes GPU N, or with
/// tests/gpu/rank_processes it poses as a host of its own on GPU 0.
World join_as_nccl_rank(WorldManager& manager, WorldOptions options);

/// A child's LD_LIBRARY_PATH: this process's, after the double's folder if that is under test.
std::string child_library_path();

/// Changes one of the double's settings in this process, or reads one of its gauges.
void set_double(const std::string& setting, std::int64_t value);
std::int64_t read_double(const std::string& gauge);

}  // namespace manyworld::test
