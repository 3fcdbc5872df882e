// manyworld_shrink_sim: plays a range of seeds to the agreement behind `shrink`.
#include <ctime>
#include <iomanip>

#include "../command_line.hpp"
#include "schedule.hpp"

namespace manyworld::detail::sim {
namespace {

/// What the seed breaks, if anything.
std::optional<std::string> find_violation(std::uint64_t seed, Counts& counts, bool trace) {
  try {
    play_shrinks(seed, counts, trace);
    return {};
  } catch (const std::logic_error& violation) {
    return violation.what();
  }
}

int run(const Options& options, const char* /*program*/) {
  Counts counts;
  for (std::uint64_t seed = options.seed; seed - options.seed < options.count; ++seed) {
    const std::optional<std::string> violation = find_violation(seed, counts, options.trace);
    if (!violation) continue;
    if (!options.trace) find_violation(seed, counts, true);
    std::cout << "Seed " << seed << ' ' << *violation << '\n';
    return 1;
  }
  bool covered = true;
  for (const auto& [count, label] :
       {std::pair(counts.worlds, "shrunk worlds that went on"),
        std::pair(counts.without_rank_0, "of them without rank 0"),
        std::pair(counts.shrunk_again, "of them after an earlier one"),
        std::pair(counts.with_a_restarted_rank, "of them with a restarted rank"),
        std::pair(counts.beside_a_replaced_process, "of them while a replaced process lived"),
        std::pair(counts.sums, "sums"), std::pair(counts.epochs, "epochs of the whole world"),
        std::pair(counts.left_out, "shrinks that were left out"),
        std::pair(counts.mismatches, "shrinks that differed"),
        std::pair(counts.finished_after_faults, "majorities that finished after their faults")}) {
    std::cout << std::setw(12) << count << "  " << label << '\n';
    covered = covered && (count != 0 || options.count < enough_to_cover);
  }
  std::cout << options.count << " schedules from seed " << options.seed << ": no violation, in "
            << std::fixed << std::setprecision(1)
            << static_cast<double>(std::clock()) / CLOCKS_PER_SEC << " s of CPU\n";
  if (!covered) std::cout << "But something that is counted above never occurred.\n";
  return covered ? 0 : 1;
}

}  // namespace
}  // namespace manyworld::detail::sim

int main(int argc, char** argv) {
  namespace sim = manyworld::detail::sim;
  return sim::run_command(argc, argv, sim::run);
}
