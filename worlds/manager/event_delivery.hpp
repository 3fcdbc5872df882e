// Hands an event to a manager's `on_event`.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "core/workers.hpp"
#include "manyworld/event.hpp"

namespace manyworld::detail {

/// Calls `on_event` on the world's `callbacks`, and takes one from `queued` just before.
void post_event(const std::shared_ptr<SerialQueue>& callbacks,
                std::shared_ptr<const std::function<void(const Event&)>> on_event,
                std::shared_ptr<std::atomic<int>> queued, Event event);

}  // namespace manyworld::detail
