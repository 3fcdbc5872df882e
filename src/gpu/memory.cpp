// A world's pools: host memory, pinned host memory for staging, and memory on its GPU.
#include "gpu/memory.hpp"

#include <array>

namespace manyworld::detail {

std::shared_ptr<SpareBuffers> make_ageing_spares(ControlLoop& loop,
                                                 std::shared_ptr<const MemoryBudget> budget) {
  auto spares = std::make_shared<SpareBuffers>(std::move(budget));
  auto timer = std::make_shared<Timer>(loop, [weak = std::weak_ptr(spares)] {
    if (const auto strong = weak.lock()) strong->age(Clock::now());
  });
  spares->set_alarm([timer = std::move(timer)](TimePoint due) { timer->arm(due); });
  return spares;
}

Memory::Memory(const std::shared_ptr<SpareBuffers>& spares, std::size_t limit_bytes, const Gpu* gpu)
    : gpu_(gpu),
      host_(std::make_shared<BufferPool>(spares, limit_bytes)),
      pinned_(std::make_shared<BufferPool>(spares, limit_bytes, MemoryKind{.pinned = true})) {
  if (gpu == nullptr) return;
  // The program may drop a tensor while its kernels still use it, on streams that we do not know.
  device_ = std::make_shared<BufferPool>(spares, limit_bytes, MemoryKind{gpu->device()},
                                         [gpu] { gpu->synchronize(); });
}

Tensor Memory::on_host(Dims shape, DType dtype) const {
  // A small tensor comes from malloc, which spares can starve too.
  return host_->before_spares([&] { return allocate_tensor(shape, dtype, host_.get()); });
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

std::shared_ptr<void> Memory::close_host_pool() const { return host_->close(); }

std::shared_ptr<void> Memory::close_gpu_pools() const {
  std::array held{pinned_->close(), device_ ? device_->close() : nullptr};
  if (!held[0] && !held[1]) return nullptr;
  return {pinned_.get(), [held = std::move(held), gpu = gpu_](void*) mutable {
            held = {};
            if (gpu != nullptr) gpu->finish_freeing();
          }};
}

}  // namespace manyworld::detail
