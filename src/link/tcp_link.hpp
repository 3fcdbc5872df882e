// The link over a TCP socket.
#pragma once

#include <memory>

#include "core/process.hpp"
#include "link/link.hpp"

namespace manyworld::detail {

/// `socket` is connected and non-blocking.
std::unique_ptr<Link> make_tcp_link(Fd socket);

}  // namespace manyworld::detail
