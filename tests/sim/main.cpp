// manyworld_sim: plays a range of seeds, and reports the first broken promise or what was covered.
#include <charconv>
#include <ctime>
#include <iomanip>
#include <iostream>
#include <vector>

#include "counters.hpp"
#include "report.hpp"
#include "schedule.hpp"

namespace manyworld::detail::sim {
namespace {

constexpr std::string_view usage = R"(Usage: manyworld_sim [--seed FIRST] [--count N] [--trace]

Plays N fault schedules (default 1), from seed FIRST on (default 1).
The first broken promise ends the run with its trace and status 1. --trace prints every trace.
)";

/// From this many schedules on, a kind of fault or a path that never occurred is a failure.
constexpr std::uint64_t enough_to_cover = 5000;

struct Options {
  std::uint64_t seed = 1;
  std::uint64_t count = 1;
  bool trace = false;
};

std::optional<Options> parse(const std::vector<std::string_view>& words) {
  Options options;
  for (auto word = words.begin(); word != words.end(); ++word) {
    const std::string_view flag = *word;
    if (flag == "--trace") {
      options.trace = true;
      continue;
    }
    if (flag != "--seed" && flag != "--count") {
      std::cerr << "manyworld_sim: unknown option " << flag << '\n';
      return {};
    }
    const std::string_view text = ++word == words.end() ? "" : *word;
    std::uint64_t& value = flag == "--seed" ? options.seed : options.count;
    const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
    if (error != std::errc() || end != text.end() || options.count == 0) {
      std::cerr << "manyworld_sim: " << flag << " cannot be \"" << text << "\"\n";
      return {};
    }
  }
  return options;
}

/// False if something that should have occurred did not.
bool print_counters(const Options& options) {
  bool covered = true;
  for (const auto& [counter, label] : counter_labels) {
    std::cout << std::setw(12) << total(counter) << "  " << label << '\n';
    covered = covered && (total(counter) != 0 || options.count < enough_to_cover);
  }
  const double seconds = static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
  std::cout << options.count << " schedules from seed " << options.seed << ": no violation, in "
            << std::fixed << std::setprecision(1) << seconds << " s of CPU\n";
  if (!covered) std::cout << "But something that is counted above never occurred.\n";
  return covered;
}

int run(const Options& options, const char* program) {
  playback.program = program;
  playback.traced = options.trace;
  report_seed_on_crash();
  for (std::uint64_t played = 0; played < options.count; ++played) play(options.seed + played);
  return print_counters(options) ? 0 : 1;
}

}  // namespace
}  // namespace manyworld::detail::sim

int main(int argc, char** argv) {
  namespace sim = manyworld::detail::sim;
  const std::vector<std::string_view> words(argv + 1, argv + argc);
  if (words.size() == 1 && words[0] == "--help") {
    std::cout << sim::usage;
    return 0;
  }
  if (const auto options = sim::parse(words)) return sim::run(*options, argv[0]);
  std::cerr << sim::usage;
  return 2;
}
