// Moves bytes over a session's stream for collectives, and checks them.
#pragma once

#include "records.hpp"

namespace manyworld::detail::sim {

/// Sends or receives some bytes, or closes the stream, perhaps in the middle of a transfer.
void act_on_stream(SessionRecord& session);
void close_stream(SessionRecord& session);

/// Checks the transfers that have just ended.
void check_streams(Process& process);
/// Whether it is a receive that has not ended, though all its bytes have been sent.
[[nodiscard]] bool is_starved(const StreamRecord& transfer);

}  // namespace manyworld::detail::sim
