// SpareBuffers: the freed buffers that a manager keeps for all its worlds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "core/memory_budget.hpp"
#include "core/process.hpp"
#include "core/time.hpp"
#include "core/workers.hpp"
#include "manyworld/tensor.hpp"

namespace manyworld::detail {

/// A spare serves only a request for the same kind.
struct MemoryKind {
  Device device{};
  bool pinned = false;

  friend bool operator==(const MemoryKind&, const MemoryKind&) = default;
};

/// Together they use only what is unclaimed of the budget, and the oldest go first. Thread-safe.
class SpareBuffers : public std::enable_shared_from_this<SpareBuffers> {
 public:
  static constexpr Duration keep_for = std::chrono::seconds(5);

  /// One BufferPool's spares. The last two fields are guarded by the SpareBuffers that has them.
  struct Owner {
    MemoryKind kind;
    /// Waits until the kind's GPU has finished all earlier work. If there is one, a spare is reused
    /// only after a whole call to it, which a worker makes.
    Job fence;
    std::size_t limit_bytes = 0;
    std::size_t held_bytes = 0;
  };

  explicit SpareBuffers(std::shared_ptr<const MemoryBudget> budget) : budget_(std::move(budget)) {}

  /// While there are spares, `ask(due)` is called to ask for a call of `age` at `due`. It runs
  /// under the lock. Null stops that.
  void set_alarm(std::function<void(TimePoint due)> ask);

  /// The newest spare of that kind and size, whoever gave it back, or else null.
  std::shared_ptr<void> take(MemoryKind kind, std::size_t bytes);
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
    /// It may be reused once this many of its GPU's fences have ended.
    std::uint64_t fences_needed;
  };
  struct Fences {
    std::uint64_t begun = 0;
    std::uint64_t ended = 0;
  };
  class Surplus;
  using Position = std::vector<Spare>::iterator;

  // These need the lock.
  std::shared_ptr<void> remove(Position spare);
  void shrink_to(std::size_t bytes, Surplus& surplus);
  bool awaits_fence(const Spare& spare);
  void fence_if_worthwhile(const std::shared_ptr<Owner>& owner);
  void ask_for_ageing(TimePoint now);

  const std::shared_ptr<const MemoryBudget> budget_;
  OriginProcess origin_;
  mutable std::mutex mutex_;
  std::function<void(TimePoint)> alarm_;
  std::size_t held_bytes_ = 0;
  std::map<int, Fences> fences_by_gpu_;
  std::vector<Spare> spares_;  // Oldest first.
};

}  // namespace manyworld::detail
