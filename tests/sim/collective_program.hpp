// The part of the simulated programs that calls collectives.
#pragma once

#include "collectives.hpp"

namespace manyworld::detail::sim {

/// The next collective, or a regroup if the last call has failed. After the `last`, it leaves.
void call_next(Participant& member, bool last = false);
/// Mostly that, but it may also cancel, regroup for no reason, or call something else than the
/// rest.
void act_in_collectives_soon(Participant& member);
void on_call_ended(const CollectiveCall& call);

}  // namespace manyworld::detail::sim
