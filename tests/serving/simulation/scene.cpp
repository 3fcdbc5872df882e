// Chooses a run's settings and its troubles.
#include "serving/simulation/scene.hpp"

namespace manyworld::serving::sim {

Plan::Plan(Random& random)
    : models(random.one_in(3) ? std::vector<std::string>{"a", "b"} : std::vector<std::string>{""}),
      longest_delay(random.among<Duration>({100us, 3ms, 30ms})),
      length(random.among<Duration>({50ms, 500ms, 4s})),
      upgrades(random.one_in(3)) {
  const int kind = random.below(8);
  if (kind == 1) deadly_requests = true;
  if (kind > 1) {
    for (bool* const trouble : {&kills, &freezes, &cuts, &hangs, &breakdowns, &bad_requests,
                                &deadly_requests, &fickle_callers, &tight}) {
      *trouble = random.one_in(kind > 4 ? 2 : 4);
    }
  }
  settings = {.stages = 1 + random.index_below(3),
              .max_in_flight = 1 + random.index_below(4),
              .max_queued = tight ? 1 + random.index_below(8) : 1000,
              .max_attempts = random.between(kind == 1 ? 2 : 1, 4),
              .handler_timeout = 1s,
              .idle_timeout = fickle_callers ? random.among<Duration>({700ms, 3s}) : 10min,
              .max_generations = tight ? 1 + random.index_below(4) : 1000,
              .version_patience = 500ms};
}

}  // namespace manyworld::serving::sim
