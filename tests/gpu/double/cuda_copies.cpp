// The driver's entry points for copying and filling memory.
#include <algorithm>
#include <cstring>
#include <vector>

#include "memory.hpp"

namespace gpu_double {
namespace {

constexpr std::size_t chunk_size = std::size_t{256} << 10U;

struct Rows {
  CUdeviceptr address = 0;
  std::size_t pitch = 0;
};

CUresult copy(Rows to, Rows from, std::size_t width, std::size_t height, CUstream handle) {
  if (const CUresult error = check_context()) return error;
  if (width == 0 || height == 0) return CUDA_SUCCESS;
  count(Gauge::copy_calls, 1);
  Lock lock = lock_driver();
  const std::shared_ptr<Stream> stream = find_stream(handle);
  stream->require_no_nccl_call("a copy");
  const auto find = [&](Rows rows, Use use) {
    return find_region(rows.address, (height - 1) * rows.pitch + width, stream->context(), use);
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

#if CUDA_VERSION >= 12080
struct BatchedCopy {
  Region target;
  Region source;
  std::size_t size = 0;
};

CUresult copy_batch(const CUdeviceptr* to, const CUdeviceptr* from, const std::size_t* sizes,
                    std::size_t length, std::size_t& failed, CUstream handle) {
  count(Gauge::copy_calls, 1);
  const Lock lock = lock_driver();
  const std::shared_ptr<Stream> stream = find_stream(handle);
  stream->require_no_nccl_call("a batch of copies");
  std::vector<BatchedCopy> copies;
  for (std::size_t i = 0; i < length; ++i) {
    const auto target = find_region(to[i], sizes[i], stream->context(), Use::write);
    const auto source = find_region(from[i], sizes[i], stream->context(), Use::read);
    if (!target || !source || sizes[i] == 0) {
      failed = i;
      return CUDA_ERROR_INVALID_VALUE;
    }
    copies.push_back({*target, *source, sizes[i]});
  }
  // The driver promises no order.
  std::reverse(copies.begin(), copies.end());
  stream->enqueue([copies = std::move(copies)] {
    for (const auto& [target, source, size] : copies) {
      spend(Setting::copy_budget, static_cast<std::int64_t>(size));
      std::memcpy(target.data(), source.data(), size);
    }
  });
  return CUDA_SUCCESS;
}
#endif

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

#if CUDA_VERSION >= 12080
// CUDA 12.8's form. Later headers give its name to another.
#undef cuMemcpyBatchAsync
// NOLINTNEXTLINE(readability-identifier-naming): it is the driver's name.
extern "C" CUresult cuMemcpyBatchAsync(CUdeviceptr* to, CUdeviceptr* from, size_t* sizes,
                                       size_t length, CUmemcpyAttributes* attributes,
                                       size_t* first_copies, size_t attribute_count, size_t* failed,
                                       CUstream stream) {
  if (const CUresult error = check_context()) return error;
  if (setting(Setting::batch_copies) == 0) return CUDA_ERROR_NOT_SUPPORTED;
  *failed = SIZE_MAX;
  if (stream == nullptr || stream == CU_STREAM_LEGACY || attribute_count == 0 ||
      attribute_count > length || first_copies[0] != 0 ||
      attributes[0].srcAccessOrder == CU_MEMCPY_SRC_ACCESS_ORDER_INVALID) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  return copy_batch(to, from, sizes, length, *failed, stream);
}
#endif

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t count, CUstream stream) {
  return fill(address, value, count, stream);
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned int value, size_t count, CUstream stream) {
  return fill(address, value, count, stream);
}
