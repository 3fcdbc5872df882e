// Arithmetic on shapes and strides: sizes, overlap, and strided copies.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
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

/// Visits two layouts of one shape as runs that are contiguous in both, with offsets in bytes.
class Runs {
 public:
  struct Axis {
    std::int64_t size;
    std::int64_t first;
    std::int64_t second;
  };

  Runs(const Tensor& first, const Tensor& second) noexcept;

  [[nodiscard]] std::size_t bytes() const noexcept { return static_cast<std::size_t>(bytes_); }
  /// The innermost axis that the runs repeat along.
  [[nodiscard]] Axis inner() const noexcept { return count_ == 0 ? Axis{1, 0, 0} : axes_[0]; }

  /// Calls `function(first, second)` for each run.
  template <class F>
  void visit(F&& function) const {
    const Axis row = inner();
    visit_outer([&](std::int64_t first, std::int64_t second) {
      for (std::int64_t i = 0; i < row.size; ++i)
        function(first + i * row.first, second + i * row.second);
    });
  }

  /// The same for only the first run along each `inner` axis.
  template <class F>
  void visit_outer(F&& function) const {
    std::array<std::int64_t, max_dimensions> index{};
    std::int64_t first = 0;
    std::int64_t second = 0;
    for (;;) {
      function(first, second);
      std::size_t d = 1;
      for (; d < count_ && ++index[d] == axes_[d].size; ++d) {
        first -= (index[d] - 1) * axes_[d].first;
        second -= (index[d] - 1) * axes_[d].second;
        index[d] = 0;
      }
      if (d >= count_) return;
      first += axes_[d].first;
      second += axes_[d].second;
    }
  }

 private:
  std::int64_t bytes_;
  std::array<Axis, max_dimensions> axes_{};  // Innermost first.
  std::size_t count_ = 0;
};

inline bool on_cpu(const Tensor& tensor) noexcept {
  return tensor.device().type == DeviceType::cpu;
}

/// Equality, except that the CPU is one place whatever its index.
constexpr bool same_place(Device a, Device b) noexcept {
  return a.type == b.type && (a.type == DeviceType::cpu || a.index == b.index);
}

/// Whether any two elements of these tensors share memory.
bool overlaps(std::span<const Tensor> tensors);

/// Copies between CPU tensors of one shape and dtype.
void copy_elements(const Tensor& to, const Tensor& from) noexcept;

/// As Tensor::empty. Large ones come from `pool` if there is one.
Tensor allocate_tensor(Dims shape, DType dtype, BufferPool* pool);

/// A contiguous tensor in the memory that `allocate(bytes)` gives. It is not called for no bytes.
Tensor tensor_in(Dims shape, DType dtype, Device device,
                 const std::function<std::shared_ptr<void>(std::size_t)>& allocate);

}  // namespace manyworld::detail
