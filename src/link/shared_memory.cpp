// Sealed memory that is shared by passing its descriptor.
#include "link/shared_memory.hpp"

#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "core/text.hpp"

namespace manyworld::detail {

Fd make_shared_memory(const char* name, std::size_t bytes) {
  Fd memory = Fd::open([&] { return memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  require_system(static_cast<bool>(memory), "memfd_create");
  require_system(ftruncate(memory.get(), static_cast<off_t>(bytes)) == 0, "ftruncate");
  return memory;
}

void seal(const Fd& memory, int seals) {
  require_system(fcntl(memory.get(), F_ADD_SEALS, seals) == 0, "cannot seal the memory");
}

void require_sealed(const Fd& memory, std::size_t bytes, int seals) {
  struct stat info {};
  const int found = fcntl(memory.get(), F_GET_SEALS);
  if (found < 0 || (found & seals) != seals || fstat(memory.get(), &info) != 0 ||
      static_cast<std::size_t>(info.st_size) != bytes) {
    throw_error(Errc::unavailable, "the memory that was passed is not a sealed segment");
  }
}

void* map_shared(const Fd& memory, std::size_t bytes, int protection) {
  void* start = mmap(nullptr, bytes, protection, MAP_SHARED, memory.get(), 0);
  if (start == MAP_FAILED) throw_error(Errc::resource_exhausted, "mmap: ", errno_text(errno));
  madvise(start, bytes, MADV_DONTFORK);
  return start;
}

}  // namespace manyworld::detail
