// CopyBatch: many copies that go to the driver in one call.
#pragma once

#include <vector>

#include "gpu/cuda/driver.hpp"

namespace manyworld::detail {

/// Its calls need the GPU to be current, and throw Exception. Before CUDA 12.8, in the driver or in
/// the headers of the build, each copy is a call of its own.
class CopyBatch {
 public:
  explicit CopyBatch(const OwnStream& stream) : stream_(stream) {}

  /// Adds the runs of two tensors of one shape and dtype. A very long batch is queued in parts.
  void add(const Tensor& to, const Tensor& from);
  /// Queues what has been added. The copies run in any order.
  void enqueue();

 private:
  void add_run(CUdeviceptr to, CUdeviceptr from, std::size_t bytes);
  /// False if the driver has no batches.
  bool enqueue_as_one();

  const OwnStream& stream_;
  std::vector<CUdeviceptr> targets_;
  std::vector<CUdeviceptr> sources_;
  std::vector<std::size_t> sizes_;
};

}  // namespace manyworld::detail
