// The driver's entry points for capturing graphs, and the calls that a capture forbids.
#include <utility>

#include "context.hpp"

namespace gpu_double {
namespace {

struct ThreadMode {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
};

/// Whether a capturing stream of `context` matches.
template <class Matches>
bool any_capture(const Context& context, Matches matches) {
  bool found = false;
  for (const auto& weak : context.streams) {
    const auto stream = weak.lock();
    if (stream && stream->capture && matches(*stream)) found = true;
  }
  return found;
}

bool spoil(const Stream& stream) { return stream.capture->spoilt = true; }

bool is_legacy(const Stream& stream) { return &stream == stream.context().legacy_stream.get(); }

}  // namespace

CUresult check_unsafe_call() {
  const CUstreamCaptureMode mine = per_thread<ThreadMode>().mode;
  if (mine == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  const auto forbids = [&](const Capture& capture) {
    if (capture.thread == std::this_thread::get_id()) {
      return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    }
    return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL && mine == CU_STREAM_CAPTURE_MODE_GLOBAL;
  };
  CUresult result = CUDA_SUCCESS;
  for (int ordinal = 0; const Context* context = find_device(ordinal); ++ordinal) {
    if (any_capture(*context,
                    [&](const Stream& it) { return forbids(*it.capture) && spoil(it); })) {
      result = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    }
  }
  return result;
}

CUresult check_no_capture(const Context& context) {
  return any_capture(context, spoil) ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

CUresult check_usable(const Stream& stream) {
  const auto spoil_blocking = [](const Stream& it) { return it.blocking() && spoil(it); };
  return is_legacy(stream) && any_capture(stream.context(), spoil_blocking)
             ? CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
             : CUDA_SUCCESS;
}

}  // namespace gpu_double

using namespace gpu_double;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  if (!initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  std::swap(*mode, per_thread<ThreadMode>().mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  if (const CUresult error = check_context()) return error;
  const Lock lock = lock_driver();
  const auto stream = find_stream(handle);
  if (is_legacy(*stream)) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  if (stream->capture) return CUDA_ERROR_ILLEGAL_STATE;
  stream->capture = std::make_shared<Capture>(Capture{mode, std::this_thread::get_id()});
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph* graph) {
  if (const CUresult error = check_context()) return error;
  const Lock lock = lock_driver();
  const auto capture = std::exchange(find_stream(handle)->capture, nullptr);
  if (!capture) return CUDA_ERROR_ILLEGAL_STATE;
  *graph = capture->spoilt ? nullptr : new_handle<CUgraph>();
  return capture->spoilt ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  return graph != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus* status) {
  if (const CUresult error = check_context()) return error;
  const Lock lock = lock_driver();
  const auto stream = find_stream(handle);
  const auto is_blocking = [](const Stream& it) { return it.blocking(); };
  if (is_legacy(*stream) && any_capture(stream->context(), is_blocking)) {
    return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  }
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  if (stream->capture) {
    *status = stream->capture->spoilt ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                      : CU_STREAM_CAPTURE_STATUS_ACTIVE;
  }
  return CUDA_SUCCESS;
}
