// A world's pools: host memory, pinned host memory for staging, and memory on its GPU.
#pragma once

#include <memory>

#include "core/buffer_pool.hpp"
#include "core/control_loop.hpp"
#include "core/layout.hpp"
#include "gpu/gpu.hpp"

namespace manyworld::detail {

/// A manager's spares, which `loop` ages until `set_alarm(nullptr)`.
std::shared_ptr<SpareBuffers> make_ageing_spares(ControlLoop& loop,
                                                 std::shared_ptr<const MemoryBudget> budget);

/// Thread-safe. Its calls throw Exception.
class Memory {
 public:
  /// `gpu` is null for a world without one. Each pool leaves up to `limit_bytes` in `spares`.
  Memory(const std::shared_ptr<SpareBuffers>& spares, std::size_t limit_bytes, const Gpu* gpu);

  /// It does not block.
  [[nodiscard]] Tensor on_host(Dims shape, DType dtype) const;
  /// These two may block.
  [[nodiscard]] Tensor pinned(Dims shape, DType dtype, const Gpu& gpu) const;
  [[nodiscard]] Tensor on_gpu(Dims shape, DType dtype) const;
  /// Contiguous, with the shape, dtype and device of `model`.
  [[nodiscard]] Tensor like(const Tensor& model) const;

  /// As BufferPool's. Dropping what the second returns waits for the GPU.
  [[nodiscard]] std::shared_ptr<void> close_host_pool() const;
  [[nodiscard]] std::shared_ptr<void> close_gpu_pools() const;

 private:
  const Gpu* gpu_;
  std::shared_ptr<BufferPool> host_;
  std::shared_ptr<BufferPool> pinned_;
  /// Null without a GPU.
  std::shared_ptr<BufferPool> device_;
};

}  // namespace manyworld::detail
