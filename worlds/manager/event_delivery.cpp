// Hands an event to a manager's `on_event`.
#include "worlds/manager/event_delivery.hpp"

#include "manyworld/detail/wake_up.hpp"

namespace manyworld::detail {

void post_event(const std::shared_ptr<SerialQueue>& callbacks,
                std::shared_ptr<const std::function<void(const Event&)>> on_event,
                std::shared_ptr<std::atomic<int>> queued, Event event) {
  const auto* stages = on_event->target<EventStages>();
  const auto shared_event = std::make_shared<const Event>(std::move(event));
  Job call = [on_event = std::move(on_event), queued = std::move(queued), stages, shared_event] {
    --*queued;
    const auto& function = stages != nullptr ? stages->callback : *on_event;
    if (function) function(*shared_event);
  };
  if (stages == nullptr) return callbacks->post(std::move(call));
  // `call` keeps `stages` alive.
  callbacks->wake_ups().post([callbacks, stages, shared_event, call = std::move(call)]() mutable {
    stages->wake_up(*shared_event);
    if (!stages->callback) return call();
    callbacks->post(std::move(call));
  });
}

}  // namespace manyworld::detail
