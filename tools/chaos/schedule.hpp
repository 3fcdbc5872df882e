// Faults, and schedules that say when they strike which rank.
#pragma once

#include <chrono>
#include <cstdint>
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
  /// The least time from the previous fault's healing to the strike.
  std::chrono::nanoseconds calm{};
  /// The least time from the notice to the restart.
  std::chrono::nanoseconds absence{};
};

/// In order of time.
using Schedule = std::vector<Fault>;

/// Kills one rank and later freezes another, with healthy stretches before, between and after.
Schedule kill_then_freeze(int killed_rank, int frozen_rank, std::chrono::nanoseconds duration);

/// As many kills as freezes, or one more, in a random order, at random moments and on random ranks
/// from 1 to `senders`. A seed gives the same schedule on every platform.
Schedule random_faults(int count, int senders, std::uint64_t seed);

}  // namespace manyworld::tools
