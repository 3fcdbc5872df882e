// Finding and preparing GPUs. CUDA and NCCL are loaded on first use.
#pragma once

#include "manyworld/dtype.hpp"
#include "manyworld/result.hpp"

namespace manyworld {

/// The number of CUDA devices, which is at least 1, or `unavailable` and the reason.
MANYWORLD_API Result<int> gpu_count();

/// Pays now for loading CUDA, making the device's context and, if NCCL is installed, its first
/// communicator. That takes half a second or more, so a replacement does it before `join`.
MANYWORLD_API Result<void> warm_up(Device device);

}  // namespace manyworld
