// The `operator new` that a shared library's own code calls, by the linker's --wrap. The program's
// `new` is left alone, and is still what allocates.
#include "core/memory_reserve.hpp"

// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl*,readability-identifier-naming)
extern "C" void* __real__Znwm(std::size_t bytes);

extern "C" void* __wrap__Znwm(std::size_t bytes) {
  if (bytes > manyworld::detail::max_reserve_allocation) return __real__Znwm(bytes);
  return manyworld::detail::retry_with_reserve([bytes] { return __real__Znwm(bytes); });
}
// NOLINTEND(bugprone-reserved-identifier,cert-dcl*,readability-identifier-naming)
