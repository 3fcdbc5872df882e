// Blocks: scattered parts of a tensor, such as the pages of a KV cache, to send or to receive into.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "manyworld/tensor.hpp"

namespace manyworld {

/// Names the slices `index` of `pool` along `dim`, which counts from the end if it is negative. It
/// copies `index`, and shares the memory of `pool`.
///
/// It is a source for `send` and a destination for `recv_into`, and travels as a contiguous tensor
/// of its shape. So the other side may use other blocks, a plain tensor or `recv`. Throws Exception
/// for a `dim` or an index out of range. `recv_into` refuses an index that is repeated.
MANYWORLD_API Tensor blocks(const Tensor& pool, std::span<const std::int64_t> index, int dim = 0);

/// The same blocks of each of `pools`.
MANYWORLD_API std::vector<Tensor> blocks(const std::vector<Tensor>& pools,
                                         std::span<const std::int64_t> index, int dim = 0);

}  // namespace manyworld
