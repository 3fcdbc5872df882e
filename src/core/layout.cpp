// Arithmetic on shapes and strides: sizes, overlap, and strided copies.
#include "core/layout.hpp"

#include <algorithm>

#include <cstdlib>
#include <cstring>
#include <vector>

namespace manyworld::detail {
namespace {

constexpr std::int64_t max_magnitude = std::int64_t{1} << 60U;

struct Interval {
  std::intptr_t begin;
  std::intptr_t end;
};

bool intersect(std::vector<Interval>& intervals) {
  std::sort(intervals.begin(), intervals.end(),
            [](const Interval& a, const Interval& b) { return a.begin < b.begin; });
  return std::adjacent_find(intervals.begin(), intervals.end(),
                            [](const Interval& a, const Interval& b) { return b.begin < a.end; }) !=
         intervals.end();
}

Interval hull(const Tensor& tensor) {
  const auto start = reinterpret_cast<std::intptr_t>(tensor.data());
  if (tensor.is_contiguous()) return {start, start + static_cast<std::intptr_t>(tensor.nbytes())};
  const auto element = static_cast<std::intptr_t>(element_bytes(tensor.dtype()));
  const Reach reach = reach_of(tensor.shape(), tensor.strides()).value_or(Reach{});
  return {start + reach.low * element, start + (reach.high + 1) * element};
}

/// True if each axis steps over everything that the smaller ones reach, as all slices and
/// permutations do.
bool nested(const Tensor& tensor) {
  std::vector<std::pair<std::int64_t, std::int64_t>> axes;
  for (std::size_t d = 0; d < tensor.shape().size(); ++d) {
    if (tensor.shape()[d] > 1) axes.emplace_back(std::abs(tensor.strides()[d]), tensor.shape()[d]);
  }
  std::sort(axes.begin(), axes.end());
  std::int64_t reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) return false;
    reach += stride * (size - 1);
  }
  return true;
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
  for (std::size_t d = first.shape().size(); d-- > 0;) {
    if (first.shape()[d] == 1) continue;
    const Axis axis{first.shape()[d], first.strides()[d] * element, second.strides()[d] * element};
    if (count_ == 0 && axis.first == bytes_ && axis.second == bytes_) {
      bytes_ *= axis.size;
    } else {
      axes_[count_++] = axis;
    }
  }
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

bool overlaps(std::span<const Tensor> tensors) {
  if (tensors.size() == 1 && tensors[0].is_contiguous()) return false;
  std::vector<Interval> intervals;
  bool simple = true;
  for (const Tensor& tensor : tensors) {
    if (tensor.nbytes() == 0) continue;
    const Interval bounds = hull(tensor);
    if (static_cast<std::size_t>(bounds.end - bounds.begin) < tensor.nbytes()) return true;
    intervals.push_back(bounds);
    simple = simple && (tensor.is_contiguous() || nested(tensor));
  }
  if (simple && !intersect(intervals)) return false;

  // Interleaved views, such as two columns of one matrix, need the exact answer.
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
