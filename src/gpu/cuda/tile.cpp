// Tile: a part of a copy that is small enough for one thread block.
#include "gpu/cuda/tile.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "core/layout.hpp"

namespace manyworld::detail {
namespace {

/// A tile of any size.
struct Box {
  Tile::Side to;
  Tile::Side from;
  std::int64_t row_bytes = 0;
  std::int64_t rows = 1;
  std::int64_t planes = 1;
};

std::int64_t widest_unit(const Box& box) {
  std::int64_t bits = Tile::max_unit | box.row_bytes;
  for (const Tile::Side& side : {box.to, box.from}) {
    bits |= side.start | side.row_step | side.plane_step;
  }
  return bits & -bits;
}

void cut_box(const Box& box, const std::function<void(const Tile&)>& take) {
  const std::int64_t unit = widest_unit(box);
  const std::int64_t all_columns = box.row_bytes / unit;
  const std::int64_t most_columns = std::min(all_columns, Tile::max_units);
  const std::int64_t most_rows = std::min(box.rows, Tile::max_units / most_columns);
  const std::int64_t most_planes = Tile::max_units / (most_columns * most_rows);
  for (std::int64_t plane = 0; plane < box.planes; plane += most_planes) {
    const std::int64_t planes = std::min(most_planes, box.planes - plane);
    for (std::int64_t row = 0; row < box.rows; row += most_rows) {
      const std::int64_t rows = std::min(most_rows, box.rows - row);
      for (std::int64_t column = 0; column < all_columns; column += most_columns) {
        const std::int64_t columns = std::min(most_columns, all_columns - column);
        Tile tile{box.to.at(row, plane),
                  box.from.at(row, plane),
                  static_cast<std::uint32_t>(unit),
                  static_cast<std::uint32_t>(columns),
                  static_cast<std::uint32_t>(rows),
                  static_cast<std::uint32_t>(columns * rows * planes)};
        tile.to.start += column * unit;
        tile.from.start += column * unit;
        take(tile);
      }
    }
  }
}

}  // namespace

void cut_into_tiles(const Tensor& to, const Tensor& from,
                    const std::function<void(const Tile&)>& take) {
  const auto target = reinterpret_cast<std::intptr_t>(to.data());
  const auto source = reinterpret_cast<std::intptr_t>(from.data());
  if (to.is_contiguous() && from.is_contiguous()) {
    // A few odd bytes at the end must not narrow the unit of all the others.
    const auto bytes = static_cast<std::int64_t>(to.nbytes());
    const std::int64_t even = bytes - bytes % Tile::max_unit;
    if (even != 0) cut_box({{target}, {source}, even}, take);
    if (even != bytes) cut_box({{target + even}, {source + even}, bytes - even}, take);
    return;
  }
  Runs runs(to, from);
  Runs::Axis row = runs.take_longest_axis();
  Runs::Axis plane = runs.take_longest_axis();
  // Neighbouring threads should touch neighbouring bytes, most of all across PCIe.
  const auto step = on_cpu(from) ? &Runs::Axis::second : &Runs::Axis::first;
  if (plane.size > 1 && std::abs(plane.*step) < std::abs(row.*step)) std::swap(row, plane);
  runs.visit([&](std::int64_t a, std::int64_t b) {
    cut_box({{target + a, row.first, plane.first},
             {source + b, row.second, plane.second},
             static_cast<std::int64_t>(runs.bytes()),
             row.size,
             plane.size},
            take);
  });
}

void copy_on_cpu(const Tile& tile) noexcept {
  for (std::uint32_t plane = 0, planes = tile.planes(); plane < planes; ++plane) {
    for (std::uint32_t row = 0; row < tile.rows; ++row) {
      std::memcpy(tile.to.at(row, plane).data(), tile.from.at(row, plane).data(), tile.row_bytes());
    }
  }
}

}  // namespace manyworld::detail
