// Holds each fault back until its time.
#include "cli/saboteur.hpp"

#include <algorithm>
#include <utility>

namespace manyworld::cli {

Saboteur::Saboteur(const tools::FaultPlan& plan, Duration warmup, std::optional<Duration> duration)
    : schedule_(plan),
      next_(schedule_.next()),
      begin_(warmup),
      duration_(duration.value_or(Duration::max())) {}

std::optional<tools::Fault> Saboteur::take_due(Duration now, bool connected, bool settled) {
  if (connected) begin_ = std::min(begin_, now);
  if (!settled) calm_since_ = now;
  const Duration due = std::max(begin_ + next_.strike_at, calm_since_ + next_.calm / 2);
  if (now < due || due + (next_.restart_at - next_.strike_at) > duration_) return std::nullopt;
  calm_since_ = now;
  return std::exchange(next_, schedule_.next());
}

}  // namespace manyworld::cli
