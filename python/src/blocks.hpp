// Blocks: what `manyworld.blocks` returns.
#pragma once

#include <vector>

#include "manyworld/tensor.hpp"

namespace manyworld::python {

struct Blocks {
  /// One for each pool.
  std::vector<Tensor> tensors;
  /// One of the pools is, so they are no destination.
  bool read_only = false;
};

}  // namespace manyworld::python
