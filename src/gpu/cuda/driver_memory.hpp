// DriverMemory: takes one GPU's memory and pinned memory from the driver, and gives it back.
//
// cuMemFree and cuMemFreeHost wait for every kernel on the GPU, and hold up launches meanwhile. So
// GPU memory comes from a stream-ordered pool, whose frees wait for nothing. Pinned memory, and the
// memory of a GPU that has no such pools, comes from slabs that are freed only while no world runs.
#pragma once

#include <memory>
#include <span>

#include "core/workers.hpp"
#include "gpu/cuda/driver.hpp"
#include "gpu/slabs.hpp"

namespace manyworld::detail {

/// Thread-safe. It lives as long as the process.
class DriverMemory {
 public:
  /// `peers` are the other GPUs that can map this one's memory.
  DriverMemory(const Gpu& gpu, bool has_pools, std::span<const int> peers);

  // These three are as Gpu's.

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes);
  [[nodiscard]] std::shared_ptr<void> allocate_pinned(std::size_t bytes);
  void finish_freeing() const;

  /// Frees the unused slabs, unless a world runs. It gives up waiting for that at `deadline`.
  void free_slabs(TimePoint deadline);

 private:
  void make_pool(std::span<const int> peers);
  void free_to_pool(CUdeviceptr address) const;
  [[nodiscard]] std::shared_ptr<void> take_from(Slabs& slabs, std::size_t bytes);
  [[nodiscard]] std::shared_ptr<void> make_gpu_slab(std::size_t bytes) const;
  [[nodiscard]] std::shared_ptr<void> make_pinned_slab(std::size_t bytes) const;
  /// Calls `free`, which waits for the whole GPU.
  void free_slab(const std::function<CUresult()>& free) const;
  void free_unused_slabs();
  void check_allocation(CUresult result, std::size_t bytes) const;

  const Driver& driver_ = Driver::get();
  const Gpu& gpu_;
  OriginProcess origin_;
  /// Null if the GPU has no pools.
  CUmemoryPool pool_ = nullptr;
  /// It has no work but the pool's allocations and frees.
  const OwnStream pool_stream_;
  Slabs gpu_slabs_{[this](std::size_t bytes) { return make_gpu_slab(bytes); }};
  Slabs pinned_slabs_{[this](std::size_t bytes) { return make_pinned_slab(bytes); }};
  const std::shared_ptr<SerialQueue> pool_frees_ = std::make_shared<SerialQueue>();
  const std::shared_ptr<SerialQueue> slab_frees_ = std::make_shared<SerialQueue>();
};

}  // namespace manyworld::detail
