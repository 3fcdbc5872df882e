// Finding and preparing GPUs. CUDA and NCCL are loaded on first use.
#pragma once

#include <memory>
#include <utility>

#include "manyworld/dtype.hpp"
#include "manyworld/fwd.hpp"
#include "manyworld/result.hpp"

namespace manyworld {

/// The number of CUDA devices, which is at least 1, or `unavailable` and the reason.
MANYWORLD_API Result<int> gpu_count();

/// Pays now for loading CUDA, making the device's context and, if NCCL is installed, its first
/// communicator. That takes half a second or more, so a replacement does it before `join`.
MANYWORLD_API Result<void> warm_up(Device device);

/// Says that work in `stream` uses `tensor`, which a world has received. Its memory is not used
/// again before the work that is in `stream` when the tensor is dropped has finished, so the stream
/// must live until then. Only a world with `fence_recorded_streams_only` needs this.
MANYWORLD_API Result<void> record_stream(const Tensor& tensor, Stream stream);

/// While one lives, Manyworld starts nothing on its GPU that would spoil the capture of a CUDA
/// graph: NCCL connects and frees nothing, and nobody waits for the whole GPU. What needs a new
/// NCCL connection waits until it ends, so do not wait for that inside it.
class [[nodiscard]] GpuPause {
 public:
  GpuPause() = default;
  explicit GpuPause(std::shared_ptr<void> hold) noexcept : hold_(std::move(hold)) {}
  GpuPause(GpuPause&&) noexcept = default;
  GpuPause& operator=(GpuPause&&) noexcept = default;

  /// Ends the pause before the destructor does.
  void end() noexcept { hold_.reset(); }

 private:
  std::shared_ptr<void> hold_;
};

/// Blocks until what is under way of that kind has finished, or fails with `timeout`. Pauses can
/// overlap, on any threads.
MANYWORLD_API Result<GpuPause> pause_gpu(Device device,
                                         Duration timeout = std::chrono::seconds(60));

}  // namespace manyworld
