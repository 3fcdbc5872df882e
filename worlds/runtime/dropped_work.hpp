// What happens when the Work of a send or a receive is dropped with its result untaken.
//
// The program can no longer learn when the operation ends. So by the time that these return, it has
// stopped using the program's memory, and the message of an unfinished receive has gone back. They
// can block for a copy, or for a transfer that a channel has begun.
#pragma once

#include "worlds/runtime/operations.hpp"

namespace manyworld::detail {

void abandon_send(SendOp& op);
/// A detached receive goes on, and its message is thrown away.
void abandon_receive(RecvOp& op, bool detached);

}  // namespace manyworld::detail
