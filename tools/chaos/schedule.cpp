// Lays faults out in time.
#include "chaos/schedule.hpp"

#include <csignal>
#include <random>

namespace manyworld::tools {

std::string_view to_string(FaultKind kind) noexcept {
  return kind == FaultKind::kill ? "kill" : "freeze";
}

int signal_of(FaultKind kind) noexcept { return kind == FaultKind::kill ? SIGKILL : SIGSTOP; }

Schedule kill_then_freeze(int killed_rank, int frozen_rank, std::chrono::nanoseconds duration) {
  const auto at = [duration](int percent) { return duration / 100 * percent; };
  // The freeze gets the longer outage, since it takes a watchdog's timeout to notice.
  return {
      {.kind = FaultKind::kill, .rank = killed_rank, .strike_at = at(15), .restart_at = at(35)},
      {.kind = FaultKind::freeze, .rank = frozen_rank, .strike_at = at(55), .restart_at = at(85)}};
}

Schedule random_faults(int count, int senders, std::uint64_t seed) {
  // The standard fixes the engine's output, but not that of its distributions.
  std::mt19937_64 engine(seed);
  const auto below = [&engine](int limit) {
    return static_cast<int>(engine() % static_cast<std::uint64_t>(limit));
  };
  Schedule schedule;
  int freezes_left = count / 2;
  for (int left = count; left > 0; --left) {
    const bool freeze = below(left) < freezes_left;
    if (freeze) --freezes_left;
    schedule.push_back({.kind = freeze ? FaultKind::freeze : FaultKind::kill,
                        .rank = 1 + below(senders),
                        .calm = std::chrono::microseconds(below(300'000)),
                        .absence = std::chrono::microseconds(below(100'000))});
  }
  return schedule;
}

}  // namespace manyworld::tools
