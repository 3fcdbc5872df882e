// The CUDA driver's functions, and owners for its handles.
#include "gpu/cuda/driver.hpp"

namespace manyworld::detail {

const Driver& Driver::get() {
  // If this throws, the next call tries again.
  static const Driver driver = [] {
    const Driver loaded;
    loaded.check(loaded.init(0), "start CUDA");
    return loaded;
  }();
  return driver;
}

void Driver::fail(CUresult result, std::string_view what) const {
  const char* name = nullptr;
  const char* text = nullptr;
  error_name(result, &name);
  error_string(result, &text);
  Errc code = Errc::unavailable;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) code = Errc::resource_exhausted;
  if (result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_INVALID_HANDLE) {
    code = Errc::invalid_argument;
  }
  throw_error(code, "cannot ", what, ": ", text != nullptr ? text : "unknown CUDA error", " (",
              name != nullptr ? name : cat(static_cast<int>(result)), ")");
}

CurrentGpu::CurrentGpu(const Gpu& gpu) {
  const Driver& driver = Driver::get();
  driver.check(driver.push_context(context_of(gpu)), "use the GPU");
}

CurrentGpu::CurrentGpu(const Gpu& gpu, std::nothrow_t /*tag*/) noexcept
    : active_(Driver::get().push_context(context_of(gpu)) == CUDA_SUCCESS) {}

CurrentGpu::~CurrentGpu() {
  CUcontext popped = nullptr;
  if (active_) Driver::get().pop_context(&popped);
}

OwnStream::OwnStream(const Gpu& gpu) : gpu_(gpu) {
  const Driver& driver = Driver::get();
  const CurrentGpu current(gpu);
  driver.check(driver.stream_create(&stream_, CU_STREAM_NON_BLOCKING), "create a stream");
}

OwnStream::~OwnStream() {
  const CurrentGpu current(gpu_, std::nothrow);
  if (current.active()) Driver::get().stream_destroy(stream_);
}

void OwnStream::copy(void* to, const void* from, std::size_t bytes) const {
  const Driver& driver = Driver::get();
  driver.check(driver.copy(address_of(to), address_of(from), bytes, stream_), "copy GPU memory");
}

CudaEvent::CudaEvent(const Gpu& gpu, CUstream stream) : gpu_(gpu) {
  const Driver& driver = Driver::get();
  const CurrentGpu current(gpu);
  driver.check(driver.event_create(&event_, CU_EVENT_DISABLE_TIMING | CU_EVENT_BLOCKING_SYNC),
               "create an event");
  if (const CUresult result = driver.event_record(event_, stream); result != CUDA_SUCCESS) {
    driver.event_destroy(event_);
    driver.fail(result, cat("use that stream with ", to_string(gpu.device())));
  }
}

CudaEvent::~CudaEvent() {
  if (origin_.inherited()) return;
  const CurrentGpu current(gpu_, std::nothrow);
  if (current.active()) Driver::get().event_destroy(event_);
}

bool CudaEvent::fired() const {
  const Driver& driver = Driver::get();
  const CurrentGpu current(gpu_);
  const CUresult result = driver.event_query(event_);
  if (result != CUDA_ERROR_NOT_READY) driver.check(result, "wait for the stream");
  return result == CUDA_SUCCESS;
}

void CudaEvent::wait() const {
  const Driver& driver = Driver::get();
  const CurrentGpu current(gpu_);
  driver.check(driver.event_synchronize(event_), "wait for the stream");
}

}  // namespace manyworld::detail
