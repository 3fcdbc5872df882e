// Event: a change in a world's membership.
#pragma once

#include <optional>
#include <string_view>

#include "manyworld/world.hpp"

namespace manyworld {

/// New kinds are only ever added at the end.
enum class EventKind {
  formed,       ///< The world became whole, for the first time or again.
  peer_joined,  ///< A session began.
  peer_lost,    ///< A session ended without a goodbye.
  peer_left,    ///< A member said goodbye.
  closed,       ///< This process is out of the world. It is the world's last event.
};

MANYWORLD_API std::string_view to_string(EventKind kind) noexcept;

struct Event {
  EventKind kind = EventKind::formed;
  World world{};
  /// The session, for the `peer_` kinds.
  Peer peer{};
  /// Why, for `peer_lost`, `peer_left` and `closed`. After a plain leave its code is `closed`.
  std::optional<Error> error{};
};

}  // namespace manyworld
