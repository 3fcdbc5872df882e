// Loans: the memory of one GPU that the program may get, and may drop while its kernels use it.
//
// Such memory is let go only after a fence: a wait for the whole GPU, or for the streams that the
// program has recorded. Memory that the program never got needs none.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "core/process.hpp"
#include "gpu/gpu.hpp"
#include "gpu/job_queue.hpp"

namespace manyworld::detail {

/// Thread-safe. It lives as long as the process.
class Loans {
 public:
  explicit Loans(const Gpu& gpu) : gpu_(gpu) {}

  // These two are as Gpu's.

  [[nodiscard]] std::shared_ptr<void> lend(std::shared_ptr<void> memory, std::size_t bytes,
                                           const FenceRule& rule);
  void record_stream(const void* data, Stream stream);

  /// Lets go of all that has been dropped so far. It gives up waiting for that at `deadline`.
  void reclaim(TimePoint deadline);

 private:
  struct Loan {
    std::shared_ptr<void> memory;
    std::size_t bytes = 0;
    FenceRule rule;
    std::vector<Stream> streams{};
  };
  /// The memory is let go with the last copy.
  using Dropped = std::shared_ptr<void>;

  /// Needs the lock. Throws `invalid_argument`.
  Loan& loan_at(const void* data);
  void end(const void* start, bool handed_over);
  /// Has `reclaim` wait for the memory.
  Dropped as_dropped(std::shared_ptr<void> memory);
  void await_streams(const Dropped& memory, const Loan& loan);
  void await_whole_gpu(Dropped memory, std::size_t bytes, const FenceRule& rule);
  /// Needs the lock.
  void ask_for_fence();
  void fence_while_asked();

  const Gpu& gpu_;
  OriginProcess origin_;
  const std::shared_ptr<GpuJobQueue> stream_waits_ = std::make_shared<GpuJobQueue>();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<const void*, Loan> loans_;
  /// Drops are numbered, and these have not been let go.
  std::set<std::uint64_t> held_drops_;
  std::uint64_t drops_ = 0;
  std::uint64_t failed_fences_ = 0;
  /// What waits for a fence that has not begun, and how much of a batch that is.
  std::vector<Dropped> batch_;
  double batch_filled_ = 0;
  bool fence_asked_ = false;
  bool has_worker_ = false;
};

}  // namespace manyworld::detail
