// The group that runs collectives over the sessions' own links.
#pragma once

#include <memory>
#include <vector>

#include "channel/group.hpp"
#include "worlds/runtime/session.hpp"

namespace manyworld::detail {

/// A world's sessions by rank. This member's own is null, and so is that of a rank that is away.
using SessionsByRank = std::vector<std::shared_ptr<Session>>;

/// Does a bounded amount of each session's I/O.
Poll poll_all(const SessionsByRank& sessions, const Operation& awaited);
/// Hands each link back to the control thread.
void unpark_all(const SessionsByRank& sessions);

/// It takes each session's lock.
std::shared_ptr<Group> make_link_group(std::shared_ptr<const SessionsByRank> sessions, int rank,
                                       std::uint64_t epoch, const Memory& memory);

}  // namespace manyworld::detail
