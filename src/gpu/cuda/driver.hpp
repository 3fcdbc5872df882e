// The CUDA driver's functions, and owners for its handles. Whatever can fail throws Exception.
#pragma once

#include <cuda.h>

#include <span>

#include "core/process.hpp"
#include "gpu/cuda/shared_library.hpp"
#include "gpu/gpu.hpp"

namespace manyworld::detail {

struct Driver {
  /// Loads and initialises it on first use.
  static const Driver& get();

  /// `what` completes "cannot ...".
  void check(CUresult result, std::string_view what) const {
    if (result != CUDA_SUCCESS) fail(result, what);
  }
  [[noreturn]] void fail(CUresult result, std::string_view what) const;

  SharedLibrary library{"libcuda.so.1", "the NVIDIA driver"};
  MANYWORLD_IMPORT(init, cuInit);
  MANYWORLD_IMPORT(error_name, cuGetErrorName);
  MANYWORLD_IMPORT(error_string, cuGetErrorString);
  MANYWORLD_IMPORT(device_count, cuDeviceGetCount);
  MANYWORLD_IMPORT(device_get, cuDeviceGet);
  MANYWORLD_IMPORT(device_uuid, cuDeviceGetUuid);
  MANYWORLD_IMPORT(device_attribute, cuDeviceGetAttribute);
  MANYWORLD_IMPORT(can_access_peer, cuDeviceCanAccessPeer);
  MANYWORLD_IMPORT(retain_primary_context, cuDevicePrimaryCtxRetain);
  MANYWORLD_IMPORT(push_context, cuCtxPushCurrent);
  MANYWORLD_IMPORT(pop_context, cuCtxPopCurrent);
  MANYWORLD_IMPORT(context_device, cuCtxGetDevice);
  MANYWORLD_IMPORT(context_synchronize, cuCtxSynchronize);
  MANYWORLD_IMPORT(allocate, cuMemAlloc);
  MANYWORLD_IMPORT(free, cuMemFree);
  MANYWORLD_IMPORT(allocate_host, cuMemHostAlloc);
  MANYWORLD_IMPORT(free_host, cuMemFreeHost);
  MANYWORLD_IMPORT(pointer_attributes, cuPointerGetAttributes);
  MANYWORLD_IMPORT(copy, cuMemcpyAsync);
  MANYWORLD_IMPORT(copy_2d, cuMemcpy2DAsync);
  MANYWORLD_IMPORT(stream_create, cuStreamCreate);
  MANYWORLD_IMPORT(stream_destroy, cuStreamDestroy);
  MANYWORLD_IMPORT(stream_synchronize, cuStreamSynchronize);
  MANYWORLD_IMPORT(event_create, cuEventCreate);
  MANYWORLD_IMPORT(event_record, cuEventRecord);
  MANYWORLD_IMPORT(event_query, cuEventQuery);
  MANYWORLD_IMPORT(event_synchronize, cuEventSynchronize);
  MANYWORLD_IMPORT(event_destroy, cuEventDestroy);
  MANYWORLD_IMPORT(granularity, cuMemGetAllocationGranularity);
  MANYWORLD_IMPORT(memory_create, cuMemCreate);
  MANYWORLD_IMPORT(memory_release, cuMemRelease);
  MANYWORLD_IMPORT(memory_export, cuMemExportToShareableHandle);
  MANYWORLD_IMPORT(memory_import, cuMemImportFromShareableHandle);
  MANYWORLD_IMPORT(address_reserve, cuMemAddressReserve);
  MANYWORLD_IMPORT(address_free, cuMemAddressFree);
  MANYWORLD_IMPORT(map, cuMemMap);
  MANYWORLD_IMPORT(unmap, cuMemUnmap);
  MANYWORLD_IMPORT(set_access, cuMemSetAccess);
};

/// The primary context, which the CUDA runtime, and so torch, uses too.
CUcontext context_of(const Gpu& gpu);

inline CUdeviceptr address_of(const void* pointer) noexcept {
  return reinterpret_cast<CUdeviceptr>(pointer);
}

/// Makes a GPU the thread's current one for a scope.
class CurrentGpu {
 public:
  explicit CurrentGpu(const Gpu& gpu);
  /// For destructors: a failure, as when the process is exiting, leaves `active` false.
  CurrentGpu(const Gpu& gpu, std::nothrow_t) noexcept;
  CurrentGpu(const CurrentGpu&) = delete;
  CurrentGpu& operator=(const CurrentGpu&) = delete;
  ~CurrentGpu();

  [[nodiscard]] bool active() const noexcept { return active_; }

 private:
  bool active_ = true;
};

/// A stream that waits for no other. Apart from the constructor and the destructor, its calls need
/// the GPU to be current.
class OwnStream {
 public:
  explicit OwnStream(const Gpu& gpu);
  OwnStream(const OwnStream&) = delete;
  OwnStream& operator=(const OwnStream&) = delete;
  ~OwnStream();

  [[nodiscard]] CUstream get() const noexcept { return stream_; }
  void copy(void* to, const void* from, std::size_t bytes) const;

  /// Runs `enqueue` and waits for the stream, also if `enqueue` throws part-way.
  template <class F>
  void run(F&& enqueue) const {
    const Driver& driver = Driver::get();
    try {
      std::forward<F>(enqueue)();
    } catch (...) {
      driver.stream_synchronize(stream_);
      throw;
    }
    driver.check(driver.stream_synchronize(stream_), "finish a copy");
  }

 private:
  const Gpu& gpu_;
  CUstream stream_ = nullptr;
};

/// The end of the work that is in `stream` when it is made.
class CudaEvent final : public GpuEvent {
 public:
  CudaEvent(const Gpu& gpu, CUstream stream);
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override;

  [[nodiscard]] bool fired() const override;
  void wait() const override;

 private:
  const Gpu& gpu_;
  CUevent event_ = nullptr;
  OriginProcess origin_;
};

}  // namespace manyworld::detail
