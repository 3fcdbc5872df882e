// Gives the pages of idle memory back to the kernel, while its addresses stay valid.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <span>

namespace manyworld::detail {

inline std::size_t page_bytes() noexcept { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

enum class Backing {
  process,  ///< Private memory, as from malloc. `free` alone would mostly leave it resident.
  shared,   ///< A writable shared mapping. The pages go from every process that maps them.
};

/// Frees the pages that lie wholly inside `memory`, which then read as zero. Where the kernel
/// refuses, as for locked memory, nothing changes.
inline void discard_pages(std::span<std::byte> memory,
                          Backing backing = Backing::process) noexcept {
  const std::size_t page = page_bytes();
  const std::size_t lead = (page - reinterpret_cast<std::uintptr_t>(memory.data()) % page) % page;
  if (memory.size() < lead + page) return;
  madvise(memory.data() + lead, (memory.size() - lead) / page * page,
          backing == Backing::shared ? MADV_REMOVE : MADV_DONTNEED);
}

}  // namespace manyworld::detail
