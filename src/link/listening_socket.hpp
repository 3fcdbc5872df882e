// Opens a TCP socket that listens.
#pragma once

#include "core/process.hpp"
#include "link/address.hpp"

namespace manyworld::detail {

/// It does not block. Throws Exception: `address_in_use` if the port is busy, and `unavailable` if
/// the address is not this machine's.
Fd listening_socket(const Endpoint& endpoint);

}  // namespace manyworld::detail
