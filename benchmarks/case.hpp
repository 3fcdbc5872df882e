// Case: what to measure, how to take a sample of it, and its targets.
#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "contender.hpp"

namespace manyworld::bench {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

inline constexpr std::size_t kib = 1024;
inline constexpr std::size_t mib = 1024 * kib;

/// The samples of each contender in a case whose samples take seconds.
inline constexpr int slow_rounds = 5;
/// For the cases that compare systems on one machine. Its speed jumps, so many short rounds give
/// ratios that repeat better than those of a few long ones.
inline constexpr Seconds short_loop{0.05};

/// What one sample is taken of.
struct Trial {
  Contender contender{};
  std::size_t bytes = 0;
  /// How long a timed loop should run.
  Seconds duration{};
  /// The command that runs the case's `in_child` with this same trial.
  std::vector<std::string> argv{};
  /// One of the case's `world_counts`, or 0 if it has none.
  std::size_t worlds = 0;
  /// One of the case's `rank_counts`.
  int ranks = 2;
  /// One of the case's `round_trips`, or 0 if it has none.
  std::chrono::milliseconds round_trip{};
  /// For both hosts of a slow link. Empty means the machine's default.
  std::string link_congestion_control{};
};

/// What Manyworld aims for on one route at one size: a ratio, or else a limit.
struct Target {
  std::string route{};
  std::size_t bytes = 0;
  /// The system that `times_better` refers to, on the same route. Empty means the baseline.
  std::string compared{};
  /// At least this many times better than that system.
  std::optional<double> times_better{};
  /// No worse than this value, in the case's unit.
  std::optional<double> limit{};
  int ranks = 2;
  std::string system = "manyworld";
};

/// One of several quantities that a single sample yields.
struct Figure {
  std::string name{};
  std::string unit{};
  bool higher_is_better = false;
  /// Manyworld's target, on every route.
  std::optional<double> limit{};
  /// Replaces `limit` on the route `tls`.
  std::optional<double> tls_limit{};
  /// Smaller messages have no target.
  std::size_t limit_from_bytes = 0;
  /// In place of a limit, as in Target.
  std::string compared{};
  std::optional<double> times_better{};
};

struct Case {
  std::string name{};
  std::string unit{};
  bool higher_is_better = false;
  std::vector<std::size_t> sizes{};
  std::vector<Target> targets{};
  /// Samples per contender, in a full run and with `--quick`.
  int rounds = 15;
  int quick_rounds = 5;
  std::function<bool(const Contender&)> applies_to = [](const Contender& contender) {
    return contender.in_every_case;
  };
  /// Takes one sample, from the benchmark's first process.
  std::function<double(const Trial&)> sample = [](const Trial& trial) {
    return trial.contender.launch(trial.argv, trial.ranks);
  };
  /// Runs in each process that `sample` starts.
  std::function<void(const Trial&)> in_child{};
  /// If there are any, they replace `unit`, `higher_is_better` and `targets`, and `sample_figures`
  /// replaces `sample`. It returns their values in the same order.
  std::vector<Figure> figures{};
  std::function<std::vector<double>(const Trial&)> sample_figures{};
  /// If there are any, the case is measured with each of these numbers of worlds.
  std::vector<std::size_t> world_counts{};
  /// The same for the ranks of one world.
  std::vector<int> rank_counts{};
  /// The same for the round trip of a slow link, which needs root.
  std::vector<std::chrono::milliseconds> round_trips{};
  /// Narrows `applies_to` by a trial's size, worlds and ranks.
  std::function<bool(const Trial&)> can_measure = [](const Trial&) { return true; };
  /// True for a trial that is left out, to save time, unless `--route` names its route.
  std::function<bool(const Trial&)> only_if_named = [](const Trial&) { return false; };
  /// Trial::duration, unless `--seconds` or `--quick` changes it.
  Seconds duration{0.25};
};

Case latency_case();
Case rate_case();
Case all_reduce_case();
Case crash_case();
Case freeze_case();
Case rejoin_case();
Case large_crash_case();
Case shrink_case();

Case network_case();
Case behind_bulk_case();

Case receive_case();
Case worlds_case();
Case churn_case();
Case bulk_case();
Case sparse_case();
Case oversubscribed_case();

Case serving_overhead_case();
Case serving_kill_case();
Case serving_scale_case();
Case serving_small_copy_case();
Case serving_large_copy_case();

Case gpu_latency_case();
Case gpu_throughput_case();
Case gpu_rate_case();
Case gpu_crash_case();
Case gpu_crash_pause_case();
Case gpu_freeze_pause_case();
Case gpu_rejoin_case();

}  // namespace manyworld::bench
