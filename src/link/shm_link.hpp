// The link over two rings in shared memory. A Unix socket is its doorbell and reports a crash.
#pragma once

#include <memory>

#include "core/process.hpp"
#include "link/link.hpp"

namespace manyworld::detail {

/// The size of one session's shared memory.
std::size_t shm_segment_bytes();

/// Maps `memory`, which may then be closed. The two ends pass different values of `dialer`.
/// Throws Exception.
std::unique_ptr<Link> make_shm_link(const Fd& memory, Fd socket, bool dialer);

}  // namespace manyworld::detail
