// How two members find out, by trying, whether they can share memory.
#include "link/shm_setup.hpp"

#include "link/shared_memory.hpp"
#include "link/shm_link.hpp"

namespace manyworld::detail {

std::unique_ptr<Link> offer_shared_memory(const Ticket& ticket, const std::string& directory) {
  Fd socket = Rendezvous::visit(ticket, directory);
  const Fd memory = make_shared_memory("manyworld", shm_segment_bytes());
  seal(memory, size_seals);
  Rendezvous::deliver(socket, ticket, memory);
  return make_shm_link(memory, std::move(socket), true);
}

std::unique_ptr<Link> take_shared_memory(Rendezvous& rendezvous) {
  auto [socket, memory] = rendezvous.collect();
  require_sealed(memory, shm_segment_bytes(), size_seals);
  return make_shm_link(memory, std::move(socket), false);
}

}  // namespace manyworld::detail
