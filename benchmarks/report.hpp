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

/// `baseline` is the system that the ratios refer to.
void print_table_heading(const std::string& baseline);
void print_table_rows(const Case& measured, std::size_t bytes, const std::vector<Series>& all);

}  // namespace manyworld::bench
