// Lays faults out in time.
#include "chaos/schedule.hpp"

#include <csignal>
#include <utility>

namespace manyworld::tools {

std::string_view to_string(FaultKind kind) noexcept {
  return kind == FaultKind::kill ? "kill" : "freeze";
}

int signal_of(FaultKind kind) noexcept { return kind == FaultKind::kill ? SIGKILL : SIGSTOP; }

// The standard fixes the engine's output, but not that of its distributions.
int SeededRandom::below(int limit) {
  return static_cast<int>(engine_() % static_cast<std::uint64_t>(limit));
}

std::chrono::nanoseconds SeededRandom::between(std::chrono::nanoseconds low,
                                               std::chrono::nanoseconds high) {
  const auto choices = static_cast<std::uint64_t>((high - low).count()) + 1;
  return low + std::chrono::nanoseconds(engine_() % choices);
}

Schedule kill_then_freeze(int killed_rank, int frozen_rank, std::chrono::nanoseconds duration) {
  const auto at = [duration](int percent) { return duration / 100 * percent; };
  // The freeze gets the longer outage, since it takes a watchdog's timeout to notice.
  return {
      {.kind = FaultKind::kill, .rank = killed_rank, .inject_at = at(15), .restart_at = at(35)},
      {.kind = FaultKind::freeze, .rank = frozen_rank, .inject_at = at(55), .restart_at = at(85)}};
}

Schedule random_faults(int count, int senders, std::uint64_t seed) {
  SeededRandom random(seed);
  Schedule schedule;
  int freezes_left = count / 2;
  for (int left = count; left > 0; --left) {
    const bool freeze = random.below(left) < freezes_left;
    if (freeze) --freezes_left;
    schedule.push_back({.kind = freeze ? FaultKind::freeze : FaultKind::kill,
                        .rank = 1 + random.below(senders),
                        .quiet_before = std::chrono::microseconds(random.below(300'000)),
                        .restart_delay = std::chrono::microseconds(random.below(100'000))});
  }
  return schedule;
}

EndlessSchedule::EndlessSchedule(FaultPlan plan) : plan_(std::move(plan)), random_(plan_.seed) {}

Fault EndlessSchedule::next() {
  if (round_.empty()) round_ = plan_.kinds;
  const auto kind = round_.begin() + random_.below(static_cast<int>(round_.size()));
  Fault fault{.kind = *kind};
  round_.erase(kind);
  fault.rank = *(plan_.victims.begin() + random_.below(static_cast<int>(plan_.victims.size())));
  fault.quiet_before = random_.between(plan_.interval / 2, plan_.interval * 3 / 2);
  fault.inject_at = quiet_from_ + fault.quiet_before;
  fault.restart_at =
      fault.inject_at + (fault.kind == FaultKind::kill ? plan_.down_for : plan_.freeze_for);
  quiet_from_ = fault.restart_at;
  return fault;
}

}  // namespace manyworld::tools
