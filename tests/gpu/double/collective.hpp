// What NCCL's collectives do in a kernel.
#pragma once

#include "kernel.hpp"

namespace gpu_double {

struct Collective {
  enum class Kind { broadcast, reduce, all_reduce };

  Kind kind = Kind::broadcast;
  ncclDataType_t type = ncclUint8;
  ncclRedOp_t op = ncclSum;
  int root = 0;
  std::size_t size = 0;
  /// Empty where NCCL does not use it.
  Region input{};
  Region output{};
};

/// Nothing checks that the ranks made the same call. If aborted it runs to its end with whatever
/// bytes it has, and so do the other ranks.
void run_collective(const Fabric& fabric, const Collective& collective);

}  // namespace gpu_double
