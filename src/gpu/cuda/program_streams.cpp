// What the library does with the program's streams, none of which spoils a graph's capture.
#include "gpu/cuda/program_streams.hpp"

#include <mutex>

#include "gpu/cuda/driver.hpp"

namespace manyworld::detail {
namespace {

CUstream cuda_stream_of(Stream stream) { return static_cast<CUstream>(stream.handle); }

/// A stream that is not non-blocking makes the default stream unusable while it captures.
enum class StreamState { usable, capturing, default_behind_capture };

/// The GPU must be current.
StreamState state_of_stream(CUstream stream) {
  const Driver& driver = Driver::get();
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = driver.stream_is_capturing(stream, &status);
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return StreamState::default_behind_capture;
  driver.check(result, "use that stream");
  return status == CU_STREAM_CAPTURE_STATUS_NONE ? StreamState::usable : StreamState::capturing;
}

StreamState state_unless_capturing(CUstream stream) {
  const StreamState state = state_of_stream(stream);
  if (state != StreamState::capturing) return state;
  throw_error(Errc::invalid_argument,
              "the stream is capturing a CUDA graph, and Manyworld's operations cannot be part of "
              "one; make the call before or after the capture");
}

/// The GPU must be current.
bool is_in_context(const Gpu& gpu, CUstream stream) {
  CUcontext context = nullptr;
  return Driver::get().stream_context(stream, &context) == CUDA_SUCCESS &&
         context == context_of(gpu);
}

/// A point in the default stream, which is recorded once that is usable again.
class EventAfterCapture final : public GpuEvent {
 public:
  explicit EventAfterCapture(const Gpu& gpu) : gpu_(gpu) {}

  [[nodiscard]] bool fired() const override { return try_to_record() && event_->fired(); }

  // The wait for the capture has a limit, since it may be the caller's own.
  void wait() const override {
    const auto record = [this] {
      return try_to_record() ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
    };
    Driver::get().check(retrying(record), "use the default stream during a graph's capture");
    event_->wait();
  }

 private:
  bool try_to_record() const {
    const CurrentGpu current(gpu_);
    const std::lock_guard lock(mutex_);
    if (!event_ && state_of_stream(nullptr) == StreamState::usable) {
      event_ = std::make_unique<CudaEvent>(gpu_, nullptr);
    }
    return event_ != nullptr;
  }

  const Gpu& gpu_;
  mutable std::mutex mutex_;
  /// Fixed once it is set.
  mutable std::unique_ptr<CudaEvent> event_;
};

}  // namespace

void refuse_capturing_stream(const Gpu& gpu, Stream stream) {
  const CurrentGpu current(gpu);
  state_unless_capturing(cuda_stream_of(stream));
}

std::shared_ptr<const GpuEvent> mark_stream(const Gpu& gpu, Stream stream) {
  const CurrentGpu current(gpu);
  CUstream handle = cuda_stream_of(stream);
  if (state_unless_capturing(handle) == StreamState::default_behind_capture) {
    return std::make_shared<EventAfterCapture>(gpu);
  }
  // An event takes a moment to fire even on an idle stream. Recording one refuses another GPU's.
  if (is_in_context(gpu, handle) && Driver::get().stream_query(handle) == CUDA_SUCCESS) {
    return nullptr;
  }
  return std::make_shared<CudaEvent>(gpu, handle);
}

Stream stream_to_mark_later(const Gpu& gpu, Stream stream) {
  const CurrentGpu current(gpu);
  CUstream handle = cuda_stream_of(stream);
  // That handle means another stream on each thread. The default stream waits for all of them.
  if (handle == CU_STREAM_PER_THREAD) return {};
  if (state_of_stream(handle) == StreamState::usable && !is_in_context(gpu, handle)) {
    const CudaEvent trial(gpu, handle);
  }
  return stream;
}

}  // namespace manyworld::detail
