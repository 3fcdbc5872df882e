// The arithmetic of reductions in host memory.
#pragma once

#include "channel/group.hpp"

namespace manyworld::detail {

/// Inputs are combined in their order, so equal inputs give equal bits. float16 and bfloat16 are
/// combined as float32 and rounded once. Throws `invalid_argument` if the dtype lacks the operator.
Reducer reducer_for(DType dtype, ReduceOp op);

}  // namespace manyworld::detail
