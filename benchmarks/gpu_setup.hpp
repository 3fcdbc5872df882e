// Where the benchmark's processes go on this machine's GPUs.
#pragma once

#include <manyworld/dtype.hpp>
#include <string>

namespace manyworld::bench {

/// The GPU of NCCL process `process`, with NCCL set up for it to talk to process 0.
Device place_for_nccl(int process);

/// A sentence on the placement, for the report. Throws if there is no GPU.
std::string describe_gpus();

}  // namespace manyworld::bench
