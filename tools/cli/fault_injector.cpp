// Holds each fault back until its time.
#include "cli/fault_injector.hpp"

#include <algorithm>
#include <utility>

namespace manyworld::cli {

FaultInjector::FaultInjector(const tools::FaultPlan& plan, Duration warmup,
                             std::optional<Duration> duration)
    : schedule_(plan),
      next_(schedule_.next()),
      begin_(warmup),
      duration_(duration.value_or(Duration::max())) {}

std::optional<tools::Fault> FaultInjector::take_due(Duration now, bool connected,
                                                    bool no_open_fault) {
  if (connected) begin_ = std::min(begin_, now);
  if (!no_open_fault) quiet_since_ = now;
  const Duration due = std::max(begin_ + next_.inject_at, quiet_since_ + next_.quiet_before / 2);
  if (now < due || due + (next_.restart_at - next_.inject_at) > duration_) return std::nullopt;
  quiet_since_ = now;
  return std::exchange(next_, schedule_.next());
}

}  // namespace manyworld::cli
