// TensorCopier: private copies of tensors, for layers that read them after a call has returned.
#pragma once

#include <cstddef>
#include <memory>

#include "manyworld/tensor.hpp"

namespace manyworld {

namespace detail {
class TensorCopierImpl;
}

/// Unlike Tensor::clone, it reuses the memory of copies that have been dropped, since fresh pages
/// and GPU allocations cost more than the copy. Every call is thread-safe.
class MANYWORLD_API TensorCopier {
 public:
  /// Keeps up to `limit_bytes` for reuse on each device.
  explicit TensorCopier(std::size_t limit_bytes);

  /// A contiguous copy on the same device, made as by Tensor::copy_from, so `source` may change as
  /// soon as this returns. Drop a GPU copy only when no kernel uses it. Throws Exception.
  [[nodiscard]] Tensor copy(const Tensor& source, Stream stream = {}) const;

  /// Frees the memory that has not been reused for a few seconds. Call it about once a second.
  void trim() const;

 private:
  std::shared_ptr<detail::TensorCopierImpl> impl_;
};

}  // namespace manyworld
