// Cluster: the processes that share the soak's worlds on one backend, and their faults.
#pragma once

#include <atomic>
#include <deque>
#include <set>
#include <string>
#include <vector>

#include "chaos/schedule.hpp"
#include "chaos/slow_link.hpp"
#include "process/process_set.hpp"
#include "process/scratch.hpp"
#include "soak/process.hpp"

namespace manyworld::soak {

struct ClusterOptions {
  /// What all its processes share. The cluster fills in the process, the directory and the
  /// addresses.
  ProcessOptions common{};
  int worlds = 0;
  /// Its processes' hosts in a tools::Network count from here. Unset means loopback.
  std::optional<int> first_host{};
  /// In place of that: even processes are on host 0 of this link, and odd ones on host 1. The
  /// worlds' ports count from `first_port`.
  const tools::SlowLink* link = nullptr;
  int first_port = 0;
  std::uint64_t seed = 0;
  /// A wait for progress that takes longer than this is a hang.
  Duration patience{};
};

/// A resource of process 0, such as its descriptors, sampled after each healing.
struct Gauge {
  std::string name;
  std::size_t allowance = 0;
  std::vector<std::size_t> samples{};
  /// The median of the first quarter of the run, and what it came down to in the end.
  std::size_t early = 0;
  std::size_t late = 0;
};

struct Findings {
  std::uint64_t kills = 0, freezes = 0, partitions = 0;
  /// The faults that were injected before the previous one had healed.
  std::uint64_t overlapping = 0;
  /// The partitions that began with every world healed, and ended a session.
  std::uint64_t felt_partitions = 0;
  std::uint64_t messages = 0, bytes = 0, collectives = 0, losses = 0;
  /// The losses before any fault was injected.
  std::uint64_t false_alarms = 0;
  std::set<std::string> routes;
  std::vector<Gauge> gauges;
  std::vector<std::string> violations;
};

/// Process 0 is never killed, so that a leak adds up there. Use a cluster from one thread.
class Cluster {
 public:
  /// Once `abandoned` is set, each call returns soon, with a violation.
  Cluster(ClusterOptions options, const std::atomic<bool>& abandoned);

  /// Injects this many kills and freezes, with partitions in between if there is a network. Before
  /// them it injects nothing for `calm`, as `idle` does.
  Findings soak(int faults, Duration calm = {});
  /// Injects nothing, and so counts any loss as a false alarm.
  Findings idle(Duration duration);

 private:
  using Clock = std::chrono::steady_clock;

  Findings run_plan(const std::function<void()>& plan);
  std::string address_for(int world);
  void start(int process);
  void handle_line(int process, tools::ProcessSet::Stream stream, const std::string& line);
  void poll(Duration timeout);
  void poll_for(Duration duration);
  /// Throws if `patience` passes first.
  void await(const std::string& what, const std::function<bool()>& done);
  /// Waits until every process but `absent` has shown progress, and has seen `absent` as lost.
  void probe(int absent = -1);

  void stay_calm(Duration duration);
  void inject(const tools::Fault& fault);
  void partition();
  void kill(int process);
  void check_for_leaks();

  void remember(const std::string& line);
  void report_violation(const std::string& what);

  ClusterOptions options_;
  const std::atomic<bool>& abandoned_;
  std::string name_;
  tools::SeededRandom random_;
  tools::TemporaryDirectory directory_;
  std::deque<tools::Port> ports_;
  tools::ProcessSet processes_;
  Findings findings_;
  /// The processes that have yet to answer a probe, and those that were told to end.
  std::set<int> probed_;
  std::set<int> expected_to_end_;
  /// The process that the last probe left out, or -1.
  int absent_ = -1;
  /// Whether every world has healed since the last fault.
  bool all_healed_ = false;
  /// The last faults and log lines, which are printed with a violation.
  std::deque<std::string> recent_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace manyworld::soak
