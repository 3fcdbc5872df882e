// The driver's entry points for copying and filling memory.
#include <algorithm>
#include <cstring>

#include "memory.hpp"

namespace gpu_double {
namespace {

constexpr std::size_t chunk_size = std::size_t{256} << 10U;

struct Rows {
  CUdeviceptr address = 0;
  std::size_t pitch = 0;
  /// Null for the stream's.
  const Context* context = nullptr;
};

CUresult copy(Rows to, Rows from, std::size_t width, std::size_t height, CUstream handle) {
  if (const CUresult error = check_context()) return error;
  if (width == 0 || height == 0) return CUDA_SUCCESS;
  count(Gauge::copy_calls, 1);
  Lock lock = lock_driver();
  const std::shared_ptr<Stream> stream = find_stream(handle);
  stream->require_no_nccl_call("a copy");
  // The real driver lets a plain copy reach another GPU only if the memory is from cuMemAlloc, and
  // a program's tensors need not be.
  const auto find = [&](Rows rows, Use use) {
    const Context& user = rows.context != nullptr ? *rows.context : stream->context();
    const auto region = find_region(rows.address, (height - 1) * rows.pitch + width, user, use);
    return region && is_on_another_gpu(*region, user) ? std::nullopt : region;
  };
  const std::optional<Region> target = find(to, Use::write);
  const std::optional<Region> source = find(from, Use::read);
  if (!target || !source) return CUDA_ERROR_INVALID_VALUE;
  // With pageable memory the driver may or may not be synchronous. This is the worst of both: the
  // call waits for the stream's earlier work, and returns before its own copy is done.
  if (!target->block() || !source->block()) wait_for(lock, {stream->record()});
  stream->enqueue([=, target = *target, source = *source] {
    for (std::size_t row = 0; row < height; ++row) {
      for (std::size_t at = 0; at < width; at += chunk_size) {
        const std::size_t size = std::min(chunk_size, width - at);
        spend(Setting::copy_budget, static_cast<std::int64_t>(size));
        if (size == chunk_size) delay(Setting::chunk_us);
        std::memcpy(target.data() + row * to.pitch + at, source.data() + row * from.pitch + at,
                    size);
      }
    }
  });
  return CUDA_SUCCESS;
}

/// One side of a CUDA_MEMCPY2D. Nothing if it is invalid.
std::optional<Rows> rows_of(CUmemorytype type, const void* host, CUdeviceptr device, std::size_t x,
                            std::size_t y, std::size_t pitch, std::size_t width) {
  if (type != CU_MEMORYTYPE_HOST && type != CU_MEMORYTYPE_DEVICE && type != CU_MEMORYTYPE_UNIFIED) {
    return std::nullopt;
  }
  if (pitch < x + width || pitch > INT32_MAX) return std::nullopt;
  const CUdeviceptr base =
      type == CU_MEMORYTYPE_HOST ? reinterpret_cast<CUdeviceptr>(host) : device;
  return Rows{base + y * pitch + x, pitch};
}

template <class T>
CUresult fill(CUdeviceptr address, T value, std::size_t count, CUstream handle) {
  if (const CUresult error = check_context()) return error;
  if (count == 0) return CUDA_SUCCESS;
  const Lock lock = lock_driver();
  const std::shared_ptr<Stream> stream = find_stream(handle);
  stream->require_no_nccl_call("a fill");
  const auto region = find_region(address, count * sizeof(T), stream->context(), Use::write);
  if (!region || !region->block() || address % sizeof(T) != 0) return CUDA_ERROR_INVALID_VALUE;
  stream->enqueue(
      [=, target = *region] { std::fill_n(reinterpret_cast<T*>(target.data()), count, value); });
  return CUDA_SUCCESS;
}

}  // namespace
}  // namespace gpu_double

using namespace gpu_double;

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return copy({to, size}, {from, size}, size, 1, stream);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* plan, CUstream stream) {
  const auto to = rows_of(plan->dstMemoryType, plan->dstHost, plan->dstDevice, plan->dstXInBytes,
                          plan->dstY, plan->dstPitch, plan->WidthInBytes);
  const auto from = rows_of(plan->srcMemoryType, plan->srcHost, plan->srcDevice, plan->srcXInBytes,
                            plan->srcY, plan->srcPitch, plan->WidthInBytes);
  if (!to || !from) return CUDA_ERROR_INVALID_VALUE;
  return copy(*to, *from, plan->WidthInBytes, plan->Height, stream);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr to, CUcontext to_context, CUdeviceptr from,
                           CUcontext from_context, size_t size, CUstream stream) {
  if (to_context == nullptr || from_context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  return copy({to, size, reinterpret_cast<const Context*>(to_context)},
              {from, size, reinterpret_cast<const Context*>(from_context)}, size, 1, stream);
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream stream) {
  return fill(address, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned int value, size_t count, CUstream stream) {
  return fill(address, value, count, stream);
}
