// The memory reserve, which lets the library update its state and report errors when the heap is
// full.
//
// Queuing a callback, arming a timer and wording an error all allocate, often under a lock and half
// way through a change. So in the shared libraries, `new` is routed through `retry_with_reserve`:
// when it fails, a piece of the reserve goes back to the system and it is tried again. Two kinds of
// allocation bypass the reserve, and their callers must handle a failure: the memory of tensors,
// and anything above `max_reserve_allocation`.
#pragma once

#include <cstddef>
#include <new>

#include "core/time.hpp"
#include "manyworld/export.hpp"

namespace manyworld::detail {

/// The list of shapes of a message with the most tensors fits. Long metadata does not.
inline constexpr std::size_t max_reserve_allocation = std::size_t{4} << 20U;

/// Takes back the pieces that were given up, as far as the system has memory. Returns whether at
/// least half of the reserve is there. With a whole reserve it costs one load.
bool refill_memory_reserve() noexcept;

/// Gives up a piece of the reserve or, if none is left, pauses for other threads to free memory.
/// False once the failures that began at `first_failure` have lasted too long.
MANYWORLD_API bool make_room(TimePoint first_failure) noexcept;

/// Calls `allocate` until it stops throwing std::bad_alloc, or there is no more room to be made.
template <class F>
auto retry_with_reserve(F&& allocate) {
  for (TimePoint first_failure = never;;) {
    try {
      return allocate();
    } catch (const std::bad_alloc&) {
      if (first_failure == never) first_failure = Clock::now();
      if (!make_room(first_failure)) throw;
    }
  }
}

}  // namespace manyworld::detail
