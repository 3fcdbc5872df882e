// Devices, their primary contexts, and the streams that run queued work on threads of their own.
#pragma once

#include <cuda.h>

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <functional>
#include <memory>
#include <set>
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
  /// While an abort waits for the device, no NCCL kernel is launched.
  int blocked_aborts = 0;

  std::shared_ptr<Stream> make_stream(bool blocking);
  /// The ends of all work that is queued now.
  [[nodiscard]] StreamPoints all_work() const;
  [[nodiscard]] std::size_t free_bytes() const;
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

  int nccl_calls_in_progress = 0;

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

}  // namespace gpu_double
