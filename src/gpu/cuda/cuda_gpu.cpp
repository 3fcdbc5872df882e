// A GPU through the CUDA driver.
#include <array>
#include <functional>
#include <future>
#include <map>
#include <mutex>

#include "core/layout.hpp"
#include "core/user_code.hpp"
#include "core/workers.hpp"
#include "gpu/cuda/copy_batch.hpp"
#include "gpu/cuda/driver.hpp"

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

/// Queues a copy as rows, which the copy engines take without a kernel of ours.
void enqueue_rows(const OwnStream& stream, const Tensor& to, const Tensor& from) {
  constexpr std::int64_t max_pitch = INT32_MAX;
  const Driver& driver = Driver::get();
  auto* target = static_cast<std::byte*>(to.data());
  const auto* source = static_cast<const std::byte*>(from.data());
  const Runs runs(to, from);
  const auto width = static_cast<std::int64_t>(runs.bytes());
  const Runs::Axis row = runs.inner();
  const bool pitched = row.size > 1 && std::min(row.first, row.second) >= width &&
                       std::max(row.first, row.second) <= max_pitch;
  if (!pitched) {
    return runs.visit(
        [&](std::int64_t a, std::int64_t b) { stream.copy(target + a, source + b, runs.bytes()); });
  }
  runs.visit_outer([&](std::int64_t a, std::int64_t b) {
    CUDA_MEMCPY2D copy{};
    copy.dstMemoryType = copy.srcMemoryType = CU_MEMORYTYPE_UNIFIED;
    copy.dstDevice = address_of(target + a);
    copy.dstPitch = static_cast<std::size_t>(row.first);
    copy.srcDevice = address_of(source + b);
    copy.srcPitch = static_cast<std::size_t>(row.second);
    copy.WidthInBytes = runs.bytes();
    copy.Height = static_cast<std::size_t>(row.size);
    const CUresult result = driver.copy_2d(&copy, stream.get());
    if (result != CUDA_ERROR_INVALID_VALUE)
      return driver.check(result, "copy a strided GPU tensor");
    // The driver may refuse a pitch that it did not choose itself.
    for (std::int64_t i = 0; i < row.size; ++i) {
      stream.copy(target + a + i * row.first, source + b + i * row.second, runs.bytes());
    }
  });
}

Reach reach_in(const Tensor& tensor) {
  return reach_of(tensor.shape(), tensor.strides()).value_or(Reach{});
}

/// Whether a GPU tensor comes in small runs that cover much of its extent, as a transposed one
/// does.
bool is_finely_strided(const Tensor& tensor) {
  if (on_cpu(tensor) || tensor.is_contiguous()) return false;
  const Reach reach = reach_in(tensor);
  const Tensor row_major = Tensor::borrow(tensor.data(), tensor.spec().shape, tensor.dtype());
  return Runs(row_major, tensor).bytes() < 256 && (reach.high - reach.low) / 16 < tensor.numel();
}

bool is_scattered_on_cpu(const Tensor& tensor) { return on_cpu(tensor) && !tensor.is_contiguous(); }

class CudaGpu final : public Gpu {
 public:
  explicit CudaGpu(int index) : index_(index), handle_(handle_of(index)) {
    driver_.check(driver_.retain_primary_context(&context_, handle_),
                  cat("open ", to_string(cuda(index))));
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

  void copy(const Tensor& to, const Tensor& source) override {
    if (to.is_blocks() || source.is_blocks()) return copy_blocks({&to, 1}, {&source, 1});
    // The CPU packs and unpacks far faster than the copy engines move single elements.
    const Tensor from = is_finely_strided(source) ? on_host_with_gaps(source) : source;
    if (on_cpu(from) && on_cpu(to)) return copy_elements(to, from);
    const bool pack = is_scattered_on_cpu(from);
    const bool unpack = is_scattered_on_cpu(to);
    const Tensor packed =
        pack || unpack ? allocate_tensor(to.shape(), to.dtype(), nullptr) : Tensor();
    if (pack) copy_elements(packed, from);
    copy_on_own_stream(unpack ? packed : to, pack ? packed : from);
    if (unpack) copy_elements(to, packed);
  }

  void copy_blocks(std::span<const Tensor> to, std::span<const Tensor> from) override {
    const auto on_host = [](const Tensor& tensor) {
      return allocate_tensor(tensor.shape(), tensor.dtype(), nullptr);
    };
    // As in `copy`, the CPU packs and unpacks what is scattered in its own memory.
    std::vector<Tensor> targets(to.begin(), to.end());
    std::vector<Tensor> sources(from.begin(), from.end());
    for (std::size_t i = 0; i < to.size(); ++i) {
      if (is_scattered_on_cpu(to[i])) targets[i] = on_host(to[i]);
      if (!is_scattered_on_cpu(from[i])) continue;
      sources[i] = on_host(from[i]);
      copy_elements(sources[i], from[i]);
    }
    on_own_stream([&](const OwnStream& stream) {
      CopyBatch batch(stream);
      for (std::size_t i = 0; i < to.size(); ++i) batch.add(targets[i], sources[i]);
      batch.enqueue();
    });
    for (std::size_t i = 0; i < to.size(); ++i) {
      if (is_scattered_on_cpu(to[i])) copy_elements(to[i], targets[i]);
    }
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

  /// The same layout over a host copy of all the memory that the tensor spans.
  Tensor on_host_with_gaps(const Tensor& tensor) {
    const Reach reach = reach_in(tensor);
    const Shape extent{reach.high - reach.low + 1};
    const auto element = static_cast<std::int64_t>(element_bytes(tensor.dtype()));
    const Tensor whole = Tensor::empty(extent, tensor.dtype());
    copy_on_own_stream(
        whole, Tensor::borrow(static_cast<std::byte*>(tensor.data()) + reach.low * element, extent,
                              tensor.dtype(), {}, tensor.device()));
    return whole.view(tensor.spec().shape, {tensor.strides().begin(), tensor.strides().end()},
                      -reach.low);
  }

  void copy_on_own_stream(const Tensor& to, const Tensor& from) {
    on_own_stream([&](const OwnStream& stream) {
      if (!to.is_contiguous() || !from.is_contiguous()) return enqueue_rows(stream, to, from);
      stream.copy(to.data(), from.data(), to.nbytes());
    });
  }

  /// Copies that overlap in time get a stream each, so that no world waits for another's.
  void on_own_stream(const std::function<void(const OwnStream&)>& enqueue) {
    std::unique_ptr<OwnStream> stream;
    if (const std::lock_guard lock(mutex_); !idle_streams_.empty()) {
      stream = std::move(idle_streams_.back());
      idle_streams_.pop_back();
    }
    if (!stream) stream = std::make_unique<OwnStream>(*this);
    const CurrentGpu current(*this);
    stream->run([&] { enqueue(*stream); });
    const std::lock_guard lock(mutex_);
    if (idle_streams_.size() < max_idle_streams) idle_streams_.push_back(std::move(stream));
  }

  static constexpr std::size_t max_idle_streams = 4;

  const Driver& driver_ = Driver::get();
  OriginProcess origin_;
  int index_;
  CUdevice handle_;
  CUcontext context_ = nullptr;
  std::shared_ptr<SerialQueue> frees_ = std::make_shared<SerialQueue>();
  std::mutex mutex_;
  std::vector<std::unique_ptr<OwnStream>> idle_streams_;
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
