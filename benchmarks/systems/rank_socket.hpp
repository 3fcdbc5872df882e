// Connects the two ranks with a TCP socket, for the bare systems.
#pragma once

#include <string>

#include "process/descriptor.hpp"

namespace manyworld::bench {

// Each returns once the other rank has connected too. The socket has TCP_NODELAY, as Manyworld's.

/// Over loopback. The socket never blocks.
tools::Descriptor connect_ranks();
/// To rank 0's IPv4 address. The socket blocks.
tools::Descriptor connect_ranks_at(const std::string& host);

}  // namespace manyworld::bench
