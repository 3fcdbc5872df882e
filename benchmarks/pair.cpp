// Runs two ranks as fresh processes, and lets them meet through their standard streams.
#include "pair.hpp"

#include <array>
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

double run_pair(const std::vector<std::string>& argv) {
  std::array ranks{tools::Child({.argv = argv}), tools::Child({.argv = argv})};
  ranks[0].write("0\n");
  ranks[1].write("1\n");

  // This process sleeps on a pipe while the ranks are timed.
  std::optional<double> result;
  for (;;) {
    const auto first = next_exchange(ranks[0], 0, result);
    const auto second = next_exchange(ranks[1], 1, result);
    if (!first && !second && result) return *result;
    if (!first || !second) throw std::runtime_error("a rank ended early");
    ranks[0].write(*second + "\n");
    ranks[1].write(*first + "\n");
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
