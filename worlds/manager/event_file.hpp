// Appends membership events to the file that MANYWORLD_EVENT_FILE names, for tools to follow.
#pragma once

#include <cstdint>
#include <optional>

#include "worlds/manager/services.hpp"
#include "worlds/runtime/context.hpp"

namespace manyworld::detail {

/// Never blocks, and does nothing unless the variable was set when the library was loaded.
/// `incarnation` is this member's own. docs/cli.md gives the format.
void record_event(const Services& services, const Context& context, std::uint64_t incarnation,
                  EventKind kind, const Peer& peer, const std::optional<Error>& error);

}  // namespace manyworld::detail
