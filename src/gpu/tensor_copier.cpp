// Copies tensors into pooled memory, with one pool for each device.
#include <map>
#include <mutex>

#include "core/buffer_pool.hpp"
#include "core/layout.hpp"
#include "core/text.hpp"
#include "gpu/gpu.hpp"
#include "manyworld/copier.hpp"

namespace manyworld {
namespace detail {

class TensorCopierImpl {
 public:
  explicit TensorCopierImpl(std::size_t limit_bytes)
      : limit_bytes_(limit_bytes), host_pool_(std::make_shared<BufferPool>(limit_bytes)) {}

  Tensor copy(const Tensor& source, Stream stream) {
    if (origin_.inherited()) throw Exception(forked_error());
    if (!source.defined()) throw_error(Errc::invalid_argument, "the tensor is undefined");
    if (on_cpu(source)) {
      Tensor target = allocate_tensor(source.shape(), source.dtype(), host_pool_.get());
      copy_elements(target, source);
      return target;
    }
    Tensor target =
        tensor_in(source.shape(), source.dtype(), source.device(), [&](std::size_t bytes) {
          const Gpu& gpu = open_gpu(source.device());
          return pool_of(gpu).take(bytes, [&](std::size_t size) { return gpu.allocate(size); });
        });
    target.copy_from(source, stream);
    return target;
  }

  void trim() {
    if (origin_.inherited()) return;
    const TimePoint now = Clock::now();
    host_pool_->age(now);
    const std::lock_guard lock(mutex_);
    for (const auto& [gpu, pool] : gpu_pools_) pool->age(now);
  }

 private:
  BufferPool& pool_of(const Gpu& gpu) {
    const std::lock_guard lock(mutex_);
    if (!gpu_pools_.contains(&gpu)) {
      gpu_pools_.emplace(&gpu, std::make_shared<BufferPool>(limit_bytes_));
    }
    return *gpu_pools_.at(&gpu);
  }

  OriginProcess origin_;
  std::size_t limit_bytes_;
  std::shared_ptr<BufferPool> host_pool_;
  std::mutex mutex_;
  std::map<const Gpu*, std::shared_ptr<BufferPool>> gpu_pools_;
};

}  // namespace detail

TensorCopier::TensorCopier(std::size_t limit_bytes)
    : impl_(std::make_shared<detail::TensorCopierImpl>(limit_bytes)) {
  detail::watch_for_forks();
}

Tensor TensorCopier::copy(const Tensor& source, Stream stream) const {
  return impl_->copy(source, stream);
}

void TensorCopier::trim() const { impl_->trim(); }

}  // namespace manyworld
