// A world's memory: host memory, pinned host memory for staging, and memory on its GPU.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/buffer_pool.hpp"
#include "core/control_loop.hpp"
#include "core/layout.hpp"
#include "gpu/gpu.hpp"

namespace manyworld::detail {

/// A manager's spares, which `loop` ages until `set_alarm(nullptr)`.
std::shared_ptr<SpareBuffers> make_ageing_spares(ControlLoop& loop,
                                                 std::shared_ptr<const MemoryBudget> budget);

/// Where the library's own memory for a tensor comes from.
struct PoolChoice {
  Device device;
  /// Set for pinned host memory: the GPU that it is on its way to or from.
  const Gpu* pinned_for = nullptr;

  friend bool operator==(const PoolChoice&, const PoolChoice&) = default;
};

/// Thread-safe. Its calls throw Exception. The world counts among RunningWorlds while this lives,
/// or until `stop_running`.
class Memory {
 public:
  /// `gpu` is null for a world without one. Each pool leaves up to `limit_bytes` in `spares`.
  Memory(const std::shared_ptr<SpareBuffers>& spares, std::size_t limit_bytes, const Gpu* gpu,
         bool fence_recorded_streams_only = false);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  /// It does not block.
  [[nodiscard]] Tensor on_host(Dims shape, DType dtype) const;
  /// These two may block.
  [[nodiscard]] Tensor pinned(Dims shape, DType dtype, const Gpu& gpu) const;
  [[nodiscard]] Tensor on_gpu(Dims shape, DType dtype) const;
  /// A tensor for each spec, from `pool_of(i)`. Many from one pool share an allocation.
  [[nodiscard]] std::vector<Tensor> tensors_for(
      std::span<const SpecView> specs, const std::function<PoolChoice(std::size_t)>& pool_of) const;

  /// As BufferPool's. Dropping what the second returns may block.
  [[nodiscard]] std::shared_ptr<void> close_host_pool() const;
  [[nodiscard]] std::shared_ptr<void> close_gpu_pool() const;
  /// Call it once the world has no work left on any GPU. As RunningWorlds::remove, but only once.
  [[nodiscard]] std::shared_ptr<void> stop_running() const;

 private:
  [[nodiscard]] Tensor take(const PoolChoice& pool, Dims shape, DType dtype) const;

  const Gpu* gpu_;
  FenceRule fence_rule_;
  std::shared_ptr<BufferPool> host_;
  /// Null without a GPU.
  std::shared_ptr<BufferPool> device_;
  OriginProcess origin_;
  mutable std::atomic<bool> running_{true};
};

}  // namespace manyworld::detail
