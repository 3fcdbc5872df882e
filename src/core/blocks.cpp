// Makes the handles of scattered blocks, and finds their runs of memory.
#include "manyworld/blocks.hpp"

#include <algorithm>

#include "core/block_map.hpp"
#include "core/layout.hpp"
#include "core/text.hpp"

namespace manyworld {
namespace detail {
namespace {

/// Below this it is cheaper to copy runs together than to hand each one to a link.
constexpr std::size_t least_direct_run_bytes = 128;

/// No number may be negative.
std::optional<std::int64_t> find_repeat(const BlockIndex& index) {
  // A bit for each number in the range is quicker than sorting, unless the numbers are sparse.
  constexpr std::size_t max_bits_per_number = 1024;
  const auto range = static_cast<std::size_t>(index.highest - index.lowest) + 1;
  if (range / max_bits_per_number <= index.numbers.size()) {
    std::vector<bool> seen(range);
    for (const std::int64_t number : index.numbers) {
      auto bit = seen[static_cast<std::size_t>(number - index.lowest)];
      if (bit) return number;
      bit = true;
    }
    return {};
  }
  std::vector<std::int64_t> sorted = index.numbers;
  std::ranges::sort(sorted);
  const auto repeat = std::ranges::adjacent_find(sorted);
  return repeat != sorted.end() ? std::optional(*repeat) : std::nullopt;
}

/// Returns `dim` as counted from the start. Throws Exception.
std::size_t check_pool(const Tensor& pool, const BlockIndex& index, int dim) {
  if (!pool.defined()) throw_error(Errc::invalid_argument, "the pool is undefined");
  if (pool.is_blocks()) {
    throw_error(Errc::invalid_argument, "the pool is itself blocks; use the tensor they are of");
  }
  if (element_bytes(pool.dtype()) == 0) {
    throw_error(Errc::invalid_argument, "a pool of packed ", to_string(pool.dtype()),
                " elements has no blocks; view it as bytes");
  }
  const auto rank = static_cast<int>(pool.shape().size());
  if (dim < -rank || dim >= rank) {
    throw_error(Errc::invalid_argument, "dim ", dim, " is out of range for the pool ",
                to_string(pool.spec()));
  }
  const auto own_dim = static_cast<std::size_t>(dim < 0 ? dim + rank : dim);
  if (index.lowest < 0 || index.highest >= pool.shape()[own_dim]) {
    throw_error(Errc::invalid_argument, "block ", index.lowest < 0 ? index.lowest : index.highest,
                " is out of range: the pool ", to_string(pool.spec()), " has ",
                pool.shape()[own_dim], " blocks along dim ", dim);
  }
  return own_dim;
}

/// The pool must have elements.
void measure_runs(BlockMap& map) {
  const Dims shape = map.pool.shape();
  const Dims strides = map.pool.strides();
  std::int64_t elements = 1;
  std::size_t d = shape.size();
  for (; d > map.dim + 1 && (shape[d - 1] == 1 || strides[d - 1] == elements); --d) {
    elements *= shape[d - 1];
  }
  map.first_run_dim = d;
  map.run_bytes = static_cast<std::size_t>(elements) * element_bytes(map.pool.dtype());
  map.adjacent_blocks_join = d == map.dim + 1 && strides[map.dim] == elements;
}

Tensor blocks_of(const Tensor& pool, const std::shared_ptr<const BlockIndex>& index, int dim) {
  const auto map = std::make_shared<BlockMap>(BlockMap{pool, index, check_pool(pool, *index, dim)});
  if (pool.numel() != 0) measure_runs(*map);
  Shape shape(pool.shape().begin(), pool.shape().end());
  shape[map->dim] = std::ssize(index->numbers);
  Tensor handle = Tensor::adopt(pool.data(), map, shape, pool.dtype(),
                                {pool.strides().begin(), pool.strides().end()}, pool.device());
  TensorBody& body = body_of(handle);
  body.blocks = true;
  body.contiguous = false;
  return handle;
}

}  // namespace

BlockIndex::BlockIndex(std::span<const std::int64_t> given)
    : numbers(given.begin(), given.end()), adjacent(given.size(), 1) {
  if (numbers.empty()) return;
  const auto bounds = std::ranges::minmax(numbers);
  lowest = bounds.min;
  highest = bounds.max;
  if (lowest < 0) return;  // No pool takes it.
  for (std::size_t i = numbers.size() - 1; i != 0; --i) {
    if (numbers[i] - numbers[i - 1] == 1) adjacent[i - 1] += adjacent[i];
  }
  repeated = find_repeat(*this);
}

void refuse_repeated_blocks(std::span<const Tensor> destinations) {
  for (const Tensor& tensor : destinations) {
    if (!tensor.is_blocks()) continue;
    if (const std::optional<std::int64_t> number = block_map_of(tensor).index->repeated) {
      throw_error(Errc::invalid_argument, "block ", *number,
                  " is repeated in the index of a destination");
    }
  }
}

bool blocks_move_directly(const Tensor& tensor) noexcept {
  return tensor.is_blocks() &&
         (tensor.nbytes() == 0 || block_map_of(tensor).run_bytes >= least_direct_run_bytes);
}

std::span<std::byte> run_at(const Tensor& blocks, std::size_t offset) noexcept {
  const BlockMap& map = block_map_of(blocks);
  const std::size_t skipped = offset % map.run_bytes;
  std::size_t rest = offset / map.run_bytes;
  std::size_t runs = 1;
  std::int64_t elements = 0;
  for (std::size_t d = map.first_run_dim; d-- > 0;) {
    const auto size = static_cast<std::size_t>(blocks.shape()[d]);
    const std::size_t position = rest % size;
    rest /= size;
    if (d != map.dim) {
      elements += static_cast<std::int64_t>(position) * blocks.strides()[d];
      continue;
    }
    elements += map.index->numbers[position] * blocks.strides()[d];
    if (map.adjacent_blocks_join) runs = map.index->adjacent[position];
  }
  const auto element = static_cast<std::int64_t>(element_bytes(blocks.dtype()));
  return {static_cast<std::byte*>(blocks.data()) + elements * element + skipped,
          runs * map.run_bytes - skipped};
}

}  // namespace detail

Tensor blocks(const Tensor& pool, std::span<const std::int64_t> index, int dim) {
  return detail::blocks_of(pool, std::make_shared<const detail::BlockIndex>(index), dim);
}

std::vector<Tensor> blocks(const std::vector<Tensor>& pools, std::span<const std::int64_t> index,
                           int dim) {
  const auto shared = std::make_shared<const detail::BlockIndex>(index);
  std::vector<Tensor> handles;
  handles.reserve(pools.size());
  for (const Tensor& pool : pools) handles.push_back(detail::blocks_of(pool, shared, dim));
  return handles;
}

}  // namespace manyworld
