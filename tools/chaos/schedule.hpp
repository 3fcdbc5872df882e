// Faults, and schedules that say when they strike which rank.
#pragma once

#include <chrono>
#include <string_view>
#include <vector>

namespace manyworld::tools {

enum class FaultKind { kill, freeze };

/// "kill" or "freeze".
std::string_view to_string(FaultKind kind) noexcept;
/// SIGKILL or SIGSTOP.
int signal_of(FaultKind kind) noexcept;

/// Times count from the start of the run, and are the earliest: a driver restarts a rank only once
/// its fault has been noticed, and goes on to the next fault only once the rank has healed.
struct Fault {
  FaultKind kind = FaultKind::kill;
  int rank = 0;
  std::chrono::nanoseconds strike_at{};
  std::chrono::nanoseconds restart_at{};
};

/// In order of time.
using Schedule = std::vector<Fault>;

/// Kills one rank and later freezes another, with healthy stretches before, between and after.
Schedule kill_then_freeze(int killed_rank, int frozen_rank, std::chrono::nanoseconds duration);

}  // namespace manyworld::tools
