// Sealed memory that is shared by passing its descriptor. Each call throws Exception.
#pragma once

#include <fcntl.h>

#include <cstddef>

#include "core/process.hpp"

namespace manyworld::detail {

/// With these nobody can shrink the memory under us, which would raise SIGBUS.
inline constexpr int size_seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

Fd make_shared_memory(const char* name, std::size_t bytes);
void seal(const Fd& memory, int seals);
/// Checks the size and the seals of memory from a peer. `bytes` must not be a multiple of a huge
/// page's size. That rules out hugetlb memory, where a page fault can raise SIGBUS.
void require_sealed(const Fd& memory, std::size_t bytes, int seals);
/// A forked child does not inherit the mapping.
void* map_shared(const Fd& memory, std::size_t bytes, int protection);

}  // namespace manyworld::detail
