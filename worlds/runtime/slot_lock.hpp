// The annotations for what a slot's lock guards: the slot, and all its sessions with their parts.
//
// Those parts do not know the mutex. So for clang's -Wthread-safety, one empty object stands for
// the lock of whichever slot they belong to, and `Slot::transact` holds it.
#pragma once

#include "core/lock.hpp"

namespace manyworld::detail {

class MW_THREAD_SAFETY(capability("mutex")) SlotLockTag {};
inline constexpr SlotLockTag slot_lock;

}  // namespace manyworld::detail

/// For a function or lambda that runs within a transaction of its slot.
#define MW_UNDER_SLOT_LOCK MW_REQUIRES(::manyworld::detail::slot_lock)
/// For a function that starts such a transaction.
#define MW_TAKES_SLOT_LOCK MW_EXCLUDES(::manyworld::detail::slot_lock)
#define MW_SLOT_GUARDED MW_GUARDED_BY(::manyworld::detail::slot_lock)
