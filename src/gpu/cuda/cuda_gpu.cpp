// A GPU through the CUDA driver.
#include <array>
#include <future>
#include <map>
#include <mutex>

#include "core/layout.hpp"
#include "core/user_code.hpp"
#include "core/workers.hpp"
#include "gpu/cuda/driver.hpp"
#include "gpu/cuda/gpu_copies.hpp"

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
    copies_ = std::make_unique<GpuCopies>(*this);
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

  [[nodiscard]] std::shared_ptr<const GpuEvent> mark(Stream stream) const override {
    auto event = std::make_shared<CudaEvent>(*this, static_cast<CUstream>(stream.handle));
    if (event->fired()) return nullptr;
    // Destroying it is a CUDA call, and the last holder may be the control thread.
    const GpuEvent* pointer = event.get();
    return {pointer,
            [event = std::move(event)](const GpuEvent*) mutable { dispose(std::move(event)); }};
  }

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const override {
    const CurrentGpu current(*this);
    CUdeviceptr address = 0;
    driver_.check(patiently([&] { return driver_.allocate(&address, bytes); }),
                  cat("allocate ", bytes, " bytes of GPU memory on ", to_string(device())));
    return owning(reinterpret_cast<void*>(address),
                  [this](void* memory) { driver_.free(address_of(memory)); });
  }

  [[nodiscard]] std::shared_ptr<void> allocate_pinned(std::size_t bytes) const override {
    const CurrentGpu current(*this);
    void* start = nullptr;
    driver_.check(
        patiently([&] { return driver_.allocate_host(&start, bytes, CU_MEMHOSTALLOC_PORTABLE); }),
        cat("allocate ", bytes, " bytes of pinned host memory"));
    return owning(start, [this](void* memory) { driver_.free_host(memory); });
  }

  void finish_freeing() const override {
    const auto reached = std::make_shared<std::promise<void>>();
    const std::future<void> done = reached->get_future();
    frees_->post([reached] { reached->set_value(); });
    done.wait();
  }

  void copy(const Tensor& to, const Tensor& from) override { copies_->copy(to, from); }

  void copy_blocks(std::span<const Tensor> to, std::span<const Tensor> from) override {
    copies_->copy_blocks(to, from);
  }

  void synchronize() const override {
    const CurrentGpu current(*this);
    driver_.check(driver_.context_synchronize(), "wait for the GPU");
  }

 private:
  [[nodiscard]] bool has(CUdevice_attribute attribute) const {
    int value = 0;
    return driver_.device_attribute(&value, attribute, handle_) == CUDA_SUCCESS && value != 0;
  }

  /// Tries an allocation again if memory is short while some is still waiting to be freed.
  template <class Allocate>
  CUresult patiently(Allocate attempt) const {
    const CUresult result = attempt();
    if (result != CUDA_ERROR_OUT_OF_MEMORY) return result;
    finish_freeing();
    return attempt();
  }

  /// A free waits for every kernel on the GPU, so it has a queue that nothing else waits in.
  template <class Free>
  std::shared_ptr<void> owning(void* start, Free free) const {
    return {start, [this, free](void* memory) {
              if (origin_.inherited()) return;
              frees_->post([this, free, memory] {
                const CurrentGpu current(*this, std::nothrow);
                if (current.active()) free(memory);
              });
            }};
  }

  const Driver& driver_ = Driver::get();
  OriginProcess origin_;
  int index_;
  CUdevice handle_;
  CUcontext context_ = nullptr;
  std::shared_ptr<SerialQueue> frees_ = std::make_shared<SerialQueue>();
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
