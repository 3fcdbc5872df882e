// SpareBuffers: the freed buffers that a manager keeps for all its worlds.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "core/memory_budget.hpp"
#include "core/process.hpp"
#include "core/time.hpp"
#include "core/workers.hpp"
#include "manyworld/tensor.hpp"

namespace manyworld::detail {

/// Together they use only what is unclaimed of the budget, and the oldest go first. Thread-safe.
class SpareBuffers {
 public:
  static constexpr Duration keep_for = std::chrono::seconds(5);

  /// One BufferPool's spares. The last two fields are guarded by the SpareBuffers that has them.
  struct Owner {
    Device device;
    std::size_t limit_bytes = 0;
    std::size_t held_bytes = 0;
  };

  explicit SpareBuffers(std::shared_ptr<const MemoryBudget> budget) : budget_(std::move(budget)) {}

  /// While there are spares, `ask(due)` is called to ask for a call of `age` at `due`. It runs
  /// under the lock. Null stops that.
  void set_alarm(std::function<void(TimePoint due)> ask);

  /// The newest spare of that device and size, whoever gave it back, or else null.
  std::shared_ptr<void> take(Device device, std::size_t bytes);
  void give_back(const std::shared_ptr<Owner>& owner, std::shared_ptr<void> memory,
                 std::size_t bytes);
  /// Frees what has lain unused for `keep_for`, and what the budget no longer has room for.
  void age(TimePoint now);
  /// Frees all of them on this thread, and says whether there were any.
  bool drop_all();
  /// Keeps nothing of `owner` from now on. Returns its spares, or null, for the caller to drop.
  std::shared_ptr<void> close(Owner& owner);

  [[nodiscard]] std::size_t held_bytes() const;

 private:
  struct Spare {
    std::shared_ptr<void> memory;
    std::size_t bytes;
    TimePoint since;
    std::shared_ptr<Owner> owner;
  };
  class Surplus;
  using Position = std::vector<Spare>::iterator;

  // These need the lock.
  std::shared_ptr<void> remove(Position spare);
  void shrink_to(std::size_t bytes, Surplus& surplus);
  void ask_for_ageing(TimePoint now);

  const std::shared_ptr<const MemoryBudget> budget_;
  OriginProcess origin_;
  mutable std::mutex mutex_;
  std::function<void(TimePoint)> alarm_;
  std::size_t held_bytes_ = 0;
  std::vector<Spare> spares_;  // Oldest first.
};

}  // namespace manyworld::detail
