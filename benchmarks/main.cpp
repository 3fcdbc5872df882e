// manyworld_bench: reads the command line, and alternates the contenders.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <exception>
#include <iostream>
#include <numeric>
#include <optional>
#include <set>
#include <stdexcept>
#include <string>
#include <system_error>
#include <vector>

#include "catalog.hpp"
#include "chaos/network_namespace.hpp"
#include "gpu_setup.hpp"
#include "report.hpp"
#include "selection.hpp"
#include "transfer.hpp"

namespace manyworld::bench {
namespace {

/// Manyworld's TCP link picks it within one machine, so every system is given it there.
constexpr const char* loopback_congestion_control = "reno";

/// In the order of the values that `take_sample` returns.
std::vector<Quantity> quantities_of(const Comparison& comparison,
                                    const std::string& congestion_control) {
  const Case& measured = comparison.measured;
  const Trial& first = comparison.trials.front();
  const Quantity whole{.name = measured.name,
                       .unit = measured.unit,
                       .higher_is_better = measured.higher_is_better,
                       .bytes = first.bytes,
                       .worlds = first.worlds,
                       .ranks = first.ranks,
                       .round_trip = first.round_trip,
                       .congestion_control = measured.round_trips.empty()
                                                 ? congestion_control
                                                 : first.link_congestion_control,
                       .targets = measured.targets};
  if (measured.figures.empty()) return {whole};

  std::vector<Quantity> quantities;
  for (const Figure& figure : measured.figures) {
    Quantity& part = quantities.emplace_back(whole);
    part.figure = figure.name;
    part.unit = figure.unit;
    part.higher_is_better = figure.higher_is_better;
    if (part.bytes < figure.limit_from_bytes) continue;
    for (const Trial& trial : comparison.trials) {
      if (trial.contender.system != "manyworld") continue;
      const bool own_limit = trial.contender.route == "tls" && figure.tls_limit;
      part.targets.push_back({.route = trial.contender.route,
                              .bytes = part.bytes,
                              .compared = figure.compared,
                              .times_better = figure.times_better,
                              .limit = own_limit ? figure.tls_limit : figure.limit});
    }
  }
  return quantities;
}

std::vector<double> take_sample(const Case& measured, const Trial& trial) {
  try {
    if (measured.figures.empty()) return {measured.sample(trial)};
    return measured.sample_figures(trial);
  } catch (const std::exception& error) {
    throw std::runtime_error(measured.name + " of " + trial.contender.system + " on " +
                             trial.contender.route + " at " + std::to_string(trial.bytes) +
                             " bytes failed: " + error.what());
  }
}

/// Every round samples each contender once. Those on one route are next to each other, and every
/// other round runs backwards, so that a drift in the machine's speed favours none. Returns the
/// series of each quantity.
std::vector<std::vector<Series>> collect_samples(const Comparison& comparison) {
  const std::vector<Trial>& trials = comparison.trials;
  std::vector<std::vector<Series>> all(
      std::max<std::size_t>(1, comparison.measured.figures.size()));
  for (std::vector<Series>& of_quantity : all) {
    for (const Trial& trial : trials) of_quantity.push_back({.contender = trial.contender});
  }
  std::vector<std::size_t> order(trials.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](std::size_t i) { return trials[i].contender.route; });
  for (int round = 0; round < comparison.rounds; ++round) {
    for (const std::size_t next : order) {
      const std::vector<double> values = take_sample(comparison.measured, trials[next]);
      for (std::size_t i = 0; i < all.size(); ++i) all[i][next].samples.push_back(values.at(i));
    }
    std::ranges::reverse(order);
  }
  return all;
}

void measure(const Options& options, const Comparison& comparison,
             const std::string& congestion_control) {
  const std::vector<Quantity> quantities = quantities_of(comparison, congestion_control);
  const std::vector<std::vector<Series>> all = collect_samples(comparison);
  for (std::size_t i = 0; i < quantities.size(); ++i) {
    (options.json ? print_json : print_table_rows)(compared_systems(options.gpu), quantities[i],
                                                   all[i]);
  }
}

void complain(const std::string& text) { std::cerr << "manyworld_bench: " << text << '\n'; }

/// Nothing if this process cannot make one.
std::optional<tools::NetworkNamespace> make_common_namespace() {
  try {
    return tools::NetworkNamespace(loopback_congestion_control);
  } catch (const std::system_error& error) {
    complain(std::string(error.what()) +
             ". So Open MPI and Gloo keep this machine's congestion control, " +
             tools::default_congestion_control() + ", while the others use " +
             loopback_congestion_control + ". Run as root to give all the same.");
    return std::nullopt;
  }
}

/// A failure does not stop the other comparisons. Returns whether there was none.
bool run(const Options& options) {
  const std::vector<Comparison> comparisons = choose_comparisons(options);
  if (options.child) {
    const Trial& trial = comparisons.front().trials.front();
    trial.contender.prepare();
    comparisons.front().measured.in_child(trial);
    return true;
  }
  if (options.gpu) (options.json ? std::cerr : std::cout) << describe_gpus() << std::endl;

  const auto common = options.gpu ? std::nullopt : make_common_namespace();
  std::optional<tools::NetworkNamespace::Visit> visit;
  if (common) visit.emplace(*common);
  const std::string congestion_control =
      tools::default_congestion_control() == loopback_congestion_control
          ? loopback_congestion_control
          : "mixed";

  if (!options.json) print_table_heading(compared_systems(options.gpu));
  bool all_succeeded = true;
  for (const Comparison& comparison : comparisons) {
    try {
      measure(options, comparison, congestion_control);
    } catch (const std::runtime_error& error) {
      complain(error.what());
      all_succeeded = false;
    }
  }
  return all_succeeded;
}

void declare_options(CLI::App& app, Options& options) {
  std::set<std::string> cases;
  std::set<std::string> systems;
  std::set<std::string> routes;
  for (const bool gpu : {false, true}) {
    for (const Case& measured : all_cases(gpu)) cases.insert(measured.name);
    for (const Contender& contender : all_contenders(gpu)) {
      systems.insert(contender.system);
      routes.insert(contender.route);
    }
  }
  const auto add_list = [&](const char* name, auto& values, const char* help) {
    return app.add_option(name, values, help)->delimiter(',');
  };

  app.add_flag("--gpu", options.gpu, "Tensors on GPUs: the routes nccl and cuda_ipc, and raw NCCL");
  app.add_flag("--json", options.json, "Print one JSON object per line instead of a table");
  app.add_flag("--quick", options.quick, "Fewer and shorter samples");
  add_list("--case", options.cases, "Only these cases")->check(CLI::IsMember(cases));
  add_list("--system", options.systems, "Only these systems")->check(CLI::IsMember(systems));
  add_list("--route", options.routes, "Only these routes, and raw Gloo or NCCL to compare with")
      ->check(CLI::IsMember(routes));
  add_list("--bytes", options.sizes, "Only these sizes, such as 4 or 4MiB; with --case, any size")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false).description(""))
      ->check(CLI::Range(Payload::min_bytes, 4096 * mib));
  add_list("--worlds", options.world_counts, "These numbers of idle worlds in the case `worlds`")
      ->check(CLI::Range(1, 16384));
  add_list("--ranks", options.rank_counts, "These numbers of ranks in `all_reduce` and `shrink`")
      ->check(CLI::Range(2, 16));
  add_list("--round-trip", options.round_trips_ms, "These round trips of the slow link, in ms")
      ->check(CLI::Range(1, 500));
  app.add_option("--congestion-control", options.link_congestion_control,
                 "For every system on the slow link, in place of this machine's default");
  app.add_option("--rounds", options.rounds, "Samples per median")->check(CLI::Range(1, 10000));
  app.add_option("--seconds", options.seconds, "How long each timed loop runs")
      ->check(CLI::Range(0.001, 60.0));
  app.add_flag("--child", options.child)->group("");
}

}  // namespace
}  // namespace manyworld::bench

int main(int argc, char** argv) {
  try {
    CLI::App app(
        "Times Manyworld alternately with raw Gloo, Open MPI and a bare ring, socket and TLS "
        "socket, "
        "or with raw NCCL, between processes on this host and over a slow link.");
    manyworld::bench::Options options;
    manyworld::bench::declare_options(app, options);
    CLI11_PARSE(app, argc, argv);
    return manyworld::bench::run(options) ? 0 : 1;
  } catch (const std::exception& error) {
    manyworld::bench::complain(error.what());
    return 1;
  }
}
