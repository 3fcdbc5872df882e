// The `crash`, `freeze` and `rejoin` cases: how soon a leader sees a sender go and come back.
#include <csignal>
#include <iostream>
#include <manyworld/manyworld.hpp>
#include <optional>
#include <stdexcept>
#include <string>

#include "case.hpp"
#include "process/child.hpp"

namespace manyworld::bench {
namespace {

using namespace std::chrono_literals;
using Milliseconds = std::chrono::duration<double, std::milli>;

constexpr std::size_t message_bytes = 4;
constexpr auto watchdog_timeout = 2s;
constexpr auto patience = 30s;

WorldOptions world_options(int rank, const std::string& address) {
  return {
      .name = "bench", .rank = rank, .size = 2, .address = address, .timeout = watchdog_timeout};
}

/// Joins, sends one message that says when it called `join`, and idles until it is killed.
void run_sender(const Trial& trial) {
  std::string line;
  std::getline(std::cin, line);
  const WorldOptions options = world_options(1, line);
  const Tensor tensor = Tensor::zeros({static_cast<std::int64_t>(trial.bytes)}, uint8);
  WorldManager manager;

  // The steady clock is the same for all processes on a machine.
  const auto joined = static_cast<Tag>(Clock::now().time_since_epoch().count());
  manager.join(options).send(tensor, 0, {.tag = joined}).wait().value();
  std::getline(std::cin, line);
}

/// Rank 0, in this process, and the sender that it currently has.
class Leader {
 public:
  /// Returns the time from the sender's `join` to the arrival of its message.
  Milliseconds start_sender(const Trial& trial) {
    Work<Message> first = manager_.recv_any({.timeout = patience});
    sender_.emplace(tools::ChildOptions{.argv = trial.argv});
    sender_->write(world_.address() + "\n");
    const Message message = first.wait().value();
    const Clock::time_point arrived = Clock::now();

    const PeerStatus peer = world_.status().peers.at(0);
    if (peer.route != Route::shm)
      throw std::runtime_error("no shared memory: " + peer.route_reason);
    if (message.from.pid() != sender_->pid() || message.tensors.at(0).nbytes() != trial.bytes) {
      throw std::runtime_error("the message is not the new sender's");
    }
    return arrived - Clock::time_point(Clock::duration(message.tag));
  }

  /// Returns the time from sending `signal` to the failure of a receive that was pending.
  Milliseconds lose_sender(int signal) {
    Work<Message> pending = manager_.recv_any({.timeout = patience});
    if (pending.done()) throw std::runtime_error("the sender was lost before the signal");
    const Clock::time_point start = Clock::now();
    sender_->signal(signal);
    const Result<Message> result = pending.wait();
    const Clock::time_point reported = Clock::now();

    if (result) throw std::runtime_error("a message came instead of the loss");
    if (result.error().code != Errc::peer_lost) throw Exception(result.error());
    sender_.reset();
    return reported - start;
  }

 private:
  WorldManager manager_{ManagerOptions{.log_level = LogLevel::error}};
  World world_ = manager_.join(world_options(0, "127.0.0.1:0"));
  std::optional<tools::Child> sender_;
};

/// The signal follows a message at once, which for a freeze is the worst case: the whole timeout
/// is still to run.
double time_to_notice(const Trial& trial, int signal) {
  Leader leader;
  leader.start_sender(trial);
  return leader.lose_sender(signal).count();
}

double time_to_rejoin(const Trial& trial) {
  Leader leader;
  leader.start_sender(trial);
  leader.lose_sender(SIGKILL);
  return leader.start_sender(trial).count();
}

Case fault_case(const std::string& name, Milliseconds limit) {
  return {
      .name = name,
      .unit = "ms",
      .sizes = {message_bytes},
      .targets = {{.route = "shm", .bytes = message_bytes, .limit = limit.count()}},
      .applies_to = [](const Contender& c) { return c.system == "manyworld" && c.route == "shm"; },
      .in_child = run_sender};
}

}  // namespace

Case crash_case() {
  Case crash = fault_case("crash", 5ms);
  crash.sample = [](const Trial& trial) { return time_to_notice(trial, SIGKILL); };
  return crash;
}

Case freeze_case() {
  Case freeze = fault_case("freeze", watchdog_timeout * 1.1);
  freeze.sample = [](const Trial& trial) { return time_to_notice(trial, SIGSTOP); };
  freeze.rounds = slow_rounds;
  freeze.quick_rounds = 1;
  return freeze;
}

Case rejoin_case() {
  Case rejoin = fault_case("rejoin", 10ms);
  rejoin.sample = time_to_rejoin;
  return rejoin;
}

}  // namespace manyworld::bench
