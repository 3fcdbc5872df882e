// manyworld_sim: plays a range of seeds, and reports the first broken promise or what was covered.
#include <ctime>
#include <iomanip>
#include <iostream>

#include "command_line.hpp"
#include "counters.hpp"
#include "report.hpp"
#include "schedule.hpp"

namespace manyworld::detail::sim {
namespace {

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
  return sim::run_command(argc, argv, sim::run);
}
