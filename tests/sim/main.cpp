// manyworld_sim: plays a range of seeds, and reports the first broken promise or what was covered.
#include <unistd.h>

#include <array>
#include <atomic>
#include <charconv>
#include <csignal>
#include <ctime>
#include <iomanip>
#include <iostream>

#include "schedule.hpp"

namespace manyworld::detail::sim {
namespace {

constexpr std::string_view usage = R"(Usage: manyworld_sim [--seed FIRST] [--count N] [--trace]

Plays N fault schedules (default 1), from seed FIRST on (default 1), to the pure cores.
The first broken promise ends the run with its trace and status 1. --trace prints every trace.
)";

/// From this many schedules on, a kind of fault or a path that never occurred is a failure.
constexpr std::uint64_t enough_to_cover = 2000;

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
bool report(const Options& options, Coverage& coverage) {
  bool covered = true;
  for (const Count& count : counts) {
    std::cout << std::setw(12) << coverage[count.seen] << "  " << count.name << '\n';
    covered = covered && (coverage[count.seen] != 0 || options.count < enough_to_cover);
  }
  const double seconds = static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
  std::cout << options.count << " schedules from seed " << options.seed << ": no violation, in "
            << std::fixed << std::setprecision(1) << seconds << " s of CPU\n";
  if (!covered) std::cout << "But something that is counted above never occurred.\n";
  return covered;
}

std::atomic<std::uint64_t> seed_in_play{0};

/// A crash or an uncaught exception is a failure too, and no use without its seed.
void name_the_seed(int signal) {
  std::array<char, 64> line{"The simulation crashed with --seed "};
  char* end = line.data() + std::string_view(line.data()).size();
  end = std::to_chars(end, &line.back(), seed_in_play.load()).ptr;
  *end++ = '\n';
  [[maybe_unused]] const ssize_t written =
      write(STDERR_FILENO, line.data(), static_cast<std::size_t>(end - line.data()));
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void watch_for_crashes() {
  for (const int signal : {SIGABRT, SIGBUS, SIGFPE, SIGILL, SIGSEGV}) {
    struct sigaction before {};
    sigaction(signal, nullptr, &before);
    // A sanitizer's own handler says more.
    if (before.sa_handler == SIG_DFL) std::signal(signal, name_the_seed);
  }
}

int run(const Options& options, std::string_view program) {
  watch_for_crashes();
  Coverage coverage;
  for (std::uint64_t played = 0; played < options.count; ++played) {
    const std::uint64_t seed = options.seed + played;
    seed_in_play = seed;
    std::string trace;
    const auto violation = play(seed, coverage, options.trace ? &trace : nullptr);
    if (violation && !options.trace) play(seed, coverage, &trace);
    std::cout << trace;
    if (!violation) continue;
    std::cout << "Seed " << seed << " breaks \"" << to_string(violation->promise)
              << "\": " << violation->text << "\nTo see it again: " << program << " --seed " << seed
              << '\n';
    return 1;
  }
  return report(options, coverage) ? 0 : 1;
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
