// Arithmetic on shapes and strides: sizes, overlap, and strided copies.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "manyworld/tensor.hpp"

namespace manyworld::detail {

class BufferPool;

using Dims = std::span<const std::int64_t>;

inline constexpr std::size_t max_dimensions = 64;

/// A TensorSpec whose shape lies elsewhere.
struct SpecView {
  Dims shape;
  DType dtype{};
  Device device{};

  operator TensorSpec() const { return {Shape(shape.begin(), shape.end()), dtype, device}; }
  friend bool operator==(const SpecView& a, const SpecView& b) noexcept {
    return a.dtype == b.dtype && a.device == b.device && std::ranges::equal(a.shape, b.shape);
  }
  friend bool operator==(const SpecView& a, const TensorSpec& b) noexcept {
    return a == SpecView{b.shape, b.dtype, b.device};
  }
};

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

/// Visits two layouts of one shape as runs that are contiguous in both, in no set order, with
/// offsets in bytes. Either may be blocks. They must have elements, and outlive it.
class Runs {
 public:
  struct Axis {
    std::int64_t size;
    std::int64_t first;
    std::int64_t second;
  };

  Runs(const Tensor& first, const Tensor& second) noexcept;

  [[nodiscard]] std::size_t bytes() const noexcept { return static_cast<std::size_t>(bytes_); }
  /// Leaves the longest strided axis to the caller: `visit` then gives only the first run along it.
  /// Its size is 1 if there is none.
  Axis take_longest_axis() noexcept;

  /// Calls `function(first, second)` for each run.
  template <class F>
  void visit(F&& function) const {
    const Axis row = inner();
    visit_outer([&](std::int64_t first, std::int64_t second) {
      for (std::int64_t i = 0; i < row.size; ++i)
        function(first + i * row.first, second + i * row.second);
    });
  }

 private:
  /// The innermost axis that the runs repeat along.
  [[nodiscard]] Axis inner() const noexcept { return count_ == 0 ? Axis{1, 0, 0} : axes_[0]; }

  /// As `visit`, for only the first run along each `inner` axis.
  template <class F>
  void visit_outer(F&& function) const {
    const auto& [minor, major] = indexed_;
    for (std::int64_t i = 0; i < major.axis.size; ++i) {
      for (std::int64_t j = 0; j < minor.axis.size; ++j) {
        visit_from(major.first_at(i) + minor.first_at(j), major.second_at(i) + minor.second_at(j),
                   function);
      }
    }
  }

  /// An axis along which one of the layouts is blocks. The numbers are null for one that is not.
  struct IndexedAxis {
    [[nodiscard]] std::int64_t first_at(std::int64_t i) const noexcept {
      return (first_numbers != nullptr ? first_numbers[i] : i) * axis.first;
    }
    [[nodiscard]] std::int64_t second_at(std::int64_t i) const noexcept {
      return (second_numbers != nullptr ? second_numbers[i] : i) * axis.second;
    }

    Axis axis{1, 0, 0};
    const std::int64_t* first_numbers = nullptr;
    const std::int64_t* second_numbers = nullptr;
  };

  template <class F>
  void visit_from(std::int64_t first, std::int64_t second, F& function) const {
    std::array<std::int64_t, max_dimensions> index{};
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

  std::int64_t bytes_;
  std::array<Axis, max_dimensions> axes_{};  // Innermost first.
  std::size_t count_ = 0;
  std::array<IndexedAxis, 2> indexed_{};
};

/// Whether it is blocks whose runs are long enough for a link to move them where they lie.
bool blocks_move_directly(const Tensor& tensor) noexcept;

/// The memory of the packed bytes of `blocks` from `offset` on, as far as it is contiguous.
/// `offset` is less than its `nbytes`.
std::span<std::byte> run_at(const Tensor& blocks, std::size_t offset) noexcept;

inline bool on_cpu(const Tensor& tensor) noexcept {
  return tensor.device().type == DeviceType::cpu;
}

inline bool between_gpus(const Tensor& a, const Tensor& b) noexcept {
  return !on_cpu(a) && !on_cpu(b) && a.device() != b.device();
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

/// A message of this many tensors gets one allocation for all of them.
inline constexpr std::size_t least_tensors_in_slab = 64;

/// The shape of a uint8 tensor that has room for all of `specs`, aligned for `device`.
Shape slab_shape(std::span<const SpecView> specs, Device device);

/// Contiguous tensors in the memory of `slab`, which lives until the last of them is gone. Their
/// handles take one more allocation in all.
std::vector<Tensor> carve_slab(Tensor slab, std::span<const SpecView> specs);

}  // namespace manyworld::detail
