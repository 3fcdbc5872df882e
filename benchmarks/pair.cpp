// Runs two ranks as fresh processes, and lets them meet through their standard streams.
#include "pair.hpp"

#include <chrono>
#include <iomanip>
#include <iostream>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "process/child.hpp"

namespace manyworld::bench {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view exchange_prefix = "exchange ";
constexpr std::string_view result_prefix = "result ";
constexpr auto hang_timeout = 120s;

std::string read_from_parent() {
  std::string line;
  if (!std::getline(std::cin, line)) throw std::runtime_error("the other rank is gone");
  return line;
}

void require_success(tools::Child& child, int rank) {
  const auto status = child.wait_for(child.output_ended() ? hang_timeout : 0s);
  if (status && status->success()) return;
  throw std::runtime_error("rank " + std::to_string(rank) + " " +
                           (status ? to_string(*status) : "hangs"));
}

/// The line for the rank's next exchange, or nothing once it has exited with success.
std::optional<std::string> next_exchange(tools::Child& child, int rank,
                                         std::optional<double>& result) {
  while (const auto line = child.read_line(hang_timeout)) {
    if (line->starts_with(exchange_prefix)) return line->substr(exchange_prefix.size());
    if (line->starts_with(result_prefix)) result = std::stod(line->substr(result_prefix.size()));
  }
  require_success(child, rank);
  return std::nullopt;
}

}  // namespace

double run_pair(const std::vector<std::string>& argv) { return run_pairs(argv, 1).front(); }

std::vector<double> run_pairs(const std::vector<std::string>& argv, std::size_t pairs) {
  // Each rank 0 is at an even index, and its rank 1 follows.
  std::vector<tools::Child> ranks;
  for (std::size_t i = 0; i < 2 * pairs; ++i) {
    ranks.emplace_back(tools::ChildOptions{.argv = argv}).write(std::to_string(i % 2) + "\n");
  }

  // This process sleeps on a pipe while the ranks are timed.
  std::vector<double> results;
  for (;;) {
    std::vector<std::string> lines;
    for (std::size_t i = 0; i < ranks.size(); ++i) {
      std::optional<double> result;
      const auto line = next_exchange(ranks[i], static_cast<int>(i % 2), result);
      if (line) lines.push_back(*line);
      if (result) results.push_back(*result);
    }
    if (lines.empty() && results.size() == pairs) return results;
    if (lines.size() != ranks.size()) throw std::runtime_error("a rank ended early");
    for (std::size_t i = 0; i < ranks.size(); ++i) ranks[i].write(lines[i ^ 1U] + "\n");
  }
}

double run_alone(const std::vector<std::string>& argv, const std::string& input,
                 const std::map<std::string, std::string>& environment) {
  tools::Child child({.argv = argv, .environment = environment});
  child.write(input);
  std::optional<double> result;
  if (next_exchange(child, 0, result) || !result) throw std::runtime_error("there is no result");
  return *result;
}

int pair_rank() {
  static const int rank = std::stoi(read_from_parent());
  return rank;
}

std::string exchange(const std::string& line) {
  pair_rank();  // The rank is the first line of input.
  std::cout << exchange_prefix << line << std::endl;
  return read_from_parent();
}

void print_result(double value) {
  std::cout << result_prefix << std::setprecision(12) << value << std::endl;
}

}  // namespace manyworld::bench
