// A world's memory: host memory, pinned host memory for staging, and memory on its GPU.
#include "gpu/memory.hpp"

#include "gpu/running_worlds.hpp"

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

Memory::Memory(const std::shared_ptr<SpareBuffers>& spares, std::size_t limit_bytes, const Gpu* gpu,
               bool fence_recorded_streams_only)
    : gpu_(gpu),
      // Small batches, so that the pool soon has as many buffers as it needs.
      fence_rule_{fence_recorded_streams_only, std::min(limit_bytes / 8, FenceRule().batch_bytes),
                  8},
      host_(std::make_shared<BufferPool>(spares, limit_bytes)),
      device_(gpu != nullptr ? std::make_shared<BufferPool>(spares, limit_bytes, gpu->device())
                             : nullptr) {
  RunningWorlds::get().add();
}

Memory::~Memory() {
  if (std::shared_ptr<void> clean_up = stop_running()) {
    run_on_worker([clean_up = std::move(clean_up)]() mutable { clean_up.reset(); });
  }
}

Tensor Memory::on_host(Dims shape, DType dtype) const {
  // A small tensor comes from malloc, which spares can starve too.
  return host_->before_spares([&] { return allocate_tensor(shape, dtype, host_.get()); });
}

Tensor Memory::pinned(Dims shape, DType dtype, const Gpu& gpu) const {
  return tensor_in(shape, dtype, {}, [&](std::size_t bytes) {
    return host_->before_spares([&] { return gpu.allocate_pinned(bytes); });
  });
}

Tensor Memory::on_gpu(Dims shape, DType dtype) const {
  return tensor_in(shape, dtype, gpu_->device(), [&](std::size_t bytes) {
    const auto allocate = [&](std::size_t size) { return gpu_->allocate(size); };
    return gpu_->lend(device_->take(bytes, allocate), bytes, fence_rule_);
  });
}

std::vector<Tensor> Memory::tensors_for(
    std::span<const SpecView> specs, const std::function<PoolChoice(std::size_t)>& pool_of) const {
  if (specs.size() >= least_tensors_in_slab) {
    const PoolChoice pool = pool_of(0);
    std::size_t alike = 1;
    while (alike < specs.size() && pool_of(alike) == pool) ++alike;
    if (alike == specs.size()) {
      return carve_slab(take(pool, slab_shape(specs, pool.device), uint8), specs);
    }
  }
  std::vector<Tensor> tensors;
  tensors.reserve(specs.size());
  for (std::size_t i = 0; i < specs.size(); ++i) {
    tensors.push_back(take(pool_of(i), specs[i].shape, specs[i].dtype));
  }
  return tensors;
}

Tensor Memory::take(const PoolChoice& pool, Dims shape, DType dtype) const {
  if (pool.pinned_for != nullptr) return pinned(shape, dtype, *pool.pinned_for);
  if (pool.device.type == DeviceType::cpu) return on_host(shape, dtype);
  if (gpu_ != nullptr && gpu_->device() == pool.device) return on_gpu(shape, dtype);
  return tensor_in(shape, dtype, pool.device, [&](std::size_t bytes) {
    const Gpu& other = open_gpu(pool.device);
    return other.lend(other.allocate(bytes), bytes, fence_rule_);
  });
}

std::shared_ptr<void> Memory::close_host_pool() const { return host_->close(); }

std::shared_ptr<void> Memory::close_gpu_pool() const {
  std::shared_ptr<void> held = device_ ? device_->close() : nullptr;
  if (!held) return nullptr;
  return {device_.get(), [held = std::move(held), gpu = gpu_](void*) mutable {
            held.reset();
            gpu->finish_freeing();
          }};
}

std::shared_ptr<void> Memory::stop_running() const {
  if (origin_.inherited() || !running_.exchange(false)) return nullptr;
  return RunningWorlds::get().remove();
}

}  // namespace manyworld::detail
