// manyworld_soak: runs a cluster for each backend at once, and prints the findings.
#include <sched.h>

#include <cstdlib>
#include <deque>
#include <future>
#include <map>
#include <random>
#include <set>
#include <sstream>

#include "chaos/network.hpp"
#include "core/text.hpp"
#include "process/interrupts.hpp"
#include "process/output.hpp"
#include "soak/cluster.hpp"
#include "support/wait.hpp"
#include "text/arguments.hpp"
#include "text/format.hpp"

namespace manyworld::soak {
namespace {

using namespace std::chrono_literals;
using detail::cat;
using tools::print_line;
using Words = std::vector<std::string>;
/// Each flag that a mode takes, with its value.
using Flags = std::map<std::string, std::string>;

constexpr const char* usage =
    "usage: manyworld_soak faults [--faults 5000] [--seed N] [--timeout 0.25] [--backends LIST]\n"
    "                             [--sabotage corrupt|crash|hang|leak]\n"
    "       manyworld_soak load [--duration 10m] [--busy 8] [--bytes 64MiB] [--timeout TIME]\n"
    "                           [--backends LIST]\n"
    "       manyworld_soak link [--duration 10m] [--faults 40] [--seed N] [--timeout 2] [--bytes "
    "1MiB]\n"
    "                           [--round-trip 20ms] [--mbit 20] [--loss-percent 1] [--backends "
    "LIST]";

constexpr int max_seed = 1'000'000'000;
/// What ctest takes for a skip.
constexpr int skipped_status = 77;

#if defined(MANYWORLD_TEST_GLOO)
constexpr const char* every_backend = "auto,tcp,tls,gloo";
#else
constexpr const char* every_backend = "auto,tcp,tls";
#endif

Flags read_flags(const Words& words, Flags flags) {
  flags["--backends"] = every_backend;
  for (std::size_t i = 0; i < words.size(); i += 2) {
    if (!flags.contains(words[i]) || i + 1 == words.size()) throw tools::BadArgument(usage);
    flags[words[i]] = words[i + 1];
  }
  return flags;
}

/// `common` once for each backend that was asked for.
std::vector<ProcessOptions> on_each_backend(const Flags& flags, const ProcessOptions& common) {
  std::vector<ProcessOptions> backends;
  std::istringstream list(flags.at("--backends") + ",");
  for (std::string name; std::getline(list, name, ',');) {
    set_backend(backends.emplace_back(common), name);
  }
  return backends;
}

std::vector<Findings> run_clusters(
    const std::vector<ClusterOptions>& clusters, const tools::Interrupts& interrupts,
    const std::function<Findings(Cluster&, const ClusterOptions&)>& plan) {
  std::atomic<bool> abandoned{false};
  std::vector<std::future<Findings>> runs;
  runs.reserve(clusters.size());
  for (const ClusterOptions& options : clusters) {
    runs.push_back(std::async(std::launch::async, [&] {
      Cluster cluster(options, abandoned);
      return plan(cluster, options);
    }));
  }
  std::vector<Findings> findings;
  try {
    for (std::future<Findings>& run : runs) {
      while (run.wait_for(0s) != std::future_status::ready) interrupts.check(50ms);
      findings.push_back(run.get());
    }
  } catch (...) {
    abandoned = true;
    throw;
  }
  return findings;
}

/// `row_of` gives the columns that follow those which both modes share.
int report(const std::vector<ClusterOptions>& clusters, const std::vector<Findings>& findings,
           const tools::Row& heading, const std::function<tools::Row(const Findings&)>& row_of) {
  std::vector<tools::Row> rows{{"backend", "routes", "sizes", "messages", "bytes", "collectives"}};
  rows.back().insert(rows.back().end(), heading.begin(), heading.end());
  Words violations;
  for (std::size_t i = 0; i < clusters.size(); ++i) {
    const Findings& found = findings[i];
    std::string routes;
    for (const std::string& route : found.routes) routes += (routes.empty() ? "" : "+") + route;
    const std::size_t bytes = clusters[i].common.bytes;
    const std::string sizes = bytes == 0 ? "mixed" : tools::format_size(bytes);
    rows.push_back({backend_name(clusters[i].common), routes, sizes, cat(found.messages),
                    tools::format_size(found.bytes), cat(found.collectives)});
    for (const std::string& text : row_of(found)) rows.back().push_back(text);
    violations.insert(violations.end(), found.violations.begin(), found.violations.end());
  }
  for (const std::string& line : tools::align_columns(rows, 2)) print_line(line);
  for (const std::string& violation : violations) print_line("FAILED: " + violation);
  if (violations.empty()) print_line("PASSED");
  return violations.empty() ? EXIT_SUCCESS : EXIT_FAILURE;
}

int run_faults(const Words& words, const tools::Interrupts& interrupts) {
  constexpr int size = 3;
  const Flags flags = read_flags(words, {{"--faults", "5000"},
                                         {"--seed", cat(std::random_device()() % max_seed)},
                                         {"--timeout", test::sanitized ? "1" : "0.25"},
                                         {"--sabotage", ""}});
  const int faults = tools::to_integer("--faults", flags.at("--faults"), 1, max_seed);
  const int seed = tools::to_integer("--seed", flags.at("--seed"), 0, max_seed);
  const Duration timeout = tools::to_duration("--timeout", flags.at("--timeout"), "0.01");
  const std::string& sabotage = flags.at("--sabotage");
  if (!std::set<std::string>{"", "corrupt", "crash", "hang", "leak"}.contains(sabotage)) {
    tools::refuse("--sabotage", sabotage, "give corrupt, crash, hang or leak");
  }

  const std::vector<ProcessOptions> backends =
      on_each_backend(flags, {.size = size, .timeout = timeout, .sabotage = sabotage});
  const auto count = static_cast<int>(backends.size());

  tools::Network network;
  const std::optional<std::string> no_network =
      sabotage.empty() ? network.create(count * size) : "--sabotage needs none";
  print_line(
      cat(faults, " kills and freezes from --seed ", seed, ", ",
          no_network ? "without partitions: " + *no_network : "and partitions between namespaces"));
  std::vector<ClusterOptions> clusters;
  for (const ProcessOptions& common : backends) {
    const auto index = static_cast<int>(clusters.size());
    clusters.push_back(
        {.common = common,
         .worlds = size,
         .first_host = no_network ? std::nullopt : std::optional(index * size),
         .seed = static_cast<std::uint64_t>(seed) * 16 + static_cast<std::uint64_t>(index) * 2,
         .patience = sabotage == "hang" ? 8 * timeout : 2 * test::patience});
  }
  const auto findings =
      run_clusters(clusters, interrupts, [&](Cluster& cluster, const ClusterOptions&) {
        return cluster.soak((faults + count - 1) / count);
      });
  return report(clusters, findings,
                {"kills", "freezes", "overlapping", "partitions (felt)", "descriptors", "threads",
                 "resident"},
                [](const Findings& found) -> tools::Row {
                  const auto change = [&](std::size_t i) {
                    return cat(found.gauges[i].early, " -> ", found.gauges[i].late);
                  };
                  return {cat(found.kills),
                          cat(found.freezes),
                          cat(found.overlapping),
                          cat(found.partitions, " (", found.felt_partitions, ")"),
                          change(0),
                          change(1),
                          tools::format_size(found.gauges[2].early) + " -> " +
                              tools::format_size(found.gauges[2].late)};
                });
}

int usable_cores() {
  cpu_set_t cores;
  return ::sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

int run_load(const Words& words, const tools::Interrupts& interrupts) {
  const Flags flags = read_flags(
      words, {{"--duration", "10m"}, {"--busy", "8"}, {"--bytes", "64MiB"}, {"--timeout", "0"}});
  const Duration duration = tools::to_duration("--duration", flags.at("--duration"), "0.001");
  const int busy = tools::to_integer("--busy", flags.at("--busy"), 0, 100) * usable_cores();
  const ProcessOptions common{
      .size = 2,
      .timeout = tools::to_duration("--timeout", flags.at("--timeout"), "0"),
      .bytes = tools::to_bytes("--bytes", flags.at("--bytes"))};
  std::vector<ClusterOptions> clusters;
  for (const ProcessOptions& each : on_each_backend(flags, common)) {
    clusters.push_back({.common = each, .worlds = 1, .patience = 4 * test::patience});
  }
  ::unsetenv("MANYWORLD_TIMEOUT");
  print_line(
      cat("Messages of ", tools::format_size(common.bytes), " both ways for ", duration,
          ", beside ", busy, " busy processes on ", usable_cores(), " cores, with ",
          common.timeout == 0s ? "the default timeout" : cat("a timeout of ", common.timeout)));

  tools::ProcessSet busy_processes;
  for (int i = 0; i < busy; ++i) {
    busy_processes.add(i, tools::Child({.argv = {tools::own_executable(), "busy"},
                                        .capture = tools::Capture::nothing}));
  }
  const auto findings =
      run_clusters(clusters, interrupts,
                   [&](Cluster& cluster, const ClusterOptions&) { return cluster.idle(duration); });
  if (!busy_processes.poll(0s).empty()) throw std::runtime_error("a busy process ended early");
  return report(clusters, findings, {"false alarms"},
                [](const Findings& found) { return tools::Row{cat(found.false_alarms)}; });
}

/// Each backend has a link of its own. On it, three processes with the usual mix of messages
/// compete with a pair that streams large ones. Only the three are struck, once the calm is over.
int run_over_link(const Words& words, const tools::Interrupts& interrupts) {
  const Flags flags = read_flags(words, {{"--duration", "10m"},
                                         {"--faults", "40"},
                                         {"--seed", cat(std::random_device()() % max_seed)},
                                         {"--timeout", "2"},
                                         {"--bytes", "1MiB"},
                                         {"--round-trip", "20ms"},
                                         {"--mbit", "20"},
                                         {"--loss-percent", "1"}});
  const Duration calm = tools::to_duration("--duration", flags.at("--duration"), "0.001");
  const int faults = tools::to_integer("--faults", flags.at("--faults"), 0, max_seed);
  const int seed = tools::to_integer("--seed", flags.at("--seed"), 0, max_seed);
  const Duration timeout = tools::to_duration("--timeout", flags.at("--timeout"), "0.01");
  const std::size_t bytes = tools::to_bytes("--bytes", flags.at("--bytes"));
  const int megabits = tools::to_integer("--mbit", flags.at("--mbit"), 1, 1000);
  const int loss_percent = tools::to_integer("--loss-percent", flags.at("--loss-percent"), 0, 100);
  tools::LinkShape shape{
      .round_trip = tools::to_duration("--round-trip", flags.at("--round-trip"), "0"),
      .megabits_per_second = static_cast<double>(megabits),
      .loss = loss_percent / 100.0};
  const std::vector<ProcessOptions> backends =
      on_each_backend(flags, {.size = 3, .timeout = timeout});
  if (const std::optional<std::string> why = tools::SlowLink::why_unavailable()) {
    print_line("SKIPPED: the link needs root: " + *why);
    return skipped_status;
  }

  std::deque<tools::SlowLink> links;
  std::vector<ClusterOptions> clusters;
  for (const ProcessOptions& common : backends) {
    shape.seed = static_cast<std::uint64_t>(seed) * 16 + links.size() * 2;
    ClusterOptions cluster{.common = common,
                           .worlds = common.size,
                           .link = &links.emplace_back(shape),
                           .first_port = 7000,
                           .seed = shape.seed,
                           .patience = 4 * test::patience};
    clusters.push_back(cluster);
    cluster.common.size = 2;
    cluster.common.bytes = bytes;
    cluster.worlds = 1;
    cluster.first_port = 8000;
    clusters.push_back(cluster);
  }
  print_line(cat(calm, " of calm and then ", faults,
                 " kills and freezes on each backend from --seed ", seed, ", at ", megabits,
                 " Mbit/s with a round trip of ", shape.round_trip, ", ", loss_percent,
                 "% loss and a timeout of ", timeout));
  const auto findings =
      run_clusters(clusters, interrupts, [&](Cluster& cluster, const ClusterOptions& options) {
        return cluster.soak(options.common.bytes == 0 ? faults : 0, calm);
      });

  tools::PacketCounts total;
  for (const tools::SlowLink& link : links) {
    for (const tools::PacketCounts& counts : {link.counts_from(0), link.counts_from(1)}) {
      total.delivered += counts.delivered;
      total.lost += counts.lost;
      total.overflowed += counts.overflowed;
    }
  }
  print_line(cat(total.delivered, " packets were delivered, ", total.lost, " lost at random, and ",
                 total.overflowed, " dropped from a full queue"));
  return report(clusters, findings, {"false alarms", "kills", "freezes"},
                [](const Findings& found) {
                  return tools::Row{cat(found.false_alarms), cat(found.kills), cat(found.freezes)};
                });
}

int run(const std::string& mode, const Words& words) {
  if (mode == "process") return run_process(process_options_from(words));
  if (mode == "busy") {
    for (std::atomic<std::uint64_t> count{0};;) ++count;
  }
  const tools::Interrupts interrupts;
  if (mode == "faults") return run_faults(words, interrupts);
  if (mode == "load") return run_load(words, interrupts);
  if (mode == "link") return run_over_link(words, interrupts);
  throw tools::BadArgument(usage);
}

}  // namespace
}  // namespace manyworld::soak

int main(int argc, char** argv) {
  namespace tools = manyworld::tools;
  try {
    tools::prepare_process();
    return manyworld::soak::run(argc > 1 ? argv[1] : "", {argv + std::min(argc, 2), argv + argc});
  } catch (const tools::Interrupted& interrupted) {
    tools::die_of(interrupted.signal());
  } catch (const std::exception& error) {
    tools::print_stderr_line(error.what());
    return tools::usage_status;
  }
}
