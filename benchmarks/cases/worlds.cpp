// The `worlds` case: what many idle worlds cost their leader, and one busy world beside them.
#include <algorithm>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "case.hpp"
#include "helper_process.hpp"
#include "ping_pong.hpp"
#include "two_ranks.hpp"
#include "usage.hpp"

namespace manyworld::bench {
namespace {

constexpr std::size_t idle_senders = 4;
/// No leader should need more threads than one with this many worlds.
constexpr std::size_t few_worlds = 10;

/// Once it has read the number of worlds, joins its share of them, sends one message in each, and
/// idles.
void run_idle_sender(const Trial& trial) {
  const Tensor tensor = filled_tensor(trial.bytes);
  WorldManager manager;
  const std::string address = read_word();
  const std::size_t first = std::stoul(read_word());
  answer();
  const std::size_t worlds = std::stoul(read_word());
  for (std::size_t i = first; i < worlds; i += idle_senders) {
    join_as(1, manager, trial, "idle/" + std::to_string(i), address).send(tensor, 0).detach();
  }
  read_word();
}

void run_busy_sender(const Trial& trial) {
  WorldManager manager;
  PingPong ping_pong(join_as(1, manager, trial, "busy", read_word()), manager.inbox(), trial.bytes);
  for (;;) ping_pong.follow(ReceiveCall::recv);
}

/// Has one busy world from the start, and accepts the idle ones on the same port and inbox.
class IdleWorldsLeader {
 public:
  explicit IdleWorldsLeader(const Trial& trial) : trial_(trial) {
    manager_.accept({.pattern = "idle/*",
                     .size = 2,
                     .address = busy_.address(),
                     .world = options_on_route(trial)});
    senders_.emplace_back(trial, "sender").send_words(busy_.address());
    await_on_route(busy_, trial);
    for (std::size_t i = 0; i < idle_senders; ++i) {
      HelperProcess& idle_sender = senders_.emplace_back(trial, "idle_sender");
      idle_sender.send_words(busy_.address() + " " + std::to_string(i));
      idle_sender.await_answer();
    }
  }

  /// Returns the time from telling the senders to join until each world's message is here.
  Seconds form(std::size_t worlds) {
    const Clock::time_point start = Clock::now();
    for (std::size_t i = 1; i < senders_.size(); ++i)
      senders_[i].send_words(std::to_string(worlds));
    for (std::size_t i = 0; i < worlds; ++i) {
      manager_.recv_any(setup_limit).wait().value();
      if (i % few_worlds == 0) most_threads();
    }
    return Clock::now() - start;
  }

  double busy_latency() { return ping_pong_.lead(ReceiveCall::recv_any, trial_.duration * 2); }

  /// The highest count that any call has seen.
  double most_threads() {
    most_threads_ = std::max(most_threads_, own_threads());
    return static_cast<double>(most_threads_);
  }

  void check_worlds(std::size_t worlds) const {
    for (std::size_t i = 0; i < worlds; ++i) {
      const World world = manager_.find("idle/" + std::to_string(i));
      if (!world) throw std::runtime_error("an idle world was lost");
      await_on_route(world, trial_);
    }
  }

 private:
  const Trial& trial_;
  WorldManager manager_{ManagerOptions{.log_level = LogLevel::error}};
  World busy_ = join_as(0, manager_, trial_, "busy");
  PingPong ping_pong_{busy_, manager_.inbox(), trial_.bytes};
  std::vector<HelperProcess> senders_;
  std::size_t most_threads_ = 0;
};

void run_full_leader(const Trial& trial) {
  IdleWorldsLeader leader(trial);
  const double alone = leader.busy_latency();
  const auto resident_before = static_cast<double>(own_resident_bytes());
  const double form_ms = leader.form(trial.worlds) / std::chrono::milliseconds(1);
  leader.most_threads();
  // By default this is the watchdog's timeout, so it spans several heartbeats.
  const double idle = percent_of_core([&] { std::this_thread::sleep_for(trial.duration * 8); });
  const double grown = static_cast<double>(own_resident_bytes()) - resident_before;
  const double kib_per_world = grown / static_cast<double>(kib * trial.worlds);
  const double crowded = leader.busy_latency();
  leader.check_worlds(trial.worlds);
  answer({leader.most_threads(), form_ms, idle, kib_per_world, alone, crowded, crowded / alone});
}

void run_small_leader(const Trial& trial) {
  IdleWorldsLeader leader(trial);
  leader.form(few_worlds);
  answer({leader.most_threads()});
}

void run_worlds_role(const Trial& trial) {
  allow_all_descriptors();
  const std::string role = read_word();
  if (role == "leader") run_full_leader(trial);
  if (role == "small_leader") run_small_leader(trial);
  if (role == "sender") run_busy_sender(trial);
  if (role == "idle_sender") run_idle_sender(trial);
}

/// A leader is a fresh process, so that it has no threads or freed memory from an earlier sample.
std::vector<double> ask_leader(const Trial& trial, const std::string& role) {
  HelperProcess leader(trial, role);
  std::vector<double> figures = leader.await_answer();
  leader.finish();
  return figures;
}

std::vector<double> sample_worlds(const Trial& trial) {
  std::vector<double> figures = ask_leader(trial, "leader");
  const double extra_threads = figures.at(0) - ask_leader(trial, "small_leader").at(0);
  figures.insert(figures.begin() + 1, extra_threads);
  return figures;
}

}  // namespace

Case worlds_case() {
  return {
      .name = "worlds",
      .sizes = {4},
      .rounds = 5,
      .quick_rounds = 1,
      .applies_to = [](const Contender& c) { return is_manyworld_link(c) || is_manyworld_tls(c); },
      .in_child = run_worlds_role,
      .figures = {{.name = "threads", .unit = "threads"},
                  {.name = "extra_threads", .unit = "threads", .limit = 0},
                  {.name = "form", .unit = "ms", .limit = 2000, .tls_limit = 3000},
                  {.name = "idle_cpu", .unit = "% of core", .limit = 3},
                  {.name = "memory", .unit = "KiB/world", .limit = 128},
                  {.name = "latency_alone", .unit = "us"},
                  {.name = "latency", .unit = "us"},
                  {.name = "latency_ratio", .unit = "x", .limit = 1.5}},
      .sample_figures = sample_worlds,
      .world_counts = {few_worlds, 100, 1000}};
}

}  // namespace manyworld::bench
