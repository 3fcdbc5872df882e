// Whether tensors share memory. The answer is exact, and the usual layouts get it without a look at
// each run.
#include <algorithm>
#include <cstdlib>
#include <vector>

#include "core/block_map.hpp"
#include "core/layout.hpp"

namespace manyworld::detail {
namespace {

struct Interval {
  std::intptr_t begin;
  std::intptr_t end;
};

/// It leaves them sorted.
bool intersect(std::vector<Interval>& intervals) {
  std::ranges::sort(intervals, {}, &Interval::begin);
  return std::ranges::adjacent_find(intervals, [](const Interval& a, const Interval& b) {
           return b.begin < a.end;
         }) != intervals.end();
}

/// The lowest and the highest position along dimension `d` in the memory that `data` points at.
Reach positions_along(const Tensor& tensor, std::size_t d) {
  if (!tensor.is_blocks() || block_map_of(tensor).dim != d) return {0, tensor.shape()[d] - 1};
  const BlockIndex& index = *block_map_of(tensor).index;
  return {index.lowest, index.highest};
}

/// From its first byte to its last. Along `flat_dim` only position 0 counts.
Interval hull(const Tensor& tensor, std::size_t flat_dim = max_dimensions) {
  const auto start = reinterpret_cast<std::intptr_t>(tensor.data());
  if (tensor.is_contiguous()) return {start, start + static_cast<std::intptr_t>(tensor.nbytes())};
  const auto element = static_cast<std::intptr_t>(element_bytes(tensor.dtype()));
  Interval bounds{start, start + element};
  for (std::size_t d = 0; d < tensor.shape().size(); ++d) {
    if (d == flat_dim) continue;
    const Reach positions = positions_along(tensor, d);
    const std::int64_t first = positions.low * tensor.strides()[d] * element;
    const std::int64_t last = positions.high * tensor.strides()[d] * element;
    bounds.begin += std::min(first, last);
    bounds.end += std::max(first, last);
  }
  return bounds;
}

/// True if each axis steps over everything that the smaller ones reach, as all slices and
/// permutations do.
bool nested(const Tensor& tensor) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t d = 0; d < tensor.shape().size(); ++d) {
    const auto [low, high] = positions_along(tensor, d);
    if (high > low) axes.emplace_back(std::abs(tensor.strides()[d]), high - low);
  }
  std::ranges::sort(axes);
  std::int64_t reach = 0;
  for (const auto& [stride, steps] : axes) {
    if (stride <= reach) return false;
    reach += stride * steps;
  }
  return true;
}

/// True if they are the same blocks of pools whose blocks lie side by side, each set before the
/// next one starts. The layers of a storage [blocks, layers, ...] are like that.
bool side_by_side(std::span<const Tensor> tensors) {
  std::vector<Interval> first_blocks;
  const BlockIndex* index = nullptr;
  std::int64_t step = 0;
  for (const Tensor& tensor : tensors) {
    if (tensor.nbytes() == 0) continue;
    if (!tensor.is_blocks()) return false;
    const BlockMap& map = block_map_of(tensor);
    if (map.pool.shape()[map.dim] == 1) return false;  // Its stride means nothing.
    const std::int64_t own_step =
        tensor.strides()[map.dim] * static_cast<std::int64_t>(element_bytes(tensor.dtype()));
    if (index != nullptr && (map.index.get() != index || own_step != step)) return false;
    index = map.index.get();
    step = own_step;
    first_blocks.push_back(hull(tensor, map.dim));
  }
  return !intersect(first_blocks) &&
         first_blocks.back().end - first_blocks.front().begin <= std::abs(step);
}

}  // namespace

bool overlaps(std::span<const Tensor> tensors) {
  if (tensors.size() == 1 && tensors[0].is_contiguous()) return false;
  std::vector<Interval> intervals;
  bool simple = true;
  for (const Tensor& tensor : tensors) {
    if (tensor.nbytes() == 0) continue;
    if (tensor.is_blocks() && block_map_of(tensor).index->repeated) return true;
    const Interval bounds = hull(tensor);
    if (static_cast<std::size_t>(bounds.end - bounds.begin) < tensor.nbytes()) return true;
    intervals.push_back(bounds);
    simple = simple && (tensor.is_contiguous() || nested(tensor));
  }
  if (simple && (!intersect(intervals) || side_by_side(tensors))) return false;

  // Other interleaved views, such as two columns of one matrix, are compared run by run.
  intervals.clear();
  for (const Tensor& tensor : tensors) {
    if (tensor.nbytes() == 0) continue;
    if (tensor.is_contiguous()) {
      intervals.push_back(hull(tensor));
      continue;
    }
    const auto start = reinterpret_cast<std::intptr_t>(tensor.data());
    const Runs runs(tensor, tensor);
    const auto bytes = static_cast<std::intptr_t>(runs.bytes());
    runs.visit([&](std::int64_t at, std::int64_t) {
      intervals.push_back({start + at, start + at + bytes});
    });
  }
  return intersect(intervals);
}

}  // namespace manyworld::detail
