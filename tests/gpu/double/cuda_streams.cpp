// The driver's entry points for streams, events and host functions.
#include <algorithm>
#include <map>
#include <string>
#include <thread>
#include <utility>

#include "context.hpp"

namespace gpu_double {
namespace {

struct Event {
  Context* context = nullptr;
  /// An event that was never recorded counts as reached.
  StreamPoints points{};
  /// Set if it was last recorded in a capture.
  std::shared_ptr<Capture> capture{};
};

struct Handles {
  std::map<CUstream, std::shared_ptr<Stream>> streams;
  std::map<std::pair<std::thread::id, Context*>, std::shared_ptr<Stream>> per_thread_streams;
  std::map<CUevent, Event> events;
};

Handles& handles() { return immortal<Handles>(); }

template <class Map>
auto& find_in(Map& map, typename Map::key_type handle, const char* kind) {
  const auto found = map.find(handle);
  if (found == map.end()) violation(std::string("use of a destroyed or unknown ") + kind);
  return found->second;
}

Event& find_event(CUevent handle) { return find_in(handles().events, handle, "event"); }

// These two say what a query or a wait fails with before it looks at the work.

CUresult check_wait(const Stream& stream) {
  if (stream.capture) {
    stream.capture->spoilt = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  if (const CUresult error = check_usable(stream)) return error;
  if (const CUresult error = check_unsafe_call()) return error;
  return injected_failure(Setting::failing_waits);
}

CUresult check_wait(const Event& event) {
  if (event.capture) {
    event.capture->spoilt = true;
    return CUDA_ERROR_CAPTURED_EVENT;
  }
  if (const CUresult error = check_unsafe_call()) return error;
  return injected_failure(Setting::failing_waits);
}

CUresult begin_fence(const Context& context) {
  count(Gauge::fences, 1);
  if (const CUresult error = check_no_capture(context)) return error;
  return injected_failure(Setting::failing_fences);
}

}  // namespace

std::shared_ptr<Stream> find_stream(CUstream handle) {
  if (handle != nullptr && handle != CU_STREAM_LEGACY && handle != CU_STREAM_PER_THREAD) {
    return find_in(handles().streams, handle, "stream");
  }
  Context* context = current_context();
  if (context == nullptr) violation("use of a default stream with no current context");
  if (handle != CU_STREAM_PER_THREAD) return context->legacy_stream;
  auto& stream = handles().per_thread_streams[{std::this_thread::get_id(), context}];
  if (!stream) stream = context->make_stream(true);
  return stream;
}

}  // namespace gpu_double

using namespace gpu_double;

CUresult cuStreamCreate(CUstream* stream, unsigned int flags) {
  if (const CUresult error = check_context()) return error;
  if (flags > CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
  const Lock lock = lock_driver();
  *stream = new_handle<CUstream>();
  handles().streams[*stream] = current_context()->make_stream(flags == CU_STREAM_DEFAULT);
  count(Gauge::streams, 1);
  return CUDA_SUCCESS;
}

// Queued work still runs.
CUresult cuStreamDestroy(CUstream stream) {
  if (const CUresult error = check_context()) return error;
  Lock lock = lock_driver();
  find_stream(stream)->context().wait_for_frees(lock);
  find_stream(stream)->require_no_nccl_call("cuStreamDestroy");
  if (handles().streams.erase(stream) == 0) return CUDA_ERROR_INVALID_HANDLE;
  count(Gauge::streams, -1);
  count(Gauge::destroyed_handles, 1);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  if (const CUresult error = check_context()) return error;
  const Lock lock = lock_driver();
  *context = reinterpret_cast<CUcontext>(&find_stream(stream)->context());
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream stream) {
  if (const CUresult error = check_context()) return error;
  const Lock lock = lock_driver();
  if (const CUresult error = check_wait(*find_stream(stream))) return error;
  return find_stream(stream)->record().reached() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
  if (const CUresult error = check_context()) return error;
  Lock lock = lock_driver();
  if (const CUresult error = check_wait(*find_stream(stream))) return error;
  wait_for(lock, {find_stream(stream)->record()});
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  if (const CUresult error = check_context()) return error;
  Lock lock = lock_driver();
  if (const CUresult error = begin_fence(*current_context())) return error;
  wait_for(lock, current_context()->all_work());
  return CUDA_SUCCESS;
}

#if CUDA_VERSION >= 12050
CUresult cuCtxRecordEvent(CUcontext context, CUevent event_handle) {
  if (!initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  if (setting(Setting::context_events) == 0) return CUDA_ERROR_NOT_SUPPORTED;
  const Lock lock = lock_driver();
  Event& event = find_event(event_handle);
  if (reinterpret_cast<Context*>(context) != event.context) return CUDA_ERROR_INVALID_HANDLE;
  if (const CUresult error = begin_fence(*event.context)) return error;
  event = {event.context, event.context->all_work()};
  return CUDA_SUCCESS;
}
#endif

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned int /*flags*/) {
  if (const CUresult error = check_context()) return error;
  const Lock lock = lock_driver();
  const auto stream = find_stream(handle);
  stream->require_no_nccl_call("cuStreamWaitEvent");
  if (const CUresult error = check_usable(*stream)) return error;
  stream->enqueue({}, find_event(event).points);
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned int /*flags*/) {
  if (const CUresult error = check_context()) return error;
  const Lock lock = lock_driver();
  *event = new_handle<CUevent>();
  handles().events[*event] = {current_context()};
  count(Gauge::events, 1);
  return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event_handle, CUstream stream_handle) {
  if (const CUresult error = check_context()) return error;
  const Lock lock = lock_driver();
  Event& event = find_event(event_handle);
  const auto stream = find_stream(stream_handle);
  if (&stream->context() != event.context) return CUDA_ERROR_INVALID_HANDLE;
  stream->require_no_nccl_call("cuEventRecord");
  if (const CUresult error = check_usable(*stream)) return error;
  if (const CUresult error = injected_failure(Setting::failing_records)) return error;
  // The GPU fires an event, so even one on an idle stream takes a moment.
  const StreamPoint end = stream->record();
  event = {event.context, {end.reached() ? stream->enqueue({}) : end}, stream->capture};
  count(Gauge::event_records, 1);
  return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) {
  if (!initialised()) return CUDA_ERROR_NOT_INITIALIZED;
  const Lock lock = lock_driver();
  if (const CUresult error = check_wait(find_event(event))) return error;
  return std::ranges::all_of(find_event(event).points, &StreamPoint::reached)
             ? CUDA_SUCCESS
             : CUDA_ERROR_NOT_READY;
}

CUresult cuEventSynchronize(CUevent event) {
  if (const CUresult error = check_context()) return error;
  Lock lock = lock_driver();
  if (const CUresult error = check_wait(find_event(event))) return error;
  wait_for(lock, find_event(event).points);
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  if (const CUresult error = check_context()) return error;
  Lock lock = lock_driver();
  find_event(event).context->wait_for_frees(lock);
  count(Gauge::destroyed_handles, 1);
  handles().events.erase(event);
  count(Gauge::events, -1);
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void* argument) {
  if (const CUresult error = check_context()) return error;
  const Lock lock = lock_driver();
  const auto stream = find_stream(handle);
  stream->require_no_nccl_call("cuLaunchHostFunc");
  stream->enqueue([=] { function(argument); });
  return CUDA_SUCCESS;
}
