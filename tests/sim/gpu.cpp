// In place of CUDA: a GPU whose memory is the host's, and whose streams take a moment.
#include "gpu/gpu.hpp"

#include <cstring>

#include "core/text.hpp"
#include "program.hpp"
#include "simulation.hpp"

namespace manyworld::detail {
namespace sim {
namespace {

class SimulatedEvent final : public GpuEvent {
 public:
  [[nodiscard]] bool fired() const override {
    if (polls_left_ == 0) return true;
    --polls_left_;
    scheduler().sleep(rng().spread(20us, 1ms));
    return false;
  }
  void wait() const override { polls_left_ = 0; }

 private:
  mutable int polls_left_ = rng().below(3);
};

class SimulatedGpu final : public Gpu {
 public:
  [[nodiscard]] Device device() const override { return {DeviceType::cuda, 0}; }
  [[nodiscard]] Uuid uuid() const override { return "simulated"; }
  [[nodiscard]] std::vector<Uuid> ipc_reach() const override { return {}; }
  void check_pointer(const void* /*data*/) const override {}

  void refuse_capture(Stream /*stream*/) const override {}
  [[nodiscard]] std::shared_ptr<const GpuEvent> mark(Stream /*stream*/) const override {
    return rng().one_in(3) ? nullptr : std::make_shared<SimulatedEvent>();
  }

  [[nodiscard]] std::shared_ptr<void> lend(std::shared_ptr<void> memory, std::size_t /*bytes*/,
                                           const FenceRule& /*rule*/) const override {
    return memory;
  }
  void record_stream(const void* /*data*/, Stream /*stream*/) const override {}

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const override {
    void* memory = ::operator new(bytes, std::nothrow);
    if (memory == nullptr) throw_error(Errc::resource_exhausted, "the GPU has no memory");
    return {memory, [](void* start) { ::operator delete(start); }};
  }
  [[nodiscard]] std::shared_ptr<void> allocate_pinned(std::size_t bytes) const override {
    return allocate(bytes);
  }
  void finish_freeing() const override {}

  void copy(std::span<const Tensor> to, std::span<const Tensor> from) override {
    for (std::size_t i = 0; i < to.size(); ++i) copy_pair(to[i], from[i]);
  }
  void run_beside_captures(const std::function<void()>& code) const override { code(); }
  void synchronize() const override {}

 private:
  static void copy_pair(const Tensor& to, const Tensor& from) {
    if (scheduler().on_worker()) maybe_interrupt(*scheduler().running());
    auto* target = static_cast<std::byte*>(to.data());
    const auto* source = static_cast<const std::byte*>(from.data());
    if (to.is_contiguous() && from.is_contiguous()) {
      return void(std::memcpy(target, source, to.nbytes()));
    }
    for (std::int64_t i = 0; i < to.numel(); ++i) {
      target[i * to.strides()[0]] = source[i * from.strides()[0]];
    }
  }
};

}  // namespace
}  // namespace sim

Gpu& open_gpu(Device /*device*/) {
  static sim::SimulatedGpu gpu;
  return gpu;
}

int count_gpus() { return 1; }
Device current_gpu() { return open_gpu({}).device(); }

}  // namespace manyworld::detail
