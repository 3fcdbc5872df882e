// Injects faults into a cluster's processes, checks that they heal, and keeps the findings.
#include "soak/cluster.hpp"

#include <algorithm>
#include <csignal>
#include <sstream>
#include <stdexcept>

#include "chaos/network.hpp"
#include "core/text.hpp"
#include "process/output.hpp"
#include "support/wait.hpp"
#include "text/format.hpp"

namespace manyworld::soak {
namespace {

using namespace std::chrono_literals;
using detail::cat;
using tools::FaultKind;
using tools::Network;

constexpr std::size_t max_violations = 20;
constexpr std::size_t max_recent_lines = 60;
constexpr int progress_every = 100;
/// More than half of all partitions end a session. If none of this many does, they cut nothing.
constexpr std::uint64_t enough_partitions = 30;

}  // namespace

Cluster::Cluster(ClusterOptions options, const std::atomic<bool>& abandoned)
    : options_(std::move(options)),
      abandoned_(abandoned),
      name_(backend_name(options_.common)),
      random_(options_.seed),
      processes_([this](int process, auto stream, const std::string& line) {
        handle_line(process, stream, line);
      }) {
  if (options_.link == nullptr) options_.common.socket_directory = directory_.path();
  for (int world = 0; world < options_.worlds; ++world) {
    options_.common.addresses.push_back(address_for(world));
  }
  // Workers come and go. A sanitizer keeps freed memory back, and finds leaks by itself.
  findings_.gauges = {{"descriptors", 2},
                      {"threads", 2},
                      {"resident bytes", std::size_t{test::sanitized ? 4096 : 16} << 20U}};
}

std::string Cluster::address_for(int world) {
  if (options_.link != nullptr) {
    return cat(tools::SlowLink::address(world % 2), ":", options_.first_port + world);
  }
  return options_.first_host ? Network::address(*options_.first_host + world)
                             : ports_.emplace_back().address();
}

Findings Cluster::run_plan(const std::function<void()>& plan) {
  try {
    for (int process = 0; process < options_.common.size; ++process) start(process);
    probe();
    plan();
    for (int process = 0; process < options_.common.size; ++process) {
      expected_to_end_.insert(process);
      processes_.find(process)->close_input();
    }
    await("leaving", [this] { return processes_.empty(); });
  } catch (const std::exception& error) {
    report_violation(error.what());
  }
  return findings_;
}

Findings Cluster::soak(int faults, Duration calm) {
  return run_plan([&] {
    if (calm > 0s) stay_calm(calm);
    if (faults == 0) return;
    tools::EndlessSchedule schedule({.kinds = {FaultKind::kill, FaultKind::freeze},
                                     .victims = {1, 2},
                                     .seed = options_.seed + 1,
                                     .interval = 40ms});
    for (int done = 1; done <= faults; ++done) {
      inject(schedule.next());
      // One fault in four is followed by the next while it still heals.
      if (random_.below(4) != 0 || done == faults) probe();
      if (options_.first_host && done % 10 == 5) partition();
      if (done % progress_every == 0) {
        tools::print_line(cat(name_, ": ", done, " of ", faults, " faults after ",
                              Clock::now() - start_, ", ",
                              tools::count_of(findings_.violations.size(), "violation")));
      }
    }
    if (findings_.partitions >= enough_partitions && findings_.felt_partitions == 0) {
      report_violation("no partition ended a session, so they cut nothing");
    }
    check_for_leaks();
  });
}

Findings Cluster::idle(Duration duration) {
  return run_plan([&] { stay_calm(duration); });
}

void Cluster::stay_calm(Duration duration) {
  // Each probe shows that messages still flow.
  for (const Clock::time_point end = Clock::now() + duration; Clock::now() < end;) probe();
  findings_.false_alarms = findings_.losses;
  if (findings_.losses != 0) report_violation(tools::count_of(findings_.losses, "false alarm"));
}

void Cluster::inject(const tools::Fault& fault) {
  const bool freeze = fault.kind == FaultKind::freeze;
  const int victim = freeze && random_.below(3) == 0 ? 0 : fault.rank;
  const bool hold_until_noticed = random_.below(2) == 0;
  const bool thaw = freeze && (random_.below(2) == 0 || victim == 0);
  // From well within the watchdog's timeout to well beyond it.
  const Duration absence = random_.between(0s, options_.common.timeout * (freeze ? 4 : 1) / 2);
  const Duration head_start = random_.between(0s, 30ms);

  poll_for(all_healed_ ? fault.quiet_before : head_start);
  const bool was_healed = std::exchange(all_healed_, false);
  ++(freeze ? findings_.freezes : findings_.kills);
  if (!was_healed) ++findings_.overlapping;
  remember(cat(to_string(fault.kind), " process ", victim));
  freeze ? processes_.find(victim)->freeze() : kill(victim);

  // Probe without the victim only if all had healed. Otherwise the survivors may need it in order
  // to find each other, since it hosts one of their worlds.
  if (hold_until_noticed && was_healed) {
    probe(victim);
  } else {
    poll_for(absence);
  }
  remember(cat(thaw ? "thaw" : "restart", " process ", victim));
  if (thaw) return processes_.find(victim)->thaw();
  if (freeze) kill(victim);
  start(victim);
}

void Cluster::partition() {
  const int process = random_.below(options_.common.size);
  const int host = options_.first_host.value_or(0) + process;
  const bool was_healed = all_healed_;
  const std::uint64_t losses_before = findings_.losses;
  ++findings_.partitions;
  remember(cat("cut off process ", process));
  Network::cut(host);
  poll_for(random_.between(0s, 6 * options_.common.timeout));
  remember(cat("reconnect process ", process));
  Network::heal(host);
  probe();
  if (was_healed && findings_.losses != losses_before) ++findings_.felt_partitions;
}

void Cluster::kill(int process) {
  expected_to_end_.insert(process);
  processes_.find(process)->signal(SIGKILL);
  await("a kill", [&] { return processes_.find(process) == nullptr; });
}

void Cluster::check_for_leaks() {
  for (Gauge& gauge : findings_.gauges) {
    // The median and not the minimum: a sample from just after a false alarm lacks that session's
    // descriptors.
    std::vector<std::size_t> first = gauge.samples;
    first.resize((first.size() + 3) / 4);
    std::ranges::sort(first);
    gauge.early = first[first.size() / 2];
  }
  // What a lost session held is released a moment later, so only what stays is a leak.
  // The wait is counted in probes too, which take longer on a loaded machine.
  const Clock::time_point end = Clock::now() + 8 * options_.common.timeout;
  int probes_left = 25;
  for (Gauge& gauge : findings_.gauges) {
    const auto flat = [&gauge] { return gauge.samples.back() <= gauge.early + gauge.allowance; };
    while (!flat() && (--probes_left >= 0 || Clock::now() < end)) probe();
    gauge.late = gauge.samples.back();
    if (!flat()) report_violation(cat(gauge.name, " grew from ", gauge.early, " to ", gauge.late));
  }
}

void Cluster::start(int process) {
  ProcessOptions own = options_.common;
  own.process = process;
  if (process != 0) own.sabotage.clear();
  std::vector<std::string> argv;
  if (options_.first_host) argv = Network::on(*options_.first_host + process);
  argv.insert(argv.end(), {tools::own_executable(), "process"});
  for (const std::string& word : to_words(own)) argv.push_back(word);
  const tools::ChildOptions child{
      .argv = argv, .capture = tools::Capture::separately, .own_process_group = true};
  if (options_.link == nullptr) {
    processes_.add(process, tools::Child(child));
  } else {
    const auto visit = options_.link->visit(process % 2);
    processes_.add(process, tools::Child(child));
  }
}

void Cluster::handle_line(int process, tools::ProcessSet::Stream stream, const std::string& line) {
  const std::string labelled = cat("process ", process, ": ", line);
  if (stream == tools::ProcessSet::Stream::errors) {
    // Most processes are killed, so their exit status cannot carry a sanitizer's verdict.
    const bool sanitizer = line.find("Sanitizer:") != std::string::npos ||
                           line.find("runtime error:") != std::string::npos;
    return sanitizer ? report_violation(labelled) : remember(labelled);
  }
  std::istringstream words(line);
  std::string word;
  if (!(words >> word) || word != "ok") return report_violation(labelled);
  probed_.erase(process);
  std::uint64_t number = 0;
  for (Gauge& gauge : findings_.gauges) {
    if (words >> number && process == 0 && absent_ < 0) gauge.samples.push_back(number);
  }
  for (std::uint64_t* total :
       {&findings_.messages, &findings_.bytes, &findings_.collectives, &findings_.losses}) {
    if (words >> number) *total += number;
  }
  while (words >> word) findings_.routes.insert(word);
}

void Cluster::poll(Duration timeout) {
  if (abandoned_) throw std::runtime_error("the run was interrupted");
  for (const auto& [process, status] : processes_.poll(std::min<Duration>(timeout, 10ms))) {
    const bool expected = status.success() || status.signal == SIGKILL;
    if (expected_to_end_.erase(process) != 0 && expected) continue;
    throw std::runtime_error(
        cat("process ", process, ", which was not struck, ", to_string(status)));
  }
  if (findings_.violations.size() >= max_violations) throw std::runtime_error("giving up");
}

void Cluster::poll_for(Duration duration) {
  for (const Clock::time_point end = Clock::now() + duration; Clock::now() < end;) {
    poll(end - Clock::now());
  }
}

void Cluster::await(const std::string& what, const std::function<bool()>& done) {
  const Clock::time_point end = Clock::now() + options_.patience;
  while (!done() && Clock::now() < end) poll(end - Clock::now());
  if (done()) return;
  for (int process = 0; process < options_.common.size; ++process) {
    if (tools::Child* child = processes_.find(process)) child->write("explain\n");
  }
  poll_for(500ms);
  throw std::runtime_error(cat("no progress within ", options_.patience, " of ", what));
}

void Cluster::probe(int absent) {
  absent_ = absent;
  for (int process = 0; process < options_.common.size; ++process) {
    if (process == absent) continue;
    probed_.insert(process);
    processes_.find(process)->write(cat("probe ", absent, "\n"));
  }
  await(absent < 0 ? "a probe of all" : cat("a probe without process ", absent),
        [this] { return probed_.empty(); });
  all_healed_ = absent < 0;
}

void Cluster::remember(const std::string& line) {
  if (recent_.size() == max_recent_lines) recent_.pop_front();
  recent_.push_back(cat(name_, " at ", (Clock::now() - start_) / 1ms, " ms: ", line));
}

void Cluster::report_violation(const std::string& what) {
  findings_.violations.push_back(cat(name_, ", after ",
                                     tools::count_of(findings_.kills + findings_.freezes, "fault"),
                                     ": ", what));
  for (const std::string& line : std::exchange(recent_, {})) tools::print_stderr_line(line);
  tools::print_stderr_line(findings_.violations.back());
}

}  // namespace manyworld::soak
