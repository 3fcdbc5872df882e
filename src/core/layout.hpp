// Arithmetic on shapes and strides: sizes, overlap, and strided copies.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "manyworld/tensor.hpp"

namespace manyworld::detail {

class BufferPool;

using Dims = std::span<const std::int64_t>;

inline constexpr std::size_t max_dimensions = 64;

struct Extent {
  std::int64_t numel = 0;
  std::size_t nbytes = 0;
};

/// Empty for a negative dimension, a dtype without bits, or a size beyond 2^60 bytes.
std::optional<Extent> extent_of(Dims shape, DType dtype) noexcept;

/// The bytes of one element, or 0 if elements are packed at less than whole bytes.
constexpr std::size_t element_bytes(DType dtype) noexcept {
  const std::size_t bits = std::size_t{dtype.bits} * dtype.lanes;
  return bits % 8 == 0 ? bits / 8 : 0;
}

/// The lowest and highest element offsets of a layout that has elements. Empty on overflow.
struct Reach {
  std::int64_t low = 0;
  std::int64_t high = 0;
};
std::optional<Reach> reach_of(Dims shape, Dims strides) noexcept;

/// Whether any two elements of these tensors share memory.
bool overlaps(std::span<const Tensor> tensors);

/// Copies between CPU tensors of one shape and dtype.
void copy_elements(const Tensor& to, const Tensor& from) noexcept;

/// As Tensor::empty. Large ones come from `pool` if there is one.
Tensor allocate_tensor(Dims shape, DType dtype, BufferPool* pool);

}  // namespace manyworld::detail
