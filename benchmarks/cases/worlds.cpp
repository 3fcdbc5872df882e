// The `worlds` case: what many idle worlds cost their leader, once they have carried traffic.
#include <algorithm>
#include <atomic>
#include <functional>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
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
/// Each way, so that a world carries 1 MiB.
constexpr std::size_t traffic_bytes = 512 * kib;
/// What the program does about a loss, such as one write to a database.
constexpr std::chrono::milliseconds time_per_loss(5);

/// Once it has read the number of worlds, joins its share of them, and sends one message in
/// each. At the next word it makes one round trip of traffic in each, and then it idles.
void run_idle_sender(const Trial& trial) {
  const Tensor tensor = filled_tensor(trial.bytes);
  WorldManager manager;
  const std::string address = read_word();
  const std::size_t first = std::stoul(read_word());
  answer();
  const std::size_t worlds = std::stoul(read_word());
  std::vector<World> joined;
  for (std::size_t i = first; i < worlds; i += idle_senders) {
    joined.push_back(join_as(1, manager, trial, "idle/" + std::to_string(i), address));
    joined.back().send(tensor, 0).detach();
  }
  if (read_word().empty()) return;
  const Tensor traffic = filled_tensor(traffic_bytes);
  for (const World& world : joined) {
    world.send(traffic, 0).wait().value();
    world.recv_into(traffic, 0).wait().value();
  }
  answer();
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
  explicit IdleWorldsLeader(const Trial& trial, std::function<void(const Event&)> on_event = {})
      : trial_(trial), manager_({.on_event = std::move(on_event), .log_level = LogLevel::error}) {
    manager_.accept({.pattern = "idle/*",
                     .size = 2,
                     .address = busy_.address(),
                     .world = options_on_route(trial)});
    busy_sender_.send_words(busy_.address());
    await_on_route(busy_, trial);
    for (std::size_t i = 0; i < idle_senders; ++i) {
      HelperProcess& idle_sender = idle_senders_.emplace_back(trial, "idle_sender");
      idle_sender.send_words(busy_.address() + " " + std::to_string(i));
      idle_sender.await_answer();
    }
  }

  /// Returns the time from telling the senders to join until each world's message is here.
  Seconds form(std::size_t worlds) {
    const Clock::time_point start = Clock::now();
    for (HelperProcess& sender : idle_senders_) sender.send_words(std::to_string(worlds));
    for (std::size_t i = 0; i < worlds; ++i) {
      next_message();
      if (i % few_worlds == 0) most_threads();
    }
    return Clock::now() - start;
  }

  /// Sends each world's traffic back.
  void echo_traffic(std::size_t worlds) {
    for (HelperProcess& sender : idle_senders_) sender.send_words("traffic");
    for (std::size_t i = 0; i < worlds; ++i) {
      const Message message = next_message();
      message.from.send(message.tensors).wait().value();
    }
    for (HelperProcess& sender : idle_senders_) sender.await_answer();
  }

  void kill_idle_senders() {
    for (HelperProcess& sender : idle_senders_) sender.kill();
  }

  double busy_latency() { return ping_pong_.lead(ReceiveCall::recv_any, trial_.duration / 2); }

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

  /// Of healthy members, which then join again.
  [[nodiscard]] std::size_t false_losses() const { return false_losses_; }

 private:
  Message next_message() {
    for (;; ++false_losses_) {
      Result<Message> received = manager_.recv_any(setup_limit).wait();
      // Without the busy world nothing more could be measured.
      const bool heals = !received && received.error().code == Errc::peer_lost &&
                         received.error().world != busy_.name();
      if (!heals) return std::move(received).value();
    }
  }

  const Trial& trial_;
  WorldManager manager_;
  World busy_ = join_as(0, manager_, trial_, "busy");
  PingPong ping_pong_{busy_, manager_.inbox(), trial_.bytes};
  HelperProcess busy_sender_{trial_, "sender"};
  std::vector<HelperProcess> idle_senders_;
  std::size_t most_threads_ = 0;
  std::size_t false_losses_ = 0;
};

void run_full_leader(const Trial& trial) {
  IdleWorldsLeader leader(trial);
  const double alone = leader.busy_latency();
  const auto resident_before = static_cast<double>(own_resident_bytes());
  const double form_ms = leader.form(trial.worlds) / std::chrono::milliseconds(1);
  const double threads = leader.most_threads();
  leader.echo_traffic(trial.worlds);
  // By default 3.5 s. A session gives its memory back once it has been idle for about 3 s.
  std::this_thread::sleep_for(trial.duration * 14);
  // By default this spans two heartbeats.
  const double idle = percent_of_core([&] { std::this_thread::sleep_for(trial.duration * 4); });
  const double grown = static_cast<double>(own_resident_bytes()) - resident_before;
  const double crowded = leader.busy_latency();
  leader.check_worlds(trial.worlds);
  const auto worlds = static_cast<double>(trial.worlds);
  answer({threads, form_ms, 1000 * form_ms / worlds, static_cast<double>(leader.false_losses()),
          1000 * idle / worlds, grown / kib / worlds, alone, crowded, crowded / alone});
}

/// A leader of its own, since an `on_event` needs threads that the other figures should not count.
void run_losing_leader(const Trial& trial) {
  std::atomic<std::size_t> losses = 0;
  IdleWorldsLeader leader(trial, [&losses](const Event& event) {
    if (event.kind != EventKind::peer_lost) return;
    std::this_thread::sleep_for(time_per_loss);
    ++losses;
  });
  leader.form(trial.worlds);
  const Clock::time_point start = Clock::now();
  leader.kill_idle_senders();
  while (losses < trial.worlds + leader.false_losses()) {
    if (Clock::now() - start > setup_limit.timeout)
      throw std::runtime_error("a loss was not reported");
    leader.most_threads();
    std::this_thread::sleep_for(time_per_loss / 5);
  }
  answer({leader.most_threads(), Seconds(Clock::now() - start) / std::chrono::milliseconds(1)});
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
  if (role == "losing_leader") run_losing_leader(trial);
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
  for (const double figure : ask_leader(trial, "losing_leader")) figures.push_back(figure);
  return figures;
}

}  // namespace

Case worlds_case() {
  return {
      .name = "worlds",
      .sizes = {4},
      // A sample of 10,000 worlds takes over half a minute.
      .rounds = 3,
      .quick_rounds = 1,
      .applies_to = [](const Contender& c) { return is_manyworld_link(c) || is_manyworld_tls(c); },
      .in_child = run_worlds_role,
      .figures = {{.name = "threads", .unit = "threads"},
                  {.name = "extra_threads", .unit = "threads", .limit = 0},
                  {.name = "form", .unit = "ms"},
                  {.name = "form_each", .unit = "us/world", .limit = 2000, .tls_limit = 3000},
                  {.name = "false_losses", .unit = "worlds", .limit = 0},
                  {.name = "idle_cpu", .unit = "%/1000 worlds", .limit = 3},
                  {.name = "memory", .unit = "KiB/world", .limit = 128},
                  {.name = "latency_alone", .unit = "us"},
                  {.name = "latency", .unit = "us"},
                  {.name = "latency_ratio", .unit = "x", .limit = 1.5},
                  {.name = "loss_threads", .unit = "threads", .limit = 80},
                  {.name = "loss", .unit = "ms"}},
      .sample_figures = sample_worlds,
      .world_counts = {1000, 10000},
      .only_if_named =
          [](const Trial& t) { return t.worlds > 1000 && t.contender.route != "shm"; }};
}

}  // namespace manyworld::bench
