// manyworld_bench: picks what to measure from the command line, and alternates the contenders.
#include <CLI/CLI.hpp>
#include <algorithm>
#include <exception>
#include <iostream>
#include <set>
#include <stdexcept>
#include <string>
#include <vector>

#include "catalog.hpp"
#include "gpu_setup.hpp"
#include "process/child.hpp"
#include "report.hpp"
#include "transfer.hpp"

namespace manyworld::bench {
namespace {

struct Options {
  std::vector<std::string> cases;
  std::vector<std::string> systems;
  std::vector<std::string> routes;
  std::vector<std::size_t> sizes;
  std::vector<std::size_t> world_counts;
  bool gpu = false;
  bool json = false;
  bool quick = false;
  bool child = false;
  /// Zero means the default.
  int rounds = 0;
  double seconds = 0;
};

/// One case at one size and number of worlds, and who takes part.
struct Comparison {
  Case measured;
  std::size_t bytes = 0;
  std::size_t worlds = 0;
  std::vector<Contender> contenders;
};

template <class T>
bool passes(const std::vector<T>& filter, const T& value) {
  return filter.empty() || std::find(filter.begin(), filter.end(), value) != filter.end();
}

std::vector<std::size_t> choose_world_counts(const Options& options, const Case& measured) {
  if (measured.world_counts.empty()) return {0};
  return options.world_counts.empty() ? measured.world_counts : options.world_counts;
}

std::vector<Comparison> choose_comparisons(const Options& options) {
  const std::vector<Contender> available = all_contenders(options.gpu);
  for (const std::string& route : options.routes) {
    if (std::ranges::find(available, route, &Contender::route) != available.end()) continue;
    throw std::runtime_error("the route " + route +
                             (options.gpu ? " is not for --gpu" : " needs --gpu"));
  }
  std::vector<Comparison> comparisons;
  for (const Case& measured : all_cases(options.gpu)) {
    std::vector<Contender> contenders = available;
    std::erase_if(contenders, [&](const Contender& contender) {
      return !measured.applies_to(contender) || !passes(options.systems, contender.system) ||
             !(contender.baseline || passes(options.routes, contender.route));
    });
    if (contenders.empty() || !passes(options.cases, measured.name)) continue;

    const bool any_size = !options.cases.empty() && !options.sizes.empty();
    for (const std::size_t bytes : any_size ? options.sizes : measured.sizes) {
      if (!passes(options.sizes, bytes)) continue;
      for (const std::size_t worlds : choose_world_counts(options, measured)) {
        comparisons.push_back({measured, bytes, worlds, contenders});
      }
    }
  }
  if (comparisons.empty()) throw std::runtime_error("no case matches the filters; see --help");
  return comparisons;
}

Trial make_trial(const Options& options, const Comparison& comparison, const Contender& contender) {
  const double seconds = options.seconds > 0 ? options.seconds : options.quick ? 0.08 : 0.25;
  Trial trial{.contender = contender,
              .bytes = comparison.bytes,
              .duration = Seconds(seconds),
              .argv = {tools::own_executable(), "--child", "--case=" + comparison.measured.name,
                       "--system=" + contender.system, "--route=" + contender.route,
                       "--bytes=" + std::to_string(comparison.bytes),
                       "--seconds=" + std::to_string(seconds)},
              .worlds = comparison.worlds};
  if (comparison.worlds != 0) trial.argv.push_back("--worlds=" + std::to_string(comparison.worlds));
  if (options.gpu) trial.argv.emplace_back("--gpu");
  return trial;
}

/// In the order of the values that `take_sample` returns.
std::vector<Quantity> quantities_of(const Comparison& comparison) {
  const Case& measured = comparison.measured;
  const Quantity whole{.name = measured.name,
                       .unit = measured.unit,
                       .higher_is_better = measured.higher_is_better,
                       .bytes = comparison.bytes,
                       .worlds = comparison.worlds,
                       .targets = measured.targets};
  if (measured.figures.empty()) return {whole};

  std::vector<Quantity> quantities;
  for (const Figure& figure : measured.figures) {
    Quantity& part = quantities.emplace_back(whole);
    part.figure = figure.name;
    part.unit = figure.unit;
    part.higher_is_better = figure.higher_is_better;
    if (!figure.limit) continue;
    for (const Contender& contender : comparison.contenders) {
      const bool own_limit = contender.route == "tls" && figure.tls_limit;
      part.targets.push_back({.route = contender.route,
                              .bytes = part.bytes,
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

/// Every round samples each contender once, starting one further along, so that neither a drift in
/// the machine's speed nor a place in the order favours any of them. Returns the series of each
/// quantity.
std::vector<std::vector<Series>> collect_samples(const Options& options,
                                                 const Comparison& comparison) {
  const Case& measured = comparison.measured;
  const int default_rounds = options.quick ? measured.quick_rounds : measured.rounds;
  const int rounds = options.rounds > 0 ? options.rounds : default_rounds;

  const std::vector<Contender>& contenders = comparison.contenders;
  std::vector<std::vector<Series>> all(quantities_of(comparison).size());
  for (std::vector<Series>& of_quantity : all) {
    for (const Contender& contender : contenders) of_quantity.push_back({.contender = contender});
  }
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t turn = 0; turn < contenders.size(); ++turn) {
      const std::size_t next = (round + turn) % contenders.size();
      const auto values = take_sample(measured, make_trial(options, comparison, contenders[next]));
      for (std::size_t i = 0; i < all.size(); ++i) all[i][next].samples.push_back(values.at(i));
    }
  }
  return all;
}

void run(const Options& options) {
  const std::vector<Comparison> comparisons = choose_comparisons(options);
  if (options.child) {
    const Comparison& comparison = comparisons.front();
    comparison.contenders.front().prepare();
    comparison.measured.in_child(make_trial(options, comparison, comparison.contenders.front()));
    return;
  }
  if (options.gpu) (options.json ? std::cerr : std::cout) << describe_gpus() << std::endl;
  const std::vector<std::string> compared = compared_systems(options.gpu);
  if (!options.json) print_table_heading(compared);
  for (const Comparison& comparison : comparisons) {
    const std::vector<Quantity> quantities = quantities_of(comparison);
    const std::vector<std::vector<Series>> all = collect_samples(options, comparison);
    for (std::size_t i = 0; i < quantities.size(); ++i) {
      if (options.json) {
        print_json(quantities[i], all[i]);
      } else {
        print_table_rows(compared, quantities[i], all[i]);
      }
    }
  }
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
  app.add_flag("--quick", options.quick,
               "Fewer and shorter runs: without --gpu, about two minutes in all");
  add_list("--case", options.cases, "Only these cases")->check(CLI::IsMember(cases));
  add_list("--system", options.systems, "Only these systems")->check(CLI::IsMember(systems));
  add_list("--route", options.routes, "Only these routes, and raw Gloo or NCCL to compare with")
      ->check(CLI::IsMember(routes));
  add_list("--bytes", options.sizes, "Only these sizes, such as 4 or 4MiB; with --case, any size")
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false).description(""))
      ->check(CLI::Range(Payload::min_bytes, 4096 * mib));
  add_list("--worlds", options.world_counts, "These numbers of idle worlds in the case `worlds`")
      ->check(CLI::Range(1, 16384));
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
        "or with raw NCCL, between processes on this host.");
    manyworld::bench::Options options;
    declare_options(app, options);
    CLI11_PARSE(app, argc, argv);
    run(options);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "manyworld_bench: " << error.what() << '\n';
    return 1;
  }
}
