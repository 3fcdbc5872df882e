// GpuCopies: the copies to, from and within one GPU.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "gpu/cuda/driver.hpp"

namespace manyworld::detail {

/// Its calls are those of Gpu.
class GpuCopies {
 public:
  explicit GpuCopies(const Gpu& gpu) : gpu_(gpu) {}

  void copy(const Tensor& to, const Tensor& source);
  void copy_blocks(std::span<const Tensor> to, std::span<const Tensor> from);

 private:
  Tensor on_host_with_gaps(const Tensor& tensor);
  void copy_on_own_stream(const Tensor& to, const Tensor& from);
  void on_own_stream(const std::function<void(const OwnStream&)>& enqueue);

  const Gpu& gpu_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<OwnStream>> idle_streams_;
};

}  // namespace manyworld::detail
