// The `sparse` case: a receiver's share of a core at one message every 5 ms.
#include <thread>

#include "case.hpp"
#include "transfer.hpp"
#include "two_ranks.hpp"
#include "usage.hpp"

namespace manyworld::bench {
namespace {

constexpr std::chrono::milliseconds sparse_period(5);

void send_sparsely(Payload& payload, Payload::Number last) {
  const Clock::time_point start = Clock::now();
  for (Payload::Number i = 0; i <= last; ++i) {
    std::this_thread::sleep_until(start + i * sparse_period);
    payload.post_send(i);
    payload.wait_send();
  }
}

/// Message 0 synchronises the ranks and is not timed.
double receive_sparsely(Payload& payload, Payload::Number last) {
  const auto receive = [&](Payload::Number number) {
    payload.post_recv();
    payload.wait_recv(number);
  };
  receive(0);
  return percent_of_core([&] {
    for (Payload::Number i = 1; i <= last; ++i) receive(i);
  });
}

void measure_sparse(const Trial& trial) {
  const auto endpoint = trial.contender.connect();
  Payload payload(*endpoint, trial.bytes);
  const auto last = 1 + static_cast<Payload::Number>(trial.duration * 4 / sparse_period);
  exchange();
  if (endpoint->rank() == 0) {
    print_result(receive_sparsely(payload, last));
  } else {
    send_sparsely(payload, last);
  }
  endpoint->finish();
}

}  // namespace

Case sparse_case() {
  return {.name = "sparse",
          .unit = "% of core",
          .sizes = {4},
          .targets = {{.route = "shm", .bytes = 4, .limit = 5},
                      {.route = "tcp", .bytes = 4, .limit = 5}},
          .rounds = slow_rounds,
          .quick_rounds = 1,
          .applies_to = is_manyworld_link_or_baseline,
          .in_child = measure_sparse,
          .duration = Seconds(0.125)};
}

}  // namespace manyworld::bench
