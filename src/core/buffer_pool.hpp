// Keeps large receive buffers for reuse, since touching fresh pages costs more than the copy.
#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <vector>

#include "core/process.hpp"
#include "core/time.hpp"

namespace manyworld::detail {

class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  /// Smaller buffers are left to malloc.
  static constexpr std::size_t smallest = std::size_t{128} << 10U;

  explicit BufferPool(std::size_t limit_bytes) : limit_bytes_(limit_bytes) {}

  /// Page-aligned memory that comes back here when it is dropped. Throws Exception.
  std::shared_ptr<void> take(std::size_t bytes);
  /// The same, outside any pool.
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
  };

  void give_back(std::shared_ptr<void> memory, std::size_t bytes);

  Birth birth_;
  std::mutex mutex_;
  std::size_t limit_bytes_;
  std::size_t held_bytes_ = 0;
  std::vector<Spare> spares_;  // Oldest first.
};

}  // namespace manyworld::detail
