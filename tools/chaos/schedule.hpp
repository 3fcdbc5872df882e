// Faults, and schedules that say which rank gets each one, and when.
#pragma once

#include <chrono>
#include <cstdint>
#include <random>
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
  std::chrono::nanoseconds inject_at{};
  std::chrono::nanoseconds restart_at{};
  /// The least time from the previous fault's healing to this injection.
  std::chrono::nanoseconds quiet_before{};
  /// The least time from the notice to the restart.
  std::chrono::nanoseconds restart_delay{};
};

/// A seed gives the same numbers on every platform.
class SeededRandom {
 public:
  explicit SeededRandom(std::uint64_t seed) : engine_(seed) {}

  /// From 0 to `limit` - 1.
  int below(int limit);
  std::chrono::nanoseconds between(std::chrono::nanoseconds low, std::chrono::nanoseconds high);

 private:
  std::mt19937_64 engine_;
};

/// In order of time.
using Schedule = std::vector<Fault>;

/// Kills one rank and later freezes another, with healthy stretches before, between and after.
Schedule kill_then_freeze(int killed_rank, int frozen_rank, std::chrono::nanoseconds duration);

/// As many kills as freezes, or one more, in a random order, at random moments and on random ranks
/// from 1 to `senders`. A seed gives the same schedule on every platform.
Schedule random_faults(int count, int senders, std::uint64_t seed);

/// What an endless schedule is drawn from.
struct FaultPlan {
  /// Neither may be empty.
  std::vector<FaultKind> kinds{};
  std::vector<int> victims{};
  std::uint64_t seed = 0;
  /// The quiet time between two faults is from half of this to one and a half times it.
  std::chrono::nanoseconds interval{};
  /// How long a killed rank stays away, and a frozen one frozen.
  std::chrono::nanoseconds down_for{};
  std::chrono::nanoseconds freeze_for{};
};

/// One fault at a time, for ever. The same plan gives the same faults.
class EndlessSchedule {
 public:
  explicit EndlessSchedule(FaultPlan plan);
  Fault next();

 private:
  FaultPlan plan_;
  SeededRandom random_;
  std::chrono::nanoseconds quiet_from_{};
  /// The kinds left in this round. Each comes once per round, so that a short run has them all.
  std::vector<FaultKind> round_;
};

}  // namespace manyworld::tools
