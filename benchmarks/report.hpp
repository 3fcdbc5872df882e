// Prints medians, as JSON lines or as a table that holds them against their targets.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "case.hpp"

namespace manyworld::bench {

/// One contender's samples of one case at one size. There is at least one.
struct Series {
  Contender contender{};
  std::vector<double> samples{};
};

void print_json(const Case& measured, std::size_t bytes, const std::vector<Series>& all);

/// `peers` are the systems that get a column of ratios: the baseline, or one on the row's route.
void print_table_heading(const std::vector<std::string>& peers);
void print_table_rows(const std::vector<std::string>& peers, const Case& measured,
                      std::size_t bytes, const std::vector<Series>& all);

}  // namespace manyworld::bench
