// ThreadQuota: lets many serial queues take turns on a limited number of workers.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <mutex>

#include "core/time_point.hpp"

namespace manyworld::detail {

class SerialQueue;

/// A turn is one job. A queue that has more then goes to the back of the line. Thread-safe.
class ThreadQuota : public std::enable_shared_from_this<ThreadQuota> {
 public:
  explicit ThreadQuota(std::size_t max_threads) : max_threads_(max_threads) {}

  /// Gives turns to `queue`, which has a job, until it has none.
  void serve(std::shared_ptr<SerialQueue> queue);
  /// If `queue` waits for its turn, moves it to the one thread that there is beyond the limit.
  void hurry(const SerialQueue& queue);

  /// Call it regularly. True once for each time that queues wait and no turn begins for a second.
  bool has_just_jammed(TimePoint now);
  [[nodiscard]] std::size_t max_threads() const noexcept { return max_threads_; }

  /// For a job that waits for other queues. While it lives, this thread does not count against the
  /// limit of the quota that it runs in, if any. A quota grants one pass at a time, or else jobs
  /// that all wait would have a thread each.
  class Pass {
   public:
    Pass();
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass();

    /// There was no pass to be had, and other queues wait for a turn.
    [[nodiscard]] bool in_the_way() const;

   private:
    ThreadQuota* quota_;
    bool granted_ = false;
  };

 private:
  void add_thread(std::unique_lock<std::mutex>& lock);
  void work();

  const std::size_t max_threads_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<SerialQueue>> line_;
  std::size_t threads_ = 0;
  /// When queues were first seen to wait since the last turn began.
  TimePoint waiting_since_ = never;
  bool jam_reported_ = false;
  bool pass_is_out_ = false;
  std::shared_ptr<ThreadQuota> beyond_limit_;
};

}  // namespace manyworld::detail
