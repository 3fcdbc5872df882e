// The `bulk` case: a healthy world's tail latency beside a world that streams huge messages.
#include <algorithm>
#include <atomic>
#include <functional>
#include <future>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "case.hpp"
#include "helper_process.hpp"
#include "steady_traffic.hpp"
#include "two_ranks.hpp"

namespace manyworld::bench {
namespace {

/// Without a pause, so many quick trips fit between two stalls that the 99th percentile misses
/// them.
constexpr std::chrono::microseconds probe_pause(250);
constexpr std::size_t probe_bytes = 4;

/// For each word that it reads, times round trips to the leader, ends them with a message without
/// tensors, and answers with the 99th percentile of their halves.
void run_prober(const Trial& trial) {
  const Tensor request = filled_tensor(probe_bytes);
  WorldManager manager;
  const World world = join_as(1, manager, trial, "probe", read_word());
  while (!read_word().empty()) {
    std::vector<Seconds> trips;
    const Clock::time_point start = Clock::now();
    do {
      std::this_thread::sleep_for(probe_pause);
      const Clock::time_point sent = Clock::now();
      Work<Message> reply = world.recv(0);
      world.send(request, 0).wait().value();
      reply.wait().value();
      trips.emplace_back(Clock::now() - sent);
    } while (Clock::now() - start < trial.duration * 4);
    world.send({}, 0).wait().value();
    std::ranges::sort(trips);
    answer({trips[trips.size() * 99 / 100] / 2 / std::chrono::microseconds(1)});
  }
}

/// Takes one more message, so that only whole ones are timed.
double megabytes_per_second(SteadyTraffic& traffic, const Inbox& inbox, const Trial& trial) {
  traffic.take(inbox.recv_any().wait().value());
  return static_cast<double>(traffic.counted() * trial.bytes) / 1e6 / traffic.counted_for().count();
}

/// Receives steady traffic on a second thread while `activity` runs, and returns its MB/s.
double drain_during(WorldManager& manager, const Trial& trial,
                    const std::function<void()>& activity) {
  const Inbox inbox = manager.make_inbox();
  SteadyTraffic traffic(manager, inbox, trial);
  std::atomic<bool> over = false;
  std::future<double> load = std::async(std::launch::async, [&] {
    while (!over) traffic.take(inbox.recv_any().wait().value());
    return megabytes_per_second(traffic, inbox, trial);
  });
  try {
    activity();
  } catch (...) {
    over = true;
    throw;
  }
  over = true;
  return load.get();
}

void run_unrelated_leader(const Trial& trial) {
  WorldManager manager({.log_level = LogLevel::error});
  answer({drain_during(manager, trial, [] {
    answer();
    read_word();
  })});
}

void run_bulk_role(const Trial& trial) {
  const std::string role = read_word();
  if (role == SteadyTraffic::role) SteadyTraffic::run_sender(trial);
  if (role == "prober") run_prober(trial);
  if (role == "neighbour") run_unrelated_leader(trial);
}

struct TailUnderLoad {
  double p99_us = 0;
  double megabytes_per_second = 0;
};

/// Answers one prober from a `recv_any` loop, while the traffic goes to another process, to another
/// thread, or to the same loop.
class BulkLeader {
 public:
  explicit BulkLeader(const Trial& trial) : trial_(trial) {
    prober_.send_words(probed_.address());
    await_on_route(probed_, trial);
  }

  TailUnderLoad with_traffic_apart() {
    HelperProcess neighbour(trial_, "neighbour");
    neighbour.await_answer();
    const double p99 = serve_probes(nullptr);
    neighbour.send_words("stop");
    const double load = neighbour.await_answer().at(0);
    neighbour.finish();
    return {p99, load};
  }

  TailUnderLoad with_traffic_on_thread() {
    double p99 = 0;
    const double load = drain_during(manager_, trial_, [&] { p99 = serve_probes(nullptr); });
    return {p99, load};
  }

  /// This must come last, since it leaves the loss of the traffic's sender in the inbox.
  TailUnderLoad with_traffic_in_inbox() {
    SteadyTraffic traffic(manager_, manager_.inbox(), trial_);
    const double p99 = serve_probes(&traffic);
    return {p99, megabytes_per_second(traffic, manager_.inbox(), trial_)};
  }

 private:
  double serve_probes(SteadyTraffic* traffic_in_inbox) {
    const Peer prober = probed_.peer(1);
    prober_.send_words("probe");
    for (;;) {
      const Message message = manager_.recv_any().wait().value();
      if (traffic_in_inbox != nullptr && message.from != prober) {
        traffic_in_inbox->take(message);
      } else if (message.tensors.empty()) {
        return prober_.await_answer().at(0);
      } else {
        prober.send(message.tensors).wait().value();
      }
    }
  }

  const Trial& trial_;
  WorldManager manager_{ManagerOptions{.log_level = LogLevel::error}};
  World probed_ = join_as(0, manager_, trial_, "probe");
  HelperProcess prober_{trial_, "prober"};
};

std::vector<double> sample_bulk(const Trial& trial) {
  BulkLeader leader(trial);
  const TailUnderLoad apart = leader.with_traffic_apart();
  const TailUnderLoad thread = leader.with_traffic_on_thread();
  const TailUnderLoad inbox = leader.with_traffic_in_inbox();
  return {apart.p99_us,
          thread.p99_us,
          inbox.p99_us,
          thread.p99_us / apart.p99_us,
          inbox.p99_us / apart.p99_us,
          apart.megabytes_per_second,
          thread.megabytes_per_second,
          inbox.megabytes_per_second};
}

}  // namespace

Case bulk_case() {
  return {.name = "bulk",
          .sizes = {256 * mib},
          .rounds = slow_rounds,
          .quick_rounds = 1,
          .applies_to = is_manyworld_link,
          .in_child = run_bulk_role,
          .figures = {{.name = "p99_apart", .unit = "us"},
                      {.name = "p99_thread", .unit = "us"},
                      {.name = "p99_inbox", .unit = "us"},
                      {.name = "thread_ratio", .unit = "x", .limit = 2},
                      {.name = "inbox_ratio", .unit = "x", .limit = 2},
                      {.name = "load_apart", .unit = "MB/s", .higher_is_better = true},
                      {.name = "load_thread", .unit = "MB/s", .higher_is_better = true},
                      {.name = "load_inbox", .unit = "MB/s", .higher_is_better = true}},
          .sample_figures = sample_bulk,
          .duration = Seconds(0.125)};
}

}  // namespace manyworld::bench
