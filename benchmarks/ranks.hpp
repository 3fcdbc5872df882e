// Runs two or more ranks as fresh processes, and lets them meet through their standard streams.
#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

namespace manyworld::tools {
class SlowLink;
}  // namespace manyworld::tools

namespace manyworld::bench {

/// Starts `argv` for each rank, relays `exchange` and returns what rank 0 gave to `print_result`.
/// Throws if a process fails or hangs.
double run_ranks(const std::vector<std::string>& argv, int ranks);

/// The same for a rank on each host of `link`. It returns every result, in order.
std::vector<double> run_across(const tools::SlowLink& link, const std::vector<std::string>& argv);

/// The same for several pairs at once, among which each `exchange` is a barrier too.
std::vector<double> run_pairs(const std::vector<std::string>& argv, std::size_t pairs);

/// Starts `argv` once, writes `input` to it and returns what it gave to `print_result`.
double run_alone(const std::vector<std::string>& argv, const std::string& input,
                 const std::map<std::string, std::string>& environment = {});

/// In a process that one of those started as a rank.
int own_rank();
int rank_count();

/// In such a process: gives rank 0 the line of rank 1, and the others that of rank 0. It is a
/// barrier too.
std::string exchange(const std::string& line = {});

void print_result(double value);

}  // namespace manyworld::bench
