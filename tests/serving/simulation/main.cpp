// Runs the real Dispatcher and Schedule through seeded faults, with simulated time and wires, and
// checks serving's promises. A seed always plays the same.
#include <CLI/CLI.hpp>

#include "serving/simulation/callers.hpp"
#include "serving/simulation/cluster.hpp"

namespace manyworld::serving::sim {
namespace {

void play(std::uint64_t seed, bool traces, SimulatedLeader::Tally& tally) {
  Scene scene(seed, traces);
  const DispatchSettings& settings = scene.plan.settings;
  scene.trace("stages", settings.stages, "max_in_flight", settings.max_in_flight, "max_attempts",
              settings.max_attempts);
  SimulatedLeader leader(scene, tally);
  // The events that these two have scheduled change them.
  Cluster cluster(scene, leader);
  Callers callers(scene, leader);

  // Well before a default `idle_timeout` could hide a hang.
  const TimePoint limit = Scene::start + 5min;
  for (int events = 0; std::min(scene.next_event(), leader.alarm()) < limit; ++events) {
    require(events < 1'000'000, "the leader does not spin");
    if (scene.next_event() <= leader.alarm()) {
      scene.run_next_event();
    } else {
      scene.advance_to(leader.alarm());
      leader.act();
    }
  }
  leader.require_empty();
  cluster.require_empty();
}

}  // namespace
}  // namespace manyworld::serving::sim

int main(int argc, char** argv) {
  std::uint64_t first = 0;
  std::uint64_t count = 1;
  bool traces = false;
  CLI::App app("Simulates a pool under faults, and checks each result.");
  app.option_defaults()->always_capture_default();
  app.add_option("--seed", first, "The first seed");
  app.add_option("--count", count, "How many seeds to play");
  app.add_flag("--trace", traces, "Print all that happens");
  CLI11_PARSE(app, argc, argv);

  manyworld::serving::sim::SimulatedLeader::Tally tally;
  std::map<std::string, std::uint64_t> broken;
  for (std::uint64_t seed = first; seed < first + count; ++seed) {
    try {
      manyworld::serving::sim::play(seed, traces, tally);
    } catch (const std::exception& promise) {
      if (++broken[promise.what()] > 3) continue;
      std::cout << "seed " << seed << " breaks a promise: " << promise.what() << std::endl;
    }
  }
  std::cout << count << " seeds played\n";
  for (const auto& [what, times] : tally) std::cout << "  " << what << ": " << times << '\n';
  for (const auto& [promise, times] : broken) {
    std::cout << "broken by " << times << " seeds: " << promise << '\n';
  }
  return broken.empty() ? 0 : 1;
}
