// Tile: a part of a copy that is small enough for one thread block.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

#include "manyworld/tensor.hpp"

namespace manyworld::detail {

/// Planes of rows, each of which is contiguous on both sides. copy_kernel.ptx reads this layout.
struct Tile {
  /// An address, and steps in bytes.
  struct Side {
    std::int64_t start = 0;
    std::int64_t row_step = 0;
    std::int64_t plane_step = 0;

    [[nodiscard]] Side at(std::int64_t row, std::int64_t plane) const noexcept {
      return {start + row * row_step + plane * plane_step, row_step, plane_step};
    }
    [[nodiscard]] std::byte* data() const noexcept { return reinterpret_cast<std::byte*>(start); }
  };

  static constexpr std::int64_t max_unit = 16;
  static constexpr std::int64_t max_units = 4096;

  [[nodiscard]] std::size_t bytes() const noexcept { return std::size_t{units} * unit; }
  [[nodiscard]] std::uint32_t row_bytes() const noexcept { return columns * unit; }
  [[nodiscard]] std::uint32_t planes() const noexcept { return units / (columns * rows); }
  /// The side that has its rows one after another at `memory`, which is aligned to `max_unit`.
  [[nodiscard]] Side packed_at(const std::byte* memory) const noexcept {
    return {reinterpret_cast<std::intptr_t>(memory), row_bytes(), std::int64_t{row_bytes()} * rows};
  }

  Side to;
  Side from;
  /// The bytes that a thread moves at a time: a power of two that divides every address and step.
  std::uint32_t unit = 0;
  /// The units in a row, the rows in a plane, and the units in all planes.
  std::uint32_t columns = 0;
  std::uint32_t rows = 0;
  std::uint32_t units = 0;
};
static_assert(sizeof(Tile) == 64);

/// Cuts a copy between tensors of one shape and dtype into tiles. They must have elements.
void cut_into_tiles(const Tensor& to, const Tensor& from,
                    const std::function<void(const Tile&)>& take);

/// Both sides are host memory.
void copy_on_cpu(const Tile& tile) noexcept;

}  // namespace manyworld::detail
