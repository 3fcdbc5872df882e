// Runs two or more ranks as fresh processes, and lets them meet through their standard streams.
#include "ranks.hpp"

#include <chrono>
#include <iomanip>
#include <iostream>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string_view>

#include "chaos/slow_link.hpp"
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
                                         std::vector<double>& results) {
  while (const auto line = child.read_line(hang_timeout)) {
    if (line->starts_with(exchange_prefix)) return line->substr(exchange_prefix.size());
    if (line->starts_with(result_prefix)) {
      results.push_back(std::stod(line->substr(result_prefix.size())));
    }
  }
  require_success(child, rank);
  return std::nullopt;
}

tools::Child start_rank(const std::vector<std::string>& argv, int rank, int ranks) {
  tools::Child child({.argv = argv});
  child.write(std::to_string(rank) + " " + std::to_string(ranks) + "\n");
  return child;
}

/// `children` are the ranks of one group after another, each in order. This process sleeps on a
/// pipe while they are timed.
std::vector<double> relay_exchanges(std::vector<tools::Child>& children, std::size_t ranks) {
  std::vector<double> results;
  for (;;) {
    std::vector<std::string> lines;
    for (std::size_t i = 0; i < children.size(); ++i) {
      const auto line = next_exchange(children[i], static_cast<int>(i % ranks), results);
      if (line) lines.push_back(*line);
    }
    if (lines.empty() && results.size() >= children.size() / ranks) return results;
    if (lines.size() != children.size()) throw std::runtime_error("a rank ended early");
    for (std::size_t i = 0; i < children.size(); ++i) {
      children[i].write(lines[i % ranks == 0 ? i + 1 : i - i % ranks] + "\n");
    }
  }
}

struct Place {
  int rank = 0;
  int ranks = 0;
};

/// It is the first line of input.
const Place& own_place() {
  static const Place place = [] {
    Place given;
    std::istringstream(read_from_parent()) >> given.rank >> given.ranks;
    return given;
  }();
  return place;
}

}  // namespace

double run_ranks(const std::vector<std::string>& argv, int ranks) {
  std::vector<tools::Child> children;
  children.reserve(ranks);
  for (int rank = 0; rank < ranks; ++rank) children.push_back(start_rank(argv, rank, ranks));
  return relay_exchanges(children, children.size()).front();
}

std::vector<double> run_across(const tools::SlowLink& link, const std::vector<std::string>& argv) {
  std::vector<tools::Child> children;
  for (const int rank : {0, 1}) {
    const auto visit = link.visit(rank);
    children.push_back(start_rank(argv, rank, 2));
  }
  return relay_exchanges(children, 2);
}

std::vector<double> run_pairs(const std::vector<std::string>& argv, std::size_t pairs) {
  std::vector<tools::Child> children;
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    for (const int rank : {0, 1}) children.push_back(start_rank(argv, rank, 2));
  }
  return relay_exchanges(children, 2);
}

double run_alone(const std::vector<std::string>& argv, const std::string& input,
                 const std::map<std::string, std::string>& environment) {
  tools::Child child({.argv = argv, .environment = environment});
  child.write(input);
  std::vector<double> results;
  if (next_exchange(child, 0, results) || results.empty()) {
    throw std::runtime_error("there is no result");
  }
  return results.back();
}

int own_rank() { return own_place().rank; }

int rank_count() { return own_place().ranks; }

std::string exchange(const std::string& line) {
  own_place();  // It comes before any answer.
  std::cout << exchange_prefix << line << std::endl;
  return read_from_parent();
}

void print_result(double value) {
  std::cout << result_prefix << std::setprecision(12) << value << std::endl;
}

}  // namespace manyworld::bench
