// How two members find out, by trying, whether they can share memory.
#include "link/shm_setup.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/text.hpp"
#include "link/shm_link.hpp"

namespace manyworld::detail {
namespace {

/// Once it is sealed, nobody can shrink the memory under us, which would raise SIGBUS.
constexpr int seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

}  // namespace

std::unique_ptr<Link> offer_shared_memory(const Ticket& ticket, const std::string& directory) {
  Fd socket = Rendezvous::visit(ticket, directory);
  const Fd memory =
      Fd::open([] { return memfd_create("manyworld", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  require_system(static_cast<bool>(memory), "memfd_create");
  require_system(ftruncate(memory.get(), static_cast<off_t>(shm_segment_bytes())) == 0,
                 "ftruncate");
  require_system(fcntl(memory.get(), F_ADD_SEALS, seals) == 0, "cannot seal the memory");
  Rendezvous::deliver(socket, ticket, memory);
  return make_shm_link(memory, std::move(socket), true);
}

std::unique_ptr<Link> take_shared_memory(Rendezvous& rendezvous) {
  auto [socket, memory] = rendezvous.collect();
  struct stat info {};
  const int found_seals = fcntl(memory.get(), F_GET_SEALS);
  if (found_seals < 0 || (found_seals & seals) != seals || fstat(memory.get(), &info) != 0 ||
      static_cast<std::size_t>(info.st_size) != shm_segment_bytes()) {
    throw_error(Errc::unavailable, "the memory that was passed is not a sealed segment");
  }
  return make_shm_link(memory, std::move(socket), false);
}

}  // namespace manyworld::detail
