// Devices, their primary contexts, and the streams that run queued work on threads of their own.
#pragma once

#include <cuda.h>

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <set>
#include <thread>
#include <vector>

#include "control.hpp"

namespace gpu_double {

class Stream;

/// A point in a stream.
struct StreamPoint {
  std::shared_ptr<Stream> stream{};
  std::uint64_t position = 0;

  [[nodiscard]] bool reached() const;
};
using StreamPoints = std::vector<StreamPoint>;
void wait_for(Lock& lock, const StreamPoints& points);

/// A device and its primary context, which is the only kind that the double has.
struct Context {
  /// This process's number for the device, and the machine's.
  int ordinal = 0;
  int physical = 0;
  std::size_t used_bytes = 0;
  std::shared_ptr<Stream> legacy_stream{};
  std::vector<std::weak_ptr<Stream>> streams{};
  /// The ends of the NCCL kernels launched here. Some may have been reached.
  StreamPoints nccl_kernels{};
  /// The calls of `free_synchronously` that have not returned.
  int pending_frees = 0;

  std::shared_ptr<Stream> make_stream(bool blocking);
  /// The ends of all work that is queued now.
  [[nodiscard]] StreamPoints all_work() const;
  [[nodiscard]] std::size_t free_bytes() const;

  /// What cuMemFree, cuMemFreeHost and an abort do: waits for all work on the device, and holds up
  /// the callers of `wait_for_frees` meanwhile, as the real driver's own lock does.
  void free_synchronously(Lock& lock);
  /// Launches call it first, and so does the destruction of an event or a stream.
  void wait_for_frees(Lock& lock) const;
};

/// A stream's capture of a graph.
struct Capture {
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  std::thread::id thread{};
  bool spoilt = false;
};

/// Every call needs the driver's lock.
class Stream : public std::enable_shared_from_this<Stream> {
 public:
  Stream(Context& context, bool blocking) : context_(context), blocking_(blocking) {}

  /// Queues `work`, which runs without the lock once `after` is reached too.
  StreamPoint enqueue(std::function<void()> work, StreamPoints after = {});
  /// A point after all that later work would wait for, the legacy stream's implicit order included.
  StreamPoint record();
  [[nodiscard]] StreamPoint tail() { return {shared_from_this(), queued_}; }
  [[nodiscard]] std::uint64_t finished() const { return finished_; }
  /// Has the stream call `notify` when it reaches `position`, and not after each of many small
  /// copies.
  void notify_at(std::uint64_t position) { notify_positions_.insert(position); }
  [[nodiscard]] Context& context() const { return context_; }
  /// Fails the test if an NCCL call on this stream has not been polled to its end.
  void require_no_nccl_call(const char* call) const;

  [[nodiscard]] bool blocking() const { return blocking_; }

  int nccl_calls_in_progress = 0;
  /// While there is one, `enqueue` drops the work, since the double's graphs never run.
  std::shared_ptr<Capture> capture;

 private:
  struct Item {
    std::function<void()> work;
    StreamPoints after;
  };

  [[nodiscard]] StreamPoints implicit_order() const;
  void run();

  Context& context_;
  bool blocking_;
  std::deque<Item> items_;
  std::condition_variable has_items_;
  std::uint64_t queued_ = 0;
  std::uint64_t finished_ = 0;
  std::set<std::uint64_t> notify_positions_;
  bool has_thread_ = false;
};

/// Whether `cuInit` has succeeded in this process, and not in a parent that forked it.
bool initialised();
/// Null if there is no such device.
Context* find_device(int ordinal);
/// The calling thread's context, or null.
Context* current_context();
/// What a call that needs a current context fails with, or CUDA_SUCCESS.
CUresult check_context();
bool can_access(const Context& from, int physical);

/// Needs the lock, and a current context for the default streams. A stale handle fails the test.
std::shared_ptr<Stream> find_stream(CUstream handle);

// These need the lock. Each returns CUDA_SUCCESS, or spoils the captures in its way and returns the
// error that the call fails with.

/// For a call that the thread's capture mode may forbid: an allocation, a free, a query or a wait.
CUresult check_unsafe_call();
/// For a wait for the whole context, which no capture mode allows.
CUresult check_no_capture(const Context& context);
/// For any use of a stream: the legacy one is unusable while a blocking one captures.
CUresult check_usable(const Stream& stream);

}  // namespace gpu_double
