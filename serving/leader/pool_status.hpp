// A PoolStatus from what the dispatcher knows.
#pragma once

#include <functional>

#include "dispatch/dispatcher.hpp"

namespace manyworld::serving {

/// `identify` fills in a replica's name and pid. A pool that is `closed` has only its totals.
PoolStatus status_of(const Dispatcher& dispatcher, bool closed,
                     const std::function<void(Id, ReplicaStatus&)>& identify);

}  // namespace manyworld::serving
