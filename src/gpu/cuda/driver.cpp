// The CUDA driver's functions, and owners for its handles.
#include "gpu/cuda/driver.hpp"

#include <algorithm>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "core/time.hpp"

namespace manyworld::detail {
namespace {

/// Handles of one kind that nobody uses. Destroying one would wait for the driver's lock, which a
/// free holds until the GPU is idle, so each GPU keeps as many as were ever in use at once.
template <class Handle>
class IdleHandles {
 public:
  /// Null if there is none.
  Handle take(const Gpu& gpu) {
    const std::lock_guard lock(mutex_);
    std::vector<Handle>& handles = by_gpu_[&gpu];
    if (handles.empty()) return nullptr;
    Handle newest = handles.back();
    handles.pop_back();
    return newest;
  }

  void give_back(const Gpu& gpu, Handle handle) {
    const std::lock_guard lock(mutex_);
    by_gpu_[&gpu].push_back(handle);
  }

 private:
  std::mutex mutex_;
  std::map<const Gpu*, std::vector<Handle>> by_gpu_;
};

auto& idle_streams() { return per_process<IdleHandles<CUstream>>(); }
auto& idle_events() { return per_process<IdleHandles<CUevent>>(); }

bool is_pending(CUresult result) { return result == CUDA_ERROR_NOT_READY || is_transient(result); }

/// Asks until the work has stopped. The driver's own waits spin a core for as long as they last.
template <class Query>
CUresult poll_to_end(Query query) {
  using namespace std::chrono_literals;
  for (const TimePoint start = Clock::now();;) {
    if (const CUresult result = query(); !is_pending(result)) return result;
    if (const Duration waited = Clock::now() - start; waited < 200us) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::min<Duration>(waited / 16, 1ms));
    }
  }
}

}  // namespace

CUresult retrying(const std::function<CUresult()>& call) {
  using namespace std::chrono_literals;
  CUresult result = call();
  if (!is_transient(result)) return result;
  for (const TimePoint end = Clock::now() + 10s; is_transient(result) && Clock::now() < end;) {
    std::this_thread::sleep_for(1ms);
    result = call();
  }
  return result;
}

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
  driver.exchange_capture_mode(&mode_);
}

CurrentGpu::CurrentGpu(const Gpu& gpu, std::nothrow_t /*tag*/) noexcept
    : active_(Driver::get().push_context(context_of(gpu)) == CUDA_SUCCESS) {
  if (active_) Driver::get().exchange_capture_mode(&mode_);
}

CurrentGpu::~CurrentGpu() {
  if (!active_) return;
  const Driver& driver = Driver::get();
  driver.exchange_capture_mode(&mode_);
  CUcontext popped = nullptr;
  driver.pop_context(&popped);
}

OwnStream::OwnStream(const Gpu& gpu) : gpu_(gpu) {
  const Driver& driver = Driver::get();
  const CurrentGpu current(gpu);
  // A stream whose last user left work in it would hold up the next.
  std::vector<CUstream> busy;
  while ((stream_ = idle_streams().take(gpu)) != nullptr &&
         driver.stream_query(stream_) != CUDA_SUCCESS) {
    busy.push_back(stream_);
  }
  for (CUstream stream : busy) idle_streams().give_back(gpu, stream);
  if (stream_ != nullptr) return;
  driver.check(retrying([&] { return driver.stream_create(&stream_, CU_STREAM_NON_BLOCKING); }),
               "create a stream");
}

OwnStream::~OwnStream() {
  if (!origin_.inherited()) idle_streams().give_back(gpu_, stream_);
}

CUresult OwnStream::drain() const {
  return poll_to_end([this] { return Driver::get().stream_query(stream_); });
}

void OwnStream::copy(void* to, const void* from, std::size_t bytes) const {
  const Driver& driver = Driver::get();
  driver.check(
      retrying([&] { return driver.copy(address_of(to), address_of(from), bytes, stream_); }),
      "copy GPU memory");
}

CudaEvent::CudaEvent(const Gpu& gpu) : gpu_(gpu), event_(idle_events().take(gpu)) {
  if (event_ != nullptr) return;
  const Driver& driver = Driver::get();
  const CurrentGpu current(gpu);
  driver.check(retrying([&] { return driver.event_create(&event_, CU_EVENT_DISABLE_TIMING); }),
               "create an event");
}

CudaEvent::CudaEvent(const Gpu& gpu, CUstream stream) : CudaEvent(gpu) {
  const Driver& driver = Driver::get();
  const CurrentGpu current(gpu);
  const CUresult result = retrying([&] { return driver.event_record(event_, stream); });
  if (result != CUDA_SUCCESS) {
    driver.fail(result, cat("use that stream with ", to_string(gpu.device())));
  }
}

CudaEvent::~CudaEvent() {
  if (!origin_.inherited()) idle_events().give_back(gpu_, event_);
}

bool CudaEvent::fired() const {
  const Driver& driver = Driver::get();
  const CurrentGpu current(gpu_);
  const CUresult result = driver.event_query(event_);
  if (is_pending(result)) return false;
  driver.check(result, "wait for the stream");
  return true;
}

void CudaEvent::wait() const {
  const Driver& driver = Driver::get();
  const CurrentGpu current(gpu_);
  driver.check(poll_to_end([&] { return driver.event_query(event_); }), "wait for the stream");
}

}  // namespace manyworld::detail
