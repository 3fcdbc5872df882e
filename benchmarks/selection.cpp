// Crosses each case's sizes, worlds, ranks and round trips with its contenders.
#include "selection.hpp"

#include <algorithm>
#include <iostream>
#include <optional>
#include <stdexcept>
#include <utility>

#include "catalog.hpp"
#include "chaos/slow_link.hpp"
#include "process/child.hpp"

namespace manyworld::bench {
namespace {

template <class T>
bool passes(const std::vector<T>& filter, const T& value) {
  return filter.empty() || std::find(filter.begin(), filter.end(), value) != filter.end();
}

/// Replaces each trial with one for each value of `field`: those `asked` for, or else the case's
/// `own`. A case that has none does not vary it.
template <class Value, class Asked>
void vary(std::vector<Trial>& trials, Value Trial::*field, const std::vector<Value>& own,
          const std::vector<Asked>& asked) {
  if (own.empty()) return;
  const std::vector<Value> values =
      asked.empty() ? own : std::vector<Value>(asked.begin(), asked.end());
  for (const Trial& trial : std::exchange(trials, {})) {
    for (const Value& value : values) trials.emplace_back(trial).*field = value;
  }
}

/// A trial for each comparison of the case, with no contender yet.
std::vector<Trial> settings_of(const Case& measured, const Options& options) {
  const Seconds own_duration = measured.duration / (options.quick ? 2 : 1);
  std::vector<Trial> trials{
      {.duration = options.seconds > 0 ? Seconds(options.seconds) : own_duration,
       .link_congestion_control = options.link_congestion_control.empty()
                                      ? tools::default_congestion_control()
                                      : options.link_congestion_control}};
  vary(trials, &Trial::worlds, measured.world_counts, options.world_counts);
  vary(trials, &Trial::ranks, measured.rank_counts, options.rank_counts);
  vary(trials, &Trial::round_trip, measured.round_trips, options.round_trips_ms);
  // Only a case that is named takes sizes other than its own.
  vary(trials, &Trial::bytes, measured.sizes,
       options.cases.empty() ? std::vector<std::size_t>() : options.sizes);
  std::erase_if(trials, [&](const Trial& trial) { return !passes(options.sizes, trial.bytes); });
  return trials;
}

std::vector<std::string> command_for(const Case& measured, const Trial& trial, bool gpu) {
  std::vector<std::string> argv{tools::own_executable(),
                                "--child",
                                "--case=" + measured.name,
                                "--system=" + trial.contender.system,
                                "--route=" + trial.contender.route,
                                "--bytes=" + std::to_string(trial.bytes),
                                "--seconds=" + std::to_string(trial.duration.count()),
                                "--ranks=" + std::to_string(trial.ranks)};
  if (trial.worlds != 0) argv.push_back("--worlds=" + std::to_string(trial.worlds));
  if (trial.round_trip.count() != 0)
    argv.push_back("--round-trip=" + std::to_string(trial.round_trip.count()));
  if (gpu) argv.emplace_back("--gpu");
  return argv;
}

bool takes_part(const Case& measured, const Trial& trial, const Options& options) {
  const Contender& contender = trial.contender;
  return measured.applies_to(contender) && measured.can_measure(trial) &&
         passes(options.systems, contender.system) &&
         (contender.baseline || passes(options.routes, contender.route)) &&
         !(options.routes.empty() && measured.only_if_named(trial));
}

std::vector<Comparison> comparisons_of(const Case& measured,
                                       const std::vector<Contender>& available,
                                       const Options& options) {
  const int own_rounds = options.quick ? measured.quick_rounds : measured.rounds;
  std::vector<Comparison> comparisons;
  for (Trial& trial : settings_of(measured, options)) {
    Comparison comparison{measured, options.rounds > 0 ? options.rounds : own_rounds, {}};
    for (const Contender& contender : available) {
      trial.contender = contender;
      if (!takes_part(measured, trial, options)) continue;
      trial.argv = command_for(measured, trial, options.gpu);
      comparison.trials.push_back(trial);
    }
    if (!comparison.trials.empty()) comparisons.push_back(std::move(comparison));
  }
  return comparisons;
}

bool can_run_here(const Case& measured, const Options& options) {
  if (measured.round_trips.empty() || options.child) return true;
  const std::optional<std::string> why = tools::SlowLink::why_unavailable();
  if (!why) return true;
  const std::string problem = "the case " + measured.name + " needs root for its link: " + *why;
  if (!options.cases.empty()) throw std::runtime_error(problem);
  std::cerr << "manyworld_bench: " << problem << ". It is left out.\n";
  return false;
}

}  // namespace

std::vector<Comparison> choose_comparisons(const Options& options) {
  const std::vector<Contender> available = all_contenders(options.gpu);
  for (const std::string& route : options.routes) {
    if (std::ranges::find(available, route, &Contender::route) != available.end()) continue;
    throw std::runtime_error("the route " + route +
                             (options.gpu ? " is not for --gpu" : " needs --gpu"));
  }
  std::vector<Comparison> comparisons;
  for (const Case& measured : all_cases(options.gpu)) {
    if (!passes(options.cases, measured.name)) continue;
    const std::vector<Comparison> chosen = comparisons_of(measured, available, options);
    if (chosen.empty() || !can_run_here(measured, options)) continue;
    comparisons.insert(comparisons.end(), chosen.begin(), chosen.end());
  }
  if (comparisons.empty()) throw std::runtime_error("no case matches the filters; see --help");
  return comparisons;
}

}  // namespace manyworld::bench
