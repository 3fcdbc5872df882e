// The checks on collectives: which calls may succeed together, and which a loss must fail.
#pragma once

#include "collectives.hpp"

namespace manyworld::detail::sim {

void check_new_call(const CollectiveCall& call);
/// For the first unfinished call, after the gate has heard of the end of `lost`.
void check_call_after_loss(const CollectiveCall& call, const SessionRecord& lost);
void check_ended_call(CollectiveCall& call);

}  // namespace manyworld::detail::sim
