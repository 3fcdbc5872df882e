// BlockMap: where the elements are of a Tensor that `blocks` has made.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/tensor_body.hpp"

namespace manyworld::detail {

/// Block numbers, which all the pools of one call of `blocks` share.
struct BlockIndex {
  explicit BlockIndex(std::span<const std::int64_t> given);

  std::vector<std::int64_t> numbers;
  /// For each position, how many numbers from there on count up by one. At least 1.
  std::vector<std::size_t> adjacent;
  /// `highest` is below `lowest` if there is no number.
  std::int64_t lowest = 0;
  std::int64_t highest = -1;
  /// A number that comes more than once.
  std::optional<std::int64_t> repeated;
};

/// The handle has its pool's `data` and `strides`. Its position i along `dim` is the pool's
/// position `index->numbers[i]`.
struct BlockMap {
  Tensor pool;
  std::shared_ptr<const BlockIndex> index;
  std::size_t dim = 0;
  /// The dimensions from `first_run_dim` on, which is after `dim`, are one run of `run_bytes`.
  std::size_t first_run_dim = 0;
  std::size_t run_bytes = 0;
  /// Blocks with adjacent numbers are one run.
  bool adjacent_blocks_join = false;
};

/// `blocks.is_blocks()` must hold.
inline const BlockMap& block_map_of(const Tensor& blocks) noexcept {
  return *static_cast<const BlockMap*>(body_of(blocks).owner.get());
}

/// Throws Exception if one of `destinations` is blocks with a repeated index.
void refuse_repeated_blocks(std::span<const Tensor> destinations);

}  // namespace manyworld::detail
