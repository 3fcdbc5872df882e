// Runs a call as Gloo's collectives.
#pragma once

#include "channel/gloo/mesh.hpp"
#include "channel/group.hpp"

namespace manyworld::detail {

/// Blocks. Whether it returns or throws, Gloo has let go of the call's memory.
void run_on_gloo(const std::shared_ptr<Mesh>& mesh, const GroupCall& call);

}  // namespace manyworld::detail
