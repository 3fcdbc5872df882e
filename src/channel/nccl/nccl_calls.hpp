// Launches a call as NCCL's collectives.
#pragma once

#include "channel/group.hpp"
#include "channel/nccl/nccl_library.hpp"

namespace manyworld::detail {

/// Whether it is an all_gather or a reduce_scatter whose list of pieces lies end to end.
bool lies_end_to_end(const GroupCall& call);

/// NCCL chooses an algorithm by the call and its size, and connects each at its first use. A call
/// with the same key as an earlier one connects nothing.
using NcclCallKey = std::vector<std::size_t>;
NcclCallKey nccl_key_of(const GroupCall& call, bool end_to_end);

/// For a call that `nccl_has`. `end_to_end` must be the same on all ranks. It counts as a `launch`
/// of `comm`, also if it throws.
void launch_on_nccl(NcclComm& comm, const GroupCall& call, int rank, bool end_to_end,
                    CUstream stream);

}  // namespace manyworld::detail
