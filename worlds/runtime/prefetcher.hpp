// Prefetcher: spends the manager's budget for one session, on fetching ahead and on its window.
#pragma once

#include "core/memory_budget.hpp"
#include "protocol/session_core.hpp"
#include "worlds/runtime/fetch_queue.hpp"

namespace manyworld::detail {

/// Its calls need the slot's lock.
class Prefetcher {
 public:
  Prefetcher(SessionCore& core, MemoryBudget& budget) : core_(core), claim_(budget) {}

  /// Tells the budget what the core holds now.
  void settle() noexcept { claim_.settle(core_.backlog().prefetched, core_.window_in_use()); }

  /// Accepts the offers that the budget has room for, but none if other sessions wait for it.
  /// Returns true if the message that the inbox needs next is left over.
  bool fetch_ahead(const Backlog& leftovers, bool others_wait);
  /// It is this session's turn to fetch that message, if need be beyond the budget.
  FetchOutcome fetch_in_turn(const Backlog& leftovers, bool may_overdraw);

  /// Extends the window if the core asks for that.
  void grow_window(const Backlog& leftovers);
  /// Call it regularly. While other sessions may need it, it takes back what is more than this
  /// one's share, and a window that is hardly used.
  void review_window(TimePoint now);

 private:
  SessionCore& core_;
  BudgetClaim claim_;
  TimePoint next_review_{};
  std::uint64_t spent_at_review_ = 0;
};

}  // namespace manyworld::detail
