// Exchanges words and numbers with a helper over its standard input and output.
#include "helper_process.hpp"

#include <csignal>
#include <iomanip>
#include <iostream>
#include <iterator>
#include <sstream>
#include <stdexcept>

namespace manyworld::bench {
namespace {

/// Longer than any step can take, even with the largest `--seconds`.
constexpr std::chrono::minutes helper_patience(15);

}  // namespace

HelperProcess::HelperProcess(const Trial& trial, const std::string& role)
    : role_(role), child_({.argv = trial.argv}) {
  send_words(role);
}

void HelperProcess::send_words(const std::string& words) { child_.write(words + "\n"); }

std::vector<double> HelperProcess::await_answer() {
  const auto line = child_.read_line(helper_patience);
  if (!line) throw std::runtime_error("the " + role_ + " did not answer");
  std::istringstream values(*line);
  return {std::istream_iterator<double>(values), std::istream_iterator<double>()};
}

void HelperProcess::finish() {
  child_.close_input();
  const auto status = child_.wait_for(helper_patience);
  if (status && status->success()) return;
  throw std::runtime_error("the " + role_ + " " + (status ? to_string(*status) : "hangs"));
}

void HelperProcess::kill() { child_.signal(SIGKILL); }

std::string read_word() {
  std::string word;
  std::cin >> word;
  return word;
}

void answer(const std::vector<double>& values) {
  for (const double value : values) std::cout << std::setprecision(12) << value << ' ';
  std::cout << std::endl;
}

}  // namespace manyworld::bench
