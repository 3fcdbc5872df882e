// Launches a call as NCCL's collectives.
#pragma once

#include "channel/group.hpp"
#include "channel/nccl/nccl_library.hpp"

namespace manyworld::detail {

/// For a call that `nccl_has`. It counts as a `launch` of `comm`, also if it throws.
void launch_on_nccl(NcclComm& comm, const GroupCall& call, int rank, CUstream stream);

}  // namespace manyworld::detail
