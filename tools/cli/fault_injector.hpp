// FaultInjector: decides when the next fault of a plan is due. The caller gives the time, and sends
// the signal.
#pragma once

#include <optional>

#include "cli/flags.hpp"

namespace manyworld::cli {

/// Times count from the start of the run. The schedule begins once the ranks have connected, or
/// else after the warm-up, so that a program that starts slowly is not killed before it has begun.
///
/// Faults then keep their planned times, with two exceptions. A fault waits until the previous one
/// has an outcome and half of its own `quiet_before` has passed since. And a fault is never due if
/// its restart or thaw would come after the end of the run.
class FaultInjector {
 public:
  FaultInjector(const tools::FaultPlan& plan, Duration warmup, std::optional<Duration> duration);

  /// The fault to inject now, if any. `no_open_fault` says that all earlier ones have an outcome.
  std::optional<tools::Fault> take_due(Duration now, bool connected, bool no_open_fault);

 private:
  tools::EndlessSchedule schedule_;
  tools::Fault next_;
  Duration begin_;
  Duration duration_;
  Duration quiet_since_{};
};

}  // namespace manyworld::cli
