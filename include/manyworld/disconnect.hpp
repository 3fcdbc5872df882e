// Ending a session on purpose, for layers that are built on a world.
#pragma once

#include <string_view>

#include "manyworld/peer.hpp"

namespace manyworld {

/// Ends the session as a broken connection would: on both sides its operations fail with
/// `peer_lost`, and the two members connect again. It does nothing if the session has ended.
MANYWORLD_API void disconnect(const Peer& peer, std::string_view reason);

}  // namespace manyworld
