// Keeps the program's destructors off the control thread and out of the library's locks.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <span>
#include <utility>

#include "core/lock.hpp"
#include "core/process.hpp"
#include "core/tensor_body.hpp"
#include "core/workers.hpp"

namespace manyworld::detail {

/// Runs one world's deleters on a worker, one at a time, when they cannot run where the last
/// reference was dropped. A deleter that blocks holds one thread, and delays only this queue.
///
/// A deleter cannot be refused once it is due. So the limit applies earlier: while the queue is
/// full, the world takes no further tensor that has one. Thread-safe.
class DeleterQueue : public std::enable_shared_from_this<DeleterQueue> {
 public:
  /// It is full if one deleter has run for `blocked_after`, and this many deleters or bytes wait.
  /// Deleters that only wait their turn for the GIL fall behind like that in ordinary use.
  static constexpr Duration blocked_after = std::chrono::seconds(1);
  static constexpr std::size_t max_deleters_if_blocked = 1024;
  static constexpr std::size_t max_bytes_if_blocked = std::size_t{256} << 20U;
  /// It is also full if this many wait, blocked or not.
  static constexpr std::size_t max_deleters = std::size_t{1} << 20U;

  /// Its deleters take turns on `threads`, unless that is null.
  explicit DeleterQueue(std::shared_ptr<ThreadQuota> threads = nullptr)
      : jobs_(std::make_shared<SerialQueue>(nullptr, nullptr, std::move(threads))) {}

  /// Makes this the queue of each adopted tensor that has none yet. The tensors must be defined.
  /// Throws as `require_room` if there is such a tensor.
  void claim(std::span<const Tensor> tensors) {
    for (const Tensor& tensor : tensors) {
      TensorBody& body = body_of(tensor);
      if (body.needs_deleter_queue.load(std::memory_order_relaxed)) claim(body);
    }
  }
  /// Throws Exception with `resource_exhausted` if the queue is full.
  void require_room();

  /// Drops `owner` here if that is allowed, and otherwise in its turn. It keeps `bytes` alive.
  void dispose(std::shared_ptr<const void> owner, std::size_t bytes = 0) noexcept;

 private:
  void claim(TensorBody& body);
  void note_started();
  void count_finished(std::size_t bytes);

  const std::shared_ptr<SerialQueue> jobs_;
  OriginProcess origin_;
  /// The deleters that have not finished. It changes only under the mutex.
  std::atomic<std::size_t> waiting_{0};

  std::mutex mutex_;
  std::size_t waiting_bytes_ = 0;
  /// What the oldest of them does, and since when.
  enum class Oldest { in_line, hurried, running };
  Oldest oldest_ = Oldest::in_line;
  TimePoint progressed_at_{};
};

/// Drops `owner` here if that is allowed, and otherwise on a worker. It is for the library's own
/// memory and handles, which share one queue in the process.
void dispose(std::shared_ptr<const void> owner) noexcept;

/// Shares a value of the program's, such as a callback, whose destructor goes through `queue`.
template <class T>
std::shared_ptr<const T> share_user_value(
    T value, std::shared_ptr<DeleterQueue> queue = std::make_shared<DeleterQueue>()) {
  auto owner = std::make_shared<const T>(std::move(value));
  const T* pointer = owner.get();
  return {pointer, [owner = std::move(owner), queue = std::move(queue)](const T*) mutable {
            queue->dispose(std::move(owner));
          }};
}

}  // namespace manyworld::detail
