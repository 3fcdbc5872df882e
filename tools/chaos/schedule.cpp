// Lays faults out in time.
#include "chaos/schedule.hpp"

#include <csignal>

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

}  // namespace manyworld::tools
