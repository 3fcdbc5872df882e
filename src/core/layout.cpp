// Arithmetic on shapes and strides: sizes and strided copies.
#include "core/layout.hpp"

#include <algorithm>
#include <cstring>

#include "core/block_map.hpp"

namespace manyworld::detail {
namespace {

constexpr std::int64_t max_magnitude = std::int64_t{1} << 60U;

bool holds_blocks_along(const Tensor& tensor, std::size_t d) noexcept {
  return tensor.is_blocks() && block_map_of(tensor).dim == d;
}

template <std::size_t Bytes>
void copy_runs(const Runs& runs, std::byte* to, const std::byte* from) {
  const std::size_t bytes = Bytes == 0 ? runs.bytes() : Bytes;
  runs.visit([&](std::int64_t a, std::int64_t b) { std::memcpy(to + a, from + b, bytes); });
}

}  // namespace

Runs::Runs(const Tensor& first, const Tensor& second) noexcept
    : bytes_(static_cast<std::int64_t>(element_bytes(first.dtype()))) {
  const std::int64_t element = bytes_;
  std::size_t indexed = 0;
  for (std::size_t d = first.shape().size(); d-- > 0;) {
    const auto numbers = [d](const Tensor& tensor) {
      return holds_blocks_along(tensor, d) ? block_map_of(tensor).index->numbers.data() : nullptr;
    };
    // The stride of a dimension with one position can be any number.
    const auto step = [&](const Tensor& tensor) {
      const Tensor& whole = tensor.is_blocks() ? block_map_of(tensor).pool : tensor;
      return whole.shape()[d] == 1 ? 0 : tensor.strides()[d] * element;
    };
    const Axis axis{first.shape()[d], step(first), step(second)};
    if (holds_blocks_along(first, d) || holds_blocks_along(second, d)) {
      indexed_[indexed++] = {axis, numbers(first), numbers(second)};
    } else if (axis.size != 1) {
      axes_[count_++] = axis;
    }
  }
  // Any axis can lengthen the run, so that two layouts that are permuted alike have long runs.
  const std::span axes(axes_.data(), count_);
  const auto joins = [this](const Axis& axis) {
    return axis.first == bytes_ && axis.second == bytes_;
  };
  for (auto rest = axes; !rest.empty(); rest = axes.first(--count_)) {
    const auto joined = std::ranges::find_if(rest, joins);
    if (joined == rest.end()) break;
    bytes_ *= joined->size;
    std::shift_left(joined, rest.end(), 1);
  }
}

Runs::Axis Runs::take_longest_axis() noexcept {
  if (count_ == 0) return {1, 0, 0};
  const std::span axes(axes_.data(), count_--);
  const auto longest = std::ranges::max_element(axes, {}, &Axis::size);
  const Axis taken = *longest;
  std::shift_left(longest, axes.end(), 1);
  return taken;
}

std::optional<Extent> extent_of(Dims shape, DType dtype) noexcept {
  // Zeros are left out of the product, so that strides cannot overflow either.
  std::int64_t product = 1;
  bool empty = false;
  for (const std::int64_t size : shape) {
    empty = empty || size == 0;
    if (size < 0 || __builtin_mul_overflow(product, size == 0 ? 1 : size, &product)) return {};
  }
  const std::int64_t numel = empty ? 0 : product;
  std::int64_t bits = std::int64_t{dtype.bits} * dtype.lanes;
  if (bits == 0 || __builtin_mul_overflow(bits, numel, &bits)) return {};
  return Extent{numel, (static_cast<std::size_t>(bits) + 7) / 8};
}

std::optional<Reach> reach_of(Dims shape, Dims strides) noexcept {
  Reach reach;
  for (std::size_t d = 0; d < shape.size(); ++d) {
    std::int64_t span = 0;
    if (__builtin_mul_overflow(shape[d] - 1, strides[d], &span)) return {};
    if (span > max_magnitude || span < -max_magnitude) return {};
    (span < 0 ? reach.low : reach.high) += span;
    if (reach.high - reach.low > max_magnitude) return {};
  }
  return reach;
}

void copy_elements(const Tensor& to, const Tensor& from) noexcept {
  if (to.nbytes() == 0) return;
  auto* target = static_cast<std::byte*>(to.data());
  const auto* source = static_cast<const std::byte*>(from.data());
  if (to.is_contiguous() && from.is_contiguous()) {
    std::memcpy(target, source, to.nbytes());
    return;
  }
  const Runs runs(to, from);
  switch (runs.bytes()) {
    case 1:
      return copy_runs<1>(runs, target, source);
    case 2:
      return copy_runs<2>(runs, target, source);
    case 4:
      return copy_runs<4>(runs, target, source);
    case 8:
      return copy_runs<8>(runs, target, source);
    default:
      return copy_runs<0>(runs, target, source);
  }
}

}  // namespace manyworld::detail
