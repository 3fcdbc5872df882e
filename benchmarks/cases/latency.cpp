// The `latency` case: half the round trip of a message and a reply of the same size.
#include "case.hpp"
#include "transfer.hpp"

namespace manyworld::bench {
namespace {

void measure_round_trips(const Trial& trial) {
  const auto endpoint = trial.contender.connect();
  Payload out(*endpoint, trial.bytes);
  Payload in(*endpoint, trial.bytes);
  const auto play = endpoint->rank() == 0 ? ping : pong;
  const Seconds round_trip = time_per_step(*endpoint, trial.duration, [&](std::uint32_t count) {
    in.clear();
    return play(out, in, count);
  });
  in.check_pattern();
  endpoint->finish();
  if (endpoint->rank() == 0) print_result(round_trip / 2 / std::chrono::microseconds(1));
}

}  // namespace

Case latency_case() {
  return {
      .name = "latency",
      .unit = "us",
      .sizes = {4, 64 * kib, 4 * mib, 64 * mib},
      .targets = {{.route = "shm", .bytes = 4, .times_better = 20},
                  {.route = "tcp", .bytes = 4, .times_better = 2},
                  {.route = "shm", .bytes = 4 * mib, .times_better = 3},
                  {.route = "tcp", .bytes = 4 * mib, .times_better = 1},
                  {.route = "gloo", .bytes = 4 * mib, .times_better = 1 / 1.1},
                  {.route = "shm", .bytes = 4, .compared = "mpi", .times_better = 1 / 1.3},
                  {.route = "shm",
                   .bytes = 4,
                   .compared = "mpi",
                   .times_better = 1 / 1.6,
                   .system = recv_any_system},
                  {.route = "shm", .bytes = 64 * kib, .compared = "mpi", .times_better = 1 / 0.7},
                  {.route = "shm", .bytes = 4 * mib, .compared = "mpi", .times_better = 1 / 0.7},
                  {.route = "shm", .bytes = 64 * mib, .compared = "mpi", .times_better = 1 / 0.7},
                  {.route = "tcp", .bytes = 4, .compared = "mpi", .times_better = 1 / 1.2},
                  {.route = "tcp", .bytes = 4 * mib, .compared = "mpi", .times_better = 1 / 1.1},
                  {.route = "tcp", .bytes = 64 * mib, .compared = "mpi", .times_better = 1 / 1.1},
                  {.route = "tls", .bytes = 4, .compared = "bare", .times_better = 1 / 1.3},
                  {.route = "tls", .bytes = 4 * mib, .compared = "bare", .times_better = 0.9},
                  {.route = "tls", .bytes = 64 * mib, .compared = "bare", .times_better = 0.9}},
      .quick_rounds = 3,
      .applies_to =
          [](const Contender& c) { return c.in_every_case || c.system == recv_any_system; },
      .in_child = measure_round_trips,
      // That contender copies each message out to check it. The case `receive` has larger ones.
      .can_measure =
          [](const Trial& t) { return t.contender.system != recv_any_system || t.bytes <= kib; },
      .duration = short_loop};
}

}  // namespace manyworld::bench
