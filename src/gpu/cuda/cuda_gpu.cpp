// A GPU through the CUDA driver.
#include <array>
#include <map>
#include <mutex>

#include "core/layout.hpp"
#include "gpu/cuda/driver.hpp"
#include "gpu/cuda/driver_memory.hpp"
#include "gpu/cuda/gpu_copies.hpp"
#include "gpu/cuda/program_streams.hpp"
#include "gpu/gpu_gate.hpp"
#include "gpu/loans.hpp"
#include "gpu/running_worlds.hpp"

namespace manyworld::detail {
namespace {

CUdevice handle_of(int index) {
  const Driver& driver = Driver::get();
  CUdevice device = 0;
  driver.check(driver.device_get(&device, index), "find the GPU");
  return device;
}

Gpu::Uuid uuid_of(CUdevice device) {
  const Driver& driver = Driver::get();
  CUuuid uuid{};
  driver.check(driver.device_uuid(&uuid, device), "read the GPU's UUID");
  return {uuid.bytes, sizeof uuid.bytes};
}

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int index) : index_(index), handle_(handle_of(index)) {
    driver_.check(driver_.retain_primary_context(&context_, handle_),
                  cat("open ", to_string(cuda(index))));
    memory_ = std::make_unique<DriverMemory>(*this, has(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED),
                                             peers());
    copies_ = std::make_unique<GpuCopies>(*this);
    RunningWorlds::get().after_the_last([this] { release_dropped_memory(); });
  }

  [[nodiscard]] CUcontext context() const noexcept { return context_; }
  [[nodiscard]] Device device() const override { return cuda(index_); }
  [[nodiscard]] Uuid uuid() const override { return uuid_of(handle_); }

  [[nodiscard]] std::vector<Uuid> ipc_reach() const override {
    if (!has(CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED) ||
        !has(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED)) {
      return {};
    }
    std::vector<Uuid> reach{uuid()};
    for (int index = 0, count = count_gpus(); index < count; ++index) {
      const CUdevice other = handle_of(index);
      int peer = 0;
      if (index != index_) driver_.can_access_peer(&peer, handle_, other);
      if (peer != 0) reach.push_back(uuid_of(other));
    }
    return reach;
  }

  void check_pointer(const void* data) const override {
    std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
                          CU_POINTER_ATTRIBUTE_IS_MANAGED};
    unsigned type = 0;
    int ordinal = -1;
    unsigned managed = 0;
    std::array<void*, 3> values{&type, &ordinal, &managed};
    const CurrentGpu current(*this);
    driver_.check(driver_.pointer_attributes(attributes.size(), attributes.data(), values.data(),
                                             address_of(data)),
                  "look up a pointer");
    if (managed != 0 || (type == CU_MEMORYTYPE_DEVICE && ordinal == index_)) return;
    throw_error(Errc::invalid_argument, "a tensor says that it is on ", to_string(device()),
                ", but its pointer is to ",
                type == CU_MEMORYTYPE_DEVICE ? to_string(cuda(ordinal)) : "host memory");
  }

  void refuse_capture(Stream stream) const override { refuse_capturing_stream(*this, stream); }

  [[nodiscard]] std::shared_ptr<const GpuEvent> mark(Stream stream) const override {
    return mark_stream(*this, stream);
  }

  [[nodiscard]] std::shared_ptr<void> lend(std::shared_ptr<void> memory, std::size_t bytes,
                                           const FenceRule& rule) const override {
    return loans_->lend(std::move(memory), bytes, rule);
  }

  void record_stream(const void* data, Stream stream) const override {
    loans_->record_stream(data, stream_to_mark_later(*this, stream));
  }

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const override {
    try {
      return memory_->allocate(bytes);
    } catch (const Exception& error) {
      if (error.code() != Errc::resource_exhausted) throw;
    }
    release_dropped_memory();
    return memory_->allocate(bytes);
  }

  [[nodiscard]] std::shared_ptr<void> allocate_pinned(std::size_t bytes) const override {
    return memory_->allocate_pinned(bytes);
  }

  void finish_freeing() const override { memory_->finish_freeing(); }

  void copy(std::span<const Tensor> to, std::span<const Tensor> from) override {
    copies_->copy(to, from);
  }

  void run_beside_captures(const std::function<void()>& code) const override {
    const CurrentGpu current(*this);
    code();
  }

  void synchronize() const override {
    const CurrentGpu current(*this);
    const CudaEvent event(*this);
    driver_.check(retrying([&] { return begin_fence(event); }), "wait for the GPU");
    event.wait();
  }

 private:
  [[nodiscard]] bool has(CUdevice_attribute attribute) const {
    int value = 0;
    return driver_.device_attribute(&value, attribute, handle_) == CUDA_SUCCESS && value != 0;
  }

  /// The other GPUs that can map this one's memory.
  [[nodiscard]] std::vector<int> peers() const {
    std::vector<int> found;
    for (int index = 0, count = count_gpus(); index < count; ++index) {
      int can = 0;
      if (index != index_) driver_.can_access_peer(&can, handle_of(index), handle_);
      if (can != 0) found.push_back(index);
    }
    return found;
  }

  /// Makes `event` fire no sooner than all work that is now on the GPU has finished.
  [[nodiscard]] CUresult begin_fence(const CudaEvent& event) const {
    const GpuGate::Hold hold = GpuGate::of(device()).fence();
    if (driver_.context_record_event != nullptr) {
      const CUresult result = driver_.context_record_event(context_, event.get());
      if (result != CUDA_ERROR_NOT_SUPPORTED) return result;
    }
    // This spins a core, and keeps a pause from starting, for as long as the work lasts.
    return driver_.context_synchronize();
  }

  /// The wait has a limit, since the caller may be what a kernel or a pause is waiting for.
  void release_dropped_memory() const {
    const bool paused = GpuGate::of(device()).paused();
    const TimePoint deadline = Clock::now() + std::chrono::seconds(paused ? 0 : 5);
    loans_->reclaim(deadline);
    memory_->finish_freeing();
    memory_->free_slabs(deadline);
  }

  const Driver& driver_ = Driver::get();
  int index_;
  CUdevice handle_;
  CUcontext context_ = nullptr;
  std::unique_ptr<DriverMemory> memory_;
  std::unique_ptr<Loans> loans_ = std::make_unique<Loans>(*this);
  /// Made last, since it uses the GPU.
  std::unique_ptr<GpuCopies> copies_;
};

/// Opening one GPU can take a second, which must not hold up those that are open.
struct Gpus {
  struct Entry {
    std::mutex opening;
    std::unique_ptr<CudaGpu> gpu;
  };

  std::mutex mutex;
  std::map<int, Entry> entries;
};

}  // namespace

CUcontext context_of(const Gpu& gpu) { return static_cast<const CudaGpu&>(gpu).context(); }

int count_gpus() {
  const Driver& driver = Driver::get();
  int count = 0;
  driver.check(driver.device_count(&count), "count the GPUs");
  if (count == 0) throw_error(Errc::unavailable, "CUDA finds no GPU");
  return count;
}

Gpu& open_gpu(Device device) {
  if (device.type != DeviceType::cuda) {
    throw_error(Errc::unavailable, to_string(device), " is not a CUDA device");
  }
  if (const int count = count_gpus(); device.index < 0 || device.index >= count) {
    throw_error(Errc::invalid_argument, "the device ", to_string(device),
                " does not exist: this process sees cuda:0 to ", to_string(cuda(count - 1)));
  }
  auto& gpus = per_process<Gpus>();
  std::unique_lock lock(gpus.mutex);
  Gpus::Entry& entry = gpus.entries[device.index];
  lock.unlock();
  const std::lock_guard opening(entry.opening);
  if (!entry.gpu) entry.gpu = std::make_unique<CudaGpu>(device.index);
  return *entry.gpu;
}

Device current_gpu() {
  CUdevice current = 0;
  if (Driver::get().context_device(&current) == CUDA_SUCCESS) {
    for (int index = 0, count = count_gpus(); index < count; ++index) {
      if (handle_of(index) == current) return cuda(index);
    }
  }
  return cuda(0);
}

}  // namespace manyworld::detail
