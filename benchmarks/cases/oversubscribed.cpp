// The `oversubscribed` case: latency while independent pairs run at once, four ranks to a core.
#include <sched.h>

#include <algorithm>
#include <cerrno>
#include <future>
#include <numeric>
#include <system_error>
#include <vector>

#include "case.hpp"
#include "transfer.hpp"
#include "two_ranks.hpp"

namespace manyworld::bench {
namespace {

constexpr std::size_t pairs_per_core = 2;
/// A large machine is not filled: the ranks are confined to this many of its cores.
constexpr int most_shared_cores = 4;

cpu_set_t shared_cores() {
  cpu_set_t cores{};
  if (sched_getaffinity(0, sizeof cores, &cores) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot list the cores");
  }
  for (int core = CPU_SETSIZE - 1; CPU_COUNT(&cores) > most_shared_cores; --core) {
    CPU_CLR(core, &cores);
  }
  return cores;
}

/// Rank 0. It keeps making round trips while it waits at the barriers before and after the timed
/// part, so every pair is busy for as long as any pair is being timed.
Seconds lead_among_pairs(Endpoint& endpoint, Payload& out, Payload& in, const Trial& trial) {
  const auto batch = static_cast<std::uint32_t>(std::clamp<std::size_t>(mib / trial.bytes, 2, 64));
  const auto play_batch = [&] { ping(out, in, agree(endpoint, batch - 1)); };
  const auto play_for = [&](Seconds length) {
    const Clock::time_point start = Clock::now();
    std::size_t trips = 0;
    do {
      play_batch();
      trips += batch;
    } while (Clock::now() - start < length);
    return Seconds(Clock::now() - start) / trips;
  };
  const auto play_through_barrier = [&] {
    auto barrier = std::async(std::launch::async, [] { exchange(); });
    while (barrier.wait_for(Seconds(0)) != std::future_status::ready) play_batch();
    barrier.get();
  };

  play_for(trial.duration / 4);
  play_through_barrier();
  const Seconds round_trip = play_for(trial.duration * 2);
  play_through_barrier();
  agree(endpoint, 0);
  return round_trip;
}

void follow_among_pairs(Endpoint& endpoint, Payload& out, Payload& in) {
  auto barriers = std::async(std::launch::async, [] {
    exchange();
    exchange();
  });
  while (const std::uint32_t count = agree(endpoint, 0)) pong(out, in, count);
  barriers.get();
}

void measure_among_pairs(const Trial& trial) {
  const cpu_set_t cores = shared_cores();
  if (sched_setaffinity(0, sizeof cores, &cores) != 0) {
    throw std::system_error(errno, std::generic_category(), "cannot keep to the shared cores");
  }
  const auto endpoint = trial.contender.connect();
  Payload out(*endpoint, trial.bytes);
  Payload in(*endpoint, trial.bytes);
  in.clear();
  if (endpoint->rank() == 0) {
    print_result(lead_among_pairs(*endpoint, out, in, trial) / 2 / std::chrono::microseconds(1));
  } else {
    follow_among_pairs(*endpoint, out, in);
  }
  in.check_pattern();
  endpoint->finish();
}

/// Every pair has the same weight, so one that is starved shows.
double mean_of_pairs(const Trial& trial) {
  const cpu_set_t cores = shared_cores();
  const std::size_t pairs = pairs_per_core * static_cast<std::size_t>(CPU_COUNT(&cores));
  const std::vector<double> latencies = run_pairs(trial.argv, pairs);
  return std::reduce(latencies.begin(), latencies.end()) / static_cast<double>(pairs);
}

}  // namespace

Case oversubscribed_case() {
  Case crowded{.name = "oversubscribed",
               .unit = "us",
               .sizes = {4, 64 * kib, 4 * mib},
               .quick_rounds = 1,
               .applies_to = is_manyworld_link_or_baseline,
               .sample = mean_of_pairs,
               .in_child = measure_among_pairs,
               .duration = short_loop};
  for (const std::size_t bytes : crowded.sizes) {
    for (const char* route : {"shm", "tcp"}) {
      crowded.targets.push_back({.route = route, .bytes = bytes, .times_better = 1});
    }
  }
  return crowded;
}

}  // namespace manyworld::bench
