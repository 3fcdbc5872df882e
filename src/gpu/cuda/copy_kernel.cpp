// CopyKernel: the embedded kernel that copies a table of tiles, and its fallback.
#include "gpu/cuda/copy_kernel.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <memory>
#include <numeric>

namespace manyworld::detail {
namespace {

constexpr const char* copy_kernel_ptx =
#include "copy_kernel.ptx.inc"
    ;

/// False if the driver has no call for rows with these steps.
bool enqueue_as_one_call(const Tile& tile, std::uint32_t plane, const OwnStream& stream) {
  const auto [shortest, longest] = std::minmax(tile.to.row_step, tile.from.row_step);
  if (tile.rows == 1 || shortest < tile.row_bytes() || longest > INT32_MAX) return false;
  CUDA_MEMCPY2D copy{};
  copy.dstMemoryType = copy.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
  copy.dstDevice = address_of(tile.to.at(0, plane).data());
  copy.dstPitch = static_cast<std::size_t>(tile.to.row_step);
  copy.srcDevice = address_of(tile.from.at(0, plane).data());
  copy.srcPitch = static_cast<std::size_t>(tile.from.row_step);
  copy.WidthInBytes = tile.row_bytes();
  copy.Height = tile.rows;
  const Driver& driver = Driver::get();
  const CUresult result = retrying([&] { return driver.copy_2d(&copy, stream.get()); });
  // The driver may refuse a pitch that it did not choose itself.
  if (result == CUDA_ERROR_INVALID_VALUE) return false;
  driver.check(result, "copy a strided GPU tensor");
  return true;
}

void enqueue_without_kernel(const Tile& tile, const OwnStream& stream) {
  for (std::uint32_t plane = 0; plane < tile.planes(); ++plane) {
    if (enqueue_as_one_call(tile, plane, stream)) continue;
    for (std::uint32_t row = 0; row < tile.rows; ++row) {
      stream.copy(tile.to.at(row, plane).data(), tile.from.at(row, plane).data(), tile.row_bytes());
    }
  }
}

}  // namespace

CopyKernel::CopyKernel(const Gpu& gpu, std::byte* pinned) {
  const Driver& driver = Driver::get();
  // It stays loaded as long as the GPU stays open, which is for good.
  CUmodule module = nullptr;
  if (retrying([&] { return driver.module_load(&module, copy_kernel_ptx); }) != CUDA_SUCCESS ||
      driver.module_function(&function_, module, "copy_tiles") != CUDA_SUCCESS ||
      !passes_trial(gpu, pinned)) {
    function_ = nullptr;
  }
}

void CopyKernel::enqueue(std::span<const Tile> table, const OwnStream& stream) const {
  if (usable()) return Driver::get().check(launch(table, stream), "launch the copy kernel");
  for (const Tile& tile : table) enqueue_without_kernel(tile, stream);
}

CUresult CopyKernel::launch(std::span<const Tile> table, const OwnStream& stream) const {
  constexpr std::uint32_t warp = 32;
  constexpr std::uint32_t max_threads = 256;
  const std::uint32_t most_units = std::ranges::max_element(table, {}, &Tile::units)->units;
  const std::uint32_t threads = std::min(max_threads, (most_units + warp - 1) / warp * warp);
  CUdeviceptr address = address_of(table.data());
  std::array<void*, 1> parameters{&address};
  return retrying([&] {
    return Driver::get().launch_kernel(function_, static_cast<unsigned>(table.size()), 1, 1,
                                       threads, 1, 1, 0, stream.get(), parameters.data(), nullptr);
  });
}

/// Has it swap the rows and planes of a tile, and compares the result with the CPU's.
bool CopyKernel::passes_trial(const Gpu& gpu, std::byte* pinned) const {
  constexpr std::size_t bytes = 192;
  std::byte* source = pinned + sizeof(Tile);
  std::byte* target = source + bytes;
  std::iota(reinterpret_cast<std::uint8_t*>(source), reinterpret_cast<std::uint8_t*>(target), 1);
  std::memset(target, 0, bytes);
  std::array<std::byte, bytes> expected{};
  Tile& tile =
      *std::construct_at(reinterpret_cast<Tile*>(pinned),
                         Tile{{}, {reinterpret_cast<std::intptr_t>(source), 64, 32}, 16, 2, 3, 12});
  tile.to = tile.packed_at(expected.data());
  copy_on_cpu(tile);
  tile.to = tile.packed_at(target);

  const OwnStream stream(gpu);
  if (launch({&tile, 1}, stream) != CUDA_SUCCESS) return false;
  stream.wait();
  return std::memcmp(target, expected.data(), bytes) == 0;
}

}  // namespace manyworld::detail
