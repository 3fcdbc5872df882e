// A world's pools: host memory, pinned host memory for staging, and memory on its GPU.
#include "gpu/memory.hpp"

#include <array>

namespace manyworld::detail {

Memory::Memory(std::size_t limit_bytes, const Gpu* gpu)
    : gpu_(gpu),
      host_(std::make_shared<BufferPool>(limit_bytes)),
      pinned_(std::make_shared<BufferPool>(limit_bytes)),
      // The program may drop a tensor while its kernels still use it, on streams that we do not
      // know.
      device_(std::make_shared<BufferPool>(limit_bytes, [gpu] { gpu->synchronize(); })) {}

Tensor Memory::on_host(Dims shape, DType dtype) const {
  return allocate_tensor(shape, dtype, host_.get());
}

Tensor Memory::pinned(Dims shape, DType dtype, const Gpu& gpu) const {
  return tensor_in(shape, dtype, {}, [&](std::size_t bytes) {
    return pinned_->take(bytes, [&](std::size_t size) { return gpu.allocate_pinned(size); });
  });
}

Tensor Memory::on_gpu(Dims shape, DType dtype) const {
  return tensor_in(shape, dtype, gpu_->device(), [&](std::size_t bytes) {
    return device_->take(bytes, [&](std::size_t size) { return gpu_->allocate(size); });
  });
}

Tensor Memory::like(const Tensor& model) const {
  if (on_cpu(model)) return on_host(model.shape(), model.dtype());
  if (gpu_ != nullptr && gpu_->device() == model.device()) {
    return on_gpu(model.shape(), model.dtype());
  }
  return Tensor::empty(model.spec().shape, model.dtype(), model.device());
}

void Memory::age(TimePoint now) const {
  for (BufferPool* pool : {host_.get(), pinned_.get(), device_.get()}) pool->age(now);
}

std::shared_ptr<void> Memory::close() const {
  std::array held{host_->close(), pinned_->close(), device_->close()};
  if (!held[0] && !held[1] && !held[2]) return nullptr;
  const Gpu* gpu = held[1] || held[2] ? gpu_ : nullptr;
  return {host_.get(), [held = std::move(held), gpu](void*) mutable {
            held = {};
            if (gpu != nullptr) gpu->finish_freeing();
          }};
}

}  // namespace manyworld::detail
