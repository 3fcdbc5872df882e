// Saboteur: decides when the next fault of a plan is due. It owns no clock and sends no signal.
#pragma once

#include <optional>

#include "cli/flags.hpp"

namespace manyworld::cli {

/// Times count from the start of the run. The schedule begins once the ranks have connected, or
/// else after the warm-up, so that a program that starts slowly is not struck before it has begun.
/// Faults keep their planned times from then on, except that each waits for the one before it to
/// heal, and for half of its calm after that. None is given that would outlast the duration.
class Saboteur {
 public:
  Saboteur(const tools::FaultPlan& plan, Duration warmup, std::optional<Duration> duration);

  /// The fault to inject now, if any. `settled` says that no earlier one is still open.
  std::optional<tools::Fault> take_due(Duration now, bool connected, bool settled);

 private:
  tools::EndlessSchedule schedule_;
  tools::Fault next_;
  Duration begin_;
  Duration duration_;
  Duration calm_since_{};
};

}  // namespace manyworld::cli
