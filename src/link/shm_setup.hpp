// How two members find out, by trying, whether they can share memory.
//
// The one who answers opens a rendezvous. If the dialer can reach it, they are on one machine, and
// the dialer passes a sealed memfd through it. Both calls throw Exception with the reason why not.
#pragma once

#include <memory>
#include <string>

#include "link/link.hpp"
#include "link/rendezvous.hpp"

namespace manyworld::detail {

std::unique_ptr<Link> offer_shared_memory(const Ticket& ticket, const std::string& directory);
/// After the dialer has said that `offer_shared_memory` succeeded.
std::unique_ptr<Link> take_shared_memory(Rendezvous& rendezvous);

}  // namespace manyworld::detail
