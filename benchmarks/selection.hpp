// Turns the command line's filters into the trials to compare.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "case.hpp"

namespace manyworld::bench {

/// An empty list or a zero means the default.
struct Options {
  std::vector<std::string> cases;
  std::vector<std::string> systems;
  std::vector<std::string> routes;
  std::vector<std::size_t> sizes;
  std::vector<std::size_t> world_counts;
  std::vector<int> rank_counts;
  std::vector<int> round_trips_ms;
  std::string link_congestion_control;
  bool gpu = false;
  bool json = false;
  bool quick = false;
  bool child = false;
  int rounds = 0;
  double seconds = 0;
};

/// Trials of one case that differ only in their contender. There is at least one.
struct Comparison {
  Case measured;
  int rounds = 0;
  std::vector<Trial> trials;
};

/// Throws if nothing matches, or if a case that was named cannot run here. Any other such case is
/// left out, with a note on standard error.
std::vector<Comparison> choose_comparisons(const Options& options);

}  // namespace manyworld::bench
