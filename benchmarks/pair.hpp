// Runs two ranks as fresh processes, and lets them meet through their standard streams.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

namespace manyworld::bench {

/// Starts `argv` twice, relays `exchange` and returns what rank 0 gave to `print_result`. Throws if
/// either process fails or hangs.
double run_pair(const std::vector<std::string>& argv);

/// The same for several pairs at once, among which each `exchange` is a barrier too.
std::vector<double> run_pairs(const std::vector<std::string>& argv, std::size_t pairs);

/// Starts `argv` once, writes `input` to it and returns what it gave to `print_result`.
double run_alone(const std::vector<std::string>& argv, const std::string& input,
                 const std::map<std::string, std::string>& environment = {});

/// In a process that `run_pair` started: 0 or 1.
int pair_rank();

/// In such a process: swaps one line with the other rank, which makes it a barrier too.
std::string exchange(const std::string& line = {});

void print_result(double value);

}  // namespace manyworld::bench
