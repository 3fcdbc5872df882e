// Saboteur: decides when the next fault of a plan is due. It owns no clock and sends no signal.
#pragma once

#include <optional>

#include "chaos/schedule.hpp"
#include "manyworld/fwd.hpp"

namespace manyworld::cli {

/// Times count from the start of the run. Faults keep their order and their planned times, except
/// that each waits for the one before it to heal, and for half of its calm after that.
class Saboteur {
 public:
  /// No fault is given that would last beyond `duration`.
  Saboteur(const tools::FaultPlan& plan, std::optional<Duration> duration);

  /// The fault to inject now, if any. `settled` says that no earlier one is still open.
  std::optional<tools::Fault> take_due(Duration now, bool settled);

 private:
  tools::EndlessSchedule schedule_;
  tools::Fault next_;
  Duration duration_;
  Duration calm_since_{};
};

}  // namespace manyworld::cli
