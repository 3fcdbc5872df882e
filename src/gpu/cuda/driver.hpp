// The CUDA driver's functions, and owners for its handles. Whatever can fail throws Exception.
#pragma once

#include <cuda.h>

#include <functional>
#include <span>
#include <tuple>

#include "core/process.hpp"
#include "gpu/cuda/shared_library.hpp"
#include "gpu/gpu.hpp"

namespace manyworld::detail {

/// Whether a call failed only because a CUDA graph is being captured. Queued work still runs.
constexpr bool is_transient(CUresult result) noexcept {
  return result >= CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED &&
         result <= CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD;
}

/// Makes a call again while its error is transient, for up to ten seconds.
CUresult retrying(const std::function<CUresult()>& call);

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
  /// CUDA 12's headers give this name to the first version, which does not tell MIG slices apart.
  decltype(&::cuDeviceGetUuid) device_uuid =
      library.find<decltype(&::cuDeviceGetUuid)>("cuDeviceGetUuid_v2");
  MANYWORLD_IMPORT(device_bus_id, cuDeviceGetPCIBusId);
  MANYWORLD_IMPORT(device_attribute, cuDeviceGetAttribute);
  MANYWORLD_IMPORT(can_access_peer, cuDeviceCanAccessPeer);
  MANYWORLD_IMPORT(retain_primary_context, cuDevicePrimaryCtxRetain);
  MANYWORLD_IMPORT(push_context, cuCtxPushCurrent);
  MANYWORLD_IMPORT(pop_context, cuCtxPopCurrent);
  MANYWORLD_IMPORT(context_device, cuCtxGetDevice);
  MANYWORLD_IMPORT(context_synchronize, cuCtxSynchronize);
  /// Null before CUDA 12.5.
  CUresult (*context_record_event)(CUcontext, CUevent) =
      library.find_if_present<decltype(context_record_event)>("cuCtxRecordEvent");
  MANYWORLD_IMPORT(allocate, cuMemAlloc);
  MANYWORLD_IMPORT(free, cuMemFree);
  MANYWORLD_IMPORT(pool_create, cuMemPoolCreate);
  MANYWORLD_IMPORT(pool_set_access, cuMemPoolSetAccess);
  MANYWORLD_IMPORT(pool_trim, cuMemPoolTrimTo);
  MANYWORLD_IMPORT(allocate_from_pool, cuMemAllocFromPoolAsync);
  MANYWORLD_IMPORT(free_to_pool, cuMemFreeAsync);
  MANYWORLD_IMPORT(allocate_host, cuMemHostAlloc);
  MANYWORLD_IMPORT(free_host, cuMemFreeHost);
  MANYWORLD_IMPORT(pointer_attributes, cuPointerGetAttributes);
  MANYWORLD_IMPORT(copy, cuMemcpyAsync);
  MANYWORLD_IMPORT(copy_2d, cuMemcpy2DAsync);
  MANYWORLD_IMPORT(copy_peer, cuMemcpyPeerAsync);
  MANYWORLD_IMPORT(module_load, cuModuleLoadData);
  MANYWORLD_IMPORT(module_function, cuModuleGetFunction);
  MANYWORLD_IMPORT(launch_kernel, cuLaunchKernel);
  MANYWORLD_IMPORT(stream_create, cuStreamCreate);
  MANYWORLD_IMPORT(stream_synchronize, cuStreamSynchronize);
  MANYWORLD_IMPORT(stream_query, cuStreamQuery);
  MANYWORLD_IMPORT(stream_context, cuStreamGetCtx);
  MANYWORLD_IMPORT(stream_is_capturing, cuStreamIsCapturing);
  MANYWORLD_IMPORT(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  MANYWORLD_IMPORT(event_create, cuEventCreate);
  MANYWORLD_IMPORT(event_record, cuEventRecord);
  MANYWORLD_IMPORT(event_query, cuEventQuery);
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

/// Makes a GPU the thread's current one for a scope. The thread's capture mode is relaxed
/// meanwhile, so that its calls neither fail nor spoil a CUDA graph that is being captured.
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
  /// The mode that the next exchange sets.
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// A stream that waits for no other, borrowed from the GPU's idle ones. The destructor makes no
/// CUDA call. Apart from the constructor, its calls need the GPU to be current.
class OwnStream {
 public:
  explicit OwnStream(const Gpu& gpu);
  OwnStream(const OwnStream&) = delete;
  OwnStream& operator=(const OwnStream&) = delete;
  ~OwnStream();

  [[nodiscard]] CUstream get() const noexcept { return stream_; }
  void copy(void* to, const void* from, std::size_t bytes) const;

  /// Returns or throws only when the stream's work has stopped. A long wait costs next to no CPU.
  void wait() const { Driver::get().check(drain(), "finish the work on the GPU"); }

  /// Runs `enqueue` and waits for the stream, also if `enqueue` throws part-way.
  template <class F>
  void run(F&& enqueue) const {
    try {
      std::forward<F>(enqueue)();
    } catch (...) {
      std::ignore = drain();
      throw;
    }
    wait();
  }

 private:
  [[nodiscard]] CUresult drain() const;

  const Gpu& gpu_;
  CUstream stream_ = nullptr;
  OriginProcess origin_;
};

/// The end of the work that is in `stream` when it is made. Its event is borrowed from the GPU's
/// idle ones, so the destructor makes no CUDA call. `fired` and `wait` throw only if that work has
/// stopped for good: a transient error counts as "not yet".
class CudaEvent final : public GpuEvent {
 public:
  CudaEvent(const Gpu& gpu, CUstream stream);
  /// An event that the caller records.
  explicit CudaEvent(const Gpu& gpu);
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override;

  [[nodiscard]] CUevent get() const noexcept { return event_; }
  [[nodiscard]] bool fired() const override;
  /// A long wait costs next to no CPU.
  void wait() const override;

 private:
  const Gpu& gpu_;
  CUevent event_ = nullptr;
  OriginProcess origin_;
};

}  // namespace manyworld::detail
