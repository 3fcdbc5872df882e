// GpuCopies: the copies to, from and within one GPU, and the choice of how each is made.
#pragma once

#include <span>

#include "gpu/cuda/copy_batch.hpp"

namespace manyworld::detail {

/// Thread-safe. Its calls throw Exception.
class GpuCopies {
 public:
  /// Loads the kernel.
  explicit GpuCopies(const Gpu& gpu);

  /// As Gpu's.
  void copy(std::span<const Tensor> to, std::span<const Tensor> from);

 private:
  const Gpu& gpu_;
  Workspaces workspaces_;
  const CopyKernel kernel_;
};

}  // namespace manyworld::detail
