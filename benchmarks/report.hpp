// Prints medians, as JSON lines or as a table that compares them with their targets.
#pragma once

#include <chrono>
#include <cstddef>
#include <string>
#include <vector>

#include "case.hpp"

namespace manyworld::bench {

/// One figure of one case, at one size, and number of worlds, ranks or round trip.
struct Quantity {
  /// The case's.
  std::string name{};
  /// Empty if the case has only one.
  std::string figure{};
  std::string unit{};
  bool higher_is_better = false;
  std::size_t bytes = 0;
  /// 0 if the case does not vary it.
  std::size_t worlds = 0;
  int ranks = 2;
  /// Of a slow link, or 0.
  std::chrono::milliseconds round_trip{};
  /// What every contender's TCP used, or `mixed`.
  std::string congestion_control{};
  std::vector<Target> targets{};
};

/// One contender's samples of one quantity, one for each round.
struct Series {
  Contender contender{};
  std::vector<double> samples{};
};

void print_json(const std::vector<std::string>& compared_systems, const Quantity& measured,
                const std::vector<Series>& all);

/// `compared_systems` are the systems that get a column of ratios: the baseline, or one on the
/// row's route.
void print_table_heading(const std::vector<std::string>& compared_systems);
void print_table_rows(const std::vector<std::string>& compared_systems, const Quantity& measured,
                      const std::vector<Series>& all);

}  // namespace manyworld::bench
