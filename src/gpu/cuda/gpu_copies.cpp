// GpuCopies: the copies to, from and within one GPU, and the choice of how each is made.
#include "gpu/cuda/gpu_copies.hpp"

#include <array>

#include "core/layout.hpp"

namespace manyworld::detail {
namespace {

/// From this size on, a contiguous tensor is worth a call of its own, which the copy engines can
/// take without a thread block.
constexpr std::size_t least_bytes_for_own_call = std::size_t{4} << 20U;

/// Tells which host tensors a kernel can use where they lie. Those of one allocation cost one call.
class PinnedRange {
 public:
  bool holds(const Tensor& tensor) {
    // Small accesses across PCIe are slow, so the CPU packs what is scattered in its memory.
    if (!tensor.is_contiguous()) return false;
    if (!covers(tensor)) look_up(address_of(tensor.data()));
    return covers(tensor);
  }

 private:
  [[nodiscard]] bool covers(const Tensor& tensor) const {
    const CUdeviceptr address = address_of(tensor.data());
    return address >= start_ && address + tensor.nbytes() <= start_ + bytes_;
  }

  void look_up(CUdeviceptr address) {
    std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_POINTER,
                          CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    unsigned type = 0;
    CUdeviceptr on_gpu = 0;
    start_ = bytes_ = 0;
    std::array<void*, 4> values{&type, &on_gpu, &start_, &bytes_};
    const CUresult result = Driver::get().pointer_attributes(attributes.size(), attributes.data(),
                                                             values.data(), address);
    // Memory that the program has registered can have another address on the GPU.
    if (result != CUDA_SUCCESS || type != CU_MEMORYTYPE_HOST || on_gpu != address) bytes_ = 0;
  }

  CUdeviceptr start_ = 0;
  std::size_t bytes_ = 0;
};

CopyKernel load_copy_kernel(const Gpu& gpu, Workspaces& workspaces) {
  const CurrentGpu current(gpu);
  return {gpu, workspaces.borrow()->bounce.data()};
}

/// Without peer access, no other call copies mapped memory or that of a stream-ordered pool.
void enqueue_between_gpus(const Tensor& to, const Tensor& from, const OwnStream& stream) {
  const Driver& driver = Driver::get();
  CUcontext target = context_of(open_gpu(to.device()));
  CUcontext source = context_of(open_gpu(from.device()));
  driver.check(retrying([&] {
                 return driver.copy_peer(address_of(to.data()), target, address_of(from.data()),
                                         source, to.nbytes(), stream.get());
               }),
               "copy between two GPUs");
}

void add_tiles(const Tensor& to, const Tensor& from, PinnedRange& pinned, CopyBatch& batch) {
  auto add = &CopyBatch::add;
  if (on_cpu(from) && !pinned.holds(from)) add = &CopyBatch::add_from_host;
  if (on_cpu(to) && !pinned.holds(to)) add = &CopyBatch::add_to_host;
  cut_into_tiles(to, from, [&](const Tile& tile) { (batch.*add)(tile); });
}

}  // namespace

GpuCopies::GpuCopies(const Gpu& gpu) : gpu_(gpu), kernel_(load_copy_kernel(gpu, workspaces_)) {}

void GpuCopies::copy(std::span<const Tensor> to, std::span<const Tensor> from) {
  // Copies that overlap in time get a stream each, so that no world waits for another's.
  const OwnStream stream(gpu_);
  const CurrentGpu current(gpu_);
  CopyBatch batch(kernel_, workspaces_, stream);
  PinnedRange pinned;
  const bool batches_contiguous = to.size() > 1 && kernel_.usable();
  stream.run([&] {
    for (std::size_t i = 0; i < to.size(); ++i) {
      if (between_gpus(to[i], from[i])) {
        enqueue_between_gpus(to[i], from[i], stream);
      } else if (to[i].is_contiguous() && from[i].is_contiguous() &&
                 (!batches_contiguous || to[i].nbytes() >= least_bytes_for_own_call)) {
        stream.copy(to[i].data(), from[i].data(), to[i].nbytes());
      } else {
        add_tiles(to[i], from[i], pinned, batch);
      }
    }
    batch.run();
  });
}

}  // namespace manyworld::detail
