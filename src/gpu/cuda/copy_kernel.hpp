// CopyKernel: the embedded kernel that copies a table of tiles, and its fallback.
#pragma once

#include <span>

#include "gpu/cuda/driver.hpp"
#include "gpu/cuda/tile.hpp"

namespace manyworld::detail {

/// Its calls need the GPU to be current, and throw Exception.
class CopyKernel {
 public:
  /// Loads the kernel and tries it out, so that no later launch is the first, which would wait for
  /// any NCCL kernel. `pinned` is at least 1 KiB of pinned host memory for that trial.
  CopyKernel(const Gpu& gpu, std::byte* pinned);

  /// False if the driver cannot compile the kernel, or if it has failed its trial.
  [[nodiscard]] bool usable() const noexcept { return function_ != nullptr; }

  /// Queues the copies, which run in any order: with one launch, or else with a call for each plane
  /// or row. The table is in pinned memory, and stays as it is until they have finished. Each side
  /// of a tile is on this GPU or in pinned memory.
  void enqueue(std::span<const Tile> table, const OwnStream& stream) const;

 private:
  CUresult launch(std::span<const Tile> table, const OwnStream& stream) const;
  bool passes_trial(const Gpu& gpu, std::byte* pinned) const;

  CUfunction function_ = nullptr;
};

}  // namespace manyworld::detail
