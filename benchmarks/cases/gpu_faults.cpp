// The fault cases of `--gpu`: what an NCCL peer's death or freeze costs its world and a healthy
// one.
//
// Each sample has a leader process of its own, which starts the senders. A process learns its part
// from its first line of input.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <future>
#include <iostream>
#include <manyworld/manyworld.hpp>
#include <optional>
#include <random>
#include <stdexcept>
#include <string>
#include <thread>

#include "case.hpp"
#include "gpu_payload.hpp"
#include "gpu_setup.hpp"
#include "process/child.hpp"

namespace manyworld::bench {
namespace {

using namespace std::chrono_literals;
using Milliseconds = std::chrono::duration<double, std::milli>;
using tools::Child;

constexpr std::size_t small_bytes = 4;
constexpr auto gpu_watchdog_timeout = 2s;
constexpr auto gpu_patience = 60s;
/// How long a healthy world is timed after the loss. An abort takes about half of that.
constexpr auto time_after_loss = 1s;

Device warm_device(int process) {
  const Device device = place_for_nccl(process);
  warm_up(device).value();
  return device;
}

/// Without shared memory `auto` too chooses NCCL, and stages what is sent before it has connected.
WorldOptions gpu_world_options(int sender, int rank, const std::string& address, Device device,
                               Backend backend) {
  return {.name = "bench" + std::to_string(sender),
          .rank = rank,
          .size = 2,
          .address = address,
          .backend = backend,
          .timeout = gpu_watchdog_timeout,
          .shared_memory = backend == Backend::nccl,
          .device = device,
          .connect_early = true};
}

/// Warms up, waits for the address, and streams until it is killed. Two sends are pending, so that
/// a transfer starts as soon as there is a receive. The metadata says when it called `join`.
void gpu_run_sender(int sender, std::size_t bytes, Backend backend) {
  const Device device = warm_device(sender);
  const GpuPayload payload(device, bytes);
  payload.fill(static_cast<std::uint32_t>(::getpid()));
  WorldManager manager;
  std::cout << "warm" << std::endl;
  std::string address;
  if (!(std::cin >> address)) return;

  // The steady clock is the same for all processes on a machine.
  const SendOptions joined{.metadata = std::to_string(Clock::now().time_since_epoch().count())};
  const World world = manager.join(gpu_world_options(sender, 1, address, device, backend));
  for (Work<void> older = world.send(payload.tensor(), 0, joined);;) {
    std::exchange(older, world.send(payload.tensor(), 0, joined)).wait().value();
  }
}

/// When each message arrived, and when and why the receiving ended.
struct ReceiveLog {
  std::vector<Clock::time_point> arrivals;
  Clock::time_point end;
  std::optional<Error> error;
};

/// The leader's side of one world, and the sender that it currently has.
class GpuTraffic {
 public:
  GpuTraffic(WorldManager& manager, Device device, int sender, std::size_t bytes, Backend backend)
      : number_(sender),
        backend_(backend),
        payload_(device, bytes),
        world_(manager.join(gpu_world_options(sender, 0, "127.0.0.1:0", device, backend))) {}
  GpuTraffic(const GpuTraffic&) = delete;
  GpuTraffic& operator=(const GpuTraffic&) = delete;
  ~GpuTraffic() { stop_ = true; }

  /// Returns a sender that has warmed up and not joined yet.
  [[nodiscard]] Child warm_sender(const Trial& trial) const {
    Child child({.argv = trial.argv});
    child.write(std::to_string(number_) + " " + std::to_string(payload_.tensor().nbytes()) + "\n");
    while (const auto line = child.read_line(gpu_patience)) {
      if (*line == "warm") return child;
    }
    throw std::runtime_error("a sender did not warm up");
  }

  /// Returns the time from the sender's `join` to the arrival of its first message.
  Milliseconds connect(Child sender) {
    payload_.clear();
    sender.write(world_.address() + "\n");
    world_.wait_ready({.timeout = gpu_patience}).wait().value();
    const Message first = receive().value();
    const Clock::time_point arrived = Clock::now();
    sender_ = std::move(sender);
    check_delivery();
    receive_until_nccl_carries();
    return arrived - Clock::time_point(Clock::duration(std::stoll(first.metadata)));
  }

  /// Receives on another thread, until `stop` or `lose_sender`.
  void start() {
    log_ = std::async(std::launch::async, [this] {
      ReceiveLog log;
      while (!stop_ && !log.error) {
        const Result<Message> message = receive();
        log.end = Clock::now();
        if (message) log.arrivals.push_back(log.end);
        if (!message) log.error = message.error();
      }
      return log;
    });
  }

  /// Returns the longest wait for a message that ended after `since`.
  Milliseconds stop(Clock::time_point since) {
    stop_ = true;
    const ReceiveLog log = log_.get();
    if (log.error) throw Exception(*log.error);
    if (log.arrivals.empty() || log.arrivals.front() > since) {
      throw std::runtime_error("the healthy world was not streaming before the fault");
    }
    payload_.clear();
    receive().value();
    check_delivery();

    Clock::duration longest{};
    for (std::size_t i = 1; i < log.arrivals.size(); ++i) {
      if (log.arrivals[i] > since) {
        longest = std::max(longest, log.arrivals[i] - log.arrivals[i - 1]);
      }
    }
    return longest;
  }

  /// Returns the time from sending `signal` to the failure of the receive that was under way.
  Milliseconds lose_sender(int signal) {
    const Clock::time_point signalled = Clock::now();
    sender_->signal(signal);
    const ReceiveLog log = log_.get();
    if (log.error->code != Errc::peer_lost || log.end < signalled) throw Exception(*log.error);
    // Reaping waits for the driver to clean up, and the replacement should not wait for that.
    sender_->signal(SIGKILL);
    dead_ = std::exchange(sender_, {});
    return log.end - signalled;
  }

 private:
  Result<Message> receive() const {
    return world_.recv_into(payload_.tensor(), 1, {.timeout = gpu_patience}).wait();
  }

  void receive_until_nccl_carries() const {
    const auto carried = [this] {
      return world_.status().peers.at(0).counters.bytes[Route::nccl].received;
    };
    const Clock::time_point deadline = Clock::now() + gpu_patience;
    for (const std::uint64_t before = carried(); carried() == before; receive().value()) {
      if (Clock::now() < deadline) continue;
      throw std::runtime_error("nccl carries nothing: " +
                               world_.status().peers.at(0).gpu_route_reason);
    }
  }

  void check_delivery() const {
    payload_.check(static_cast<std::uint32_t>(sender_->pid()));
    const PeerStatus peer = world_.status().peers.at(0);
    if (backend_ != Backend::nccl) return;
    if (peer.counters.bytes.size() != 1 || !peer.counters.bytes.contains(Route::nccl)) {
      throw std::runtime_error("nccl did not carry every byte: " + peer.gpu_route_reason);
    }
  }

  int number_;
  Backend backend_;
  GpuPayload payload_;
  World world_;
  std::optional<Child> sender_;
  std::optional<Child> dead_;
  std::atomic<bool> stop_ = false;
  /// Last, since its destructor waits for the thread.
  std::future<ReceiveLog> log_;
};

/// A leader whose victim has delivered its first message.
struct GpuLeader {
  GpuLeader(const Trial& trial, Backend backend)
      : victim(manager, device, 1, trial.bytes, backend) {
    victim.connect(victim.warm_sender(trial));
  }

  /// Returns at a random moment of the victim's stream.
  void stream_for_a_while() {
    victim.start();
    std::this_thread::sleep_for(200ms + 1us * (std::random_device()() % 100'000));
  }

  Device device = warm_device(0);
  WorldManager manager{ManagerOptions{.log_level = LogLevel::error}};
  GpuTraffic victim;
};

Milliseconds time_to_fail(const Trial& trial, Backend backend) {
  GpuLeader leader(trial, backend);
  leader.stream_for_a_while();
  return leader.victim.lose_sender(SIGKILL);
}

/// The replacement joins at once, while the old communicator is still being aborted.
Milliseconds time_to_rejoin_on_gpu(const Trial& trial, Backend backend) {
  GpuLeader leader(trial, backend);
  Child replacement = leader.victim.warm_sender(trial);
  leader.stream_for_a_while();
  leader.victim.lose_sender(SIGKILL);
  return leader.victim.connect(std::move(replacement));
}

/// The longest gap in a healthy world's stream of small messages, from the signal until the victim
/// has been aborted and replaced.
Milliseconds healthy_pause(const Trial& trial, Backend backend, int signal) {
  GpuLeader leader(trial, backend);
  Child replacement = leader.victim.warm_sender(trial);
  GpuTraffic healthy(leader.manager, leader.device, 2, small_bytes, backend);
  healthy.connect(healthy.warm_sender(trial));
  healthy.start();
  leader.stream_for_a_while();

  const Clock::time_point signalled = Clock::now();
  const Milliseconds noticed = leader.victim.lose_sender(signal);
  leader.victim.connect(std::move(replacement));
  std::this_thread::sleep_until(signalled + noticed + time_after_loss);
  return healthy.stop(signalled);
}

Case gpu_fault_case(const std::string& name, std::size_t bytes, Milliseconds limit,
                    const std::function<Milliseconds(const Trial&, Backend)>& lead,
                    Backend backend = Backend::nccl) {
  return {
      .name = name,
      .unit = "ms",
      .sizes = {bytes},
      .targets = {{.route = "nccl", .bytes = bytes, .limit = limit.count()}},
      .rounds = 9,
      .quick_rounds = 3,
      .applies_to = [](const Contender& c) { return c.system == "manyworld" && c.route == "nccl"; },
      .sample = [](const Trial& trial) { return run_alone(trial.argv, "0 0\n"); },
      .in_child =
          [lead, backend](const Trial& trial) {
            int process = 0;
            std::size_t sender_bytes = 0;
            std::cin >> process >> sender_bytes;
            if (process != 0) return gpu_run_sender(process, sender_bytes, backend);
            print_result(lead(trial, backend).count());
          }};
}

}  // namespace

Case gpu_crash_case() { return gpu_fault_case("crash", 4 * mib, 20ms, time_to_fail); }

Case gpu_crash_pause_case() {
  return gpu_fault_case("crash_pause", 4 * mib, 20ms, [](const Trial& trial, Backend backend) {
    return healthy_pause(trial, backend, SIGKILL);
  });
}

// Large, so that the stream spends most of its time in mid-transfer.
Case gpu_freeze_pause_case() {
  return gpu_fault_case(
      "freeze_pause", 64 * mib, gpu_watchdog_timeout,
      [](const Trial& trial, Backend backend) { return healthy_pause(trial, backend, SIGSTOP); });
}

Case gpu_rejoin_case() {
  return gpu_fault_case("rejoin", small_bytes, 20ms, time_to_rejoin_on_gpu, Backend::automatic);
}

}  // namespace manyworld::bench
