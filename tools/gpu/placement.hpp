// Puts the processes of a demo or a benchmark on GPUs, and lets NCCL ranks share one.
#pragma once

#include <string>

#include "manyworld/dtype.hpp"

namespace manyworld::tools {

/// GPU `process` modulo the number of GPUs. Throws Exception if there is none.
Device gpu_of(int process);

/// NCCL refuses two ranks on one GPU unless it takes them for different hosts. This gives the
/// process its own NCCL_HOSTID, which extends one that is set, and calls `keep_nccl_on_loopback`.
/// Call it before `warm_up`, since NCCL reads both once. Returns the two settings as text.
std::string share_gpu_over_nccl(int process);

/// Sets NCCL_SOCKET_IFNAME=lo, unless the variable is set already.
void keep_nccl_on_loopback();

}  // namespace manyworld::tools
