// Keeps large receive buffers for reuse, since touching fresh pages costs more than the copy.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "core/process.hpp"
#include "core/time.hpp"
#include "core/workers.hpp"

namespace manyworld::detail {

class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  /// Smaller buffers in host memory are left to malloc.
  static constexpr std::size_t smallest = std::size_t{128} << 10U;
  using Source = std::function<std::shared_ptr<void>(std::size_t bytes)>;

  /// `fence` waits until the GPU has finished all earlier work. If there is one, a returned buffer
  /// is reused only after a whole call to it, which a worker makes.
  explicit BufferPool(std::size_t limit_bytes, Job fence = nullptr)
      : fence_(std::move(fence)), limit_bytes_(limit_bytes) {}

  /// Memory that comes back here when it is dropped. A pool always gets the same kind of `source`.
  /// Throws Exception.
  std::shared_ptr<void> take(std::size_t bytes, const Source& source = map);
  /// Page-aligned host memory, outside any pool.
  static std::shared_ptr<void> map(std::size_t bytes);

  /// Frees what has lain unused for a few seconds.
  void age(TimePoint now);
  /// Keeps nothing from now on. Returns what it held, for the caller to drop where it may block.
  std::shared_ptr<void> close();

 private:
  struct Spare {
    std::shared_ptr<void> memory;
    std::size_t bytes;
    TimePoint since;
    /// It may be reused once this many fences have ended.
    std::uint64_t fences_needed;
  };

  void give_back(std::shared_ptr<void> memory, std::size_t bytes);

  void fence_if_worthwhile();
  std::vector<Spare> take_spares();

  const Job fence_;
  OriginProcess origin_;
  std::mutex mutex_;
  std::size_t limit_bytes_;
  std::size_t held_bytes_ = 0;
  std::uint64_t fences_begun_ = 0;
  std::uint64_t fences_ended_ = 0;
  std::vector<Spare> spares_;  // Oldest first.
};

}  // namespace manyworld::detail
