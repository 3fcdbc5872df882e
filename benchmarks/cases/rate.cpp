// The `rate` case: small messages per second, one way, in batches of 64 sends.
#include <vector>

#include "case.hpp"
#include "transfer.hpp"

namespace manyworld::bench {
namespace {

constexpr std::uint32_t batch_size = 64;

/// The clock runs from the receiver's message that it is ready to its acknowledgement of
/// everything, so messages that were only buffered do not count.
Seconds send_batches(std::vector<Payload>& batch, Payload& ack, std::uint32_t count) {
  ack.post_recv();
  ack.wait_recv(0);
  ack.post_recv();
  const Clock::time_point start = Clock::now();
  Payload::Number number = 0;
  for (std::uint32_t i = 0; i < count; ++i) {
    for (Payload& payload : batch) payload.post_send(++number);
    for (Payload& payload : batch) payload.wait_send();
  }
  ack.wait_recv(number);
  return Clock::now() - start;
}

/// Keeps a batch of receives posted throughout.
Seconds receive_batches(std::vector<Payload>& batch, Payload& ack, std::uint32_t count) {
  for (Payload& payload : batch) {
    payload.clear();
    payload.post_recv();
  }
  ack.post_send(0);
  ack.wait_send();
  Payload::Number number = 0;
  for (std::uint32_t i = 1; i <= count; ++i) {
    for (Payload& payload : batch) {
      payload.wait_recv(++number);
      if (i < count) payload.post_recv();
    }
  }
  ack.post_send(number);
  ack.wait_send();
  for (const Payload& payload : batch) payload.check_pattern();
  return {};
}

void measure_rate(const Trial& trial) {
  const auto endpoint = trial.contender.connect();
  std::vector<Payload> batch;
  batch.reserve(batch_size);
  while (batch.size() < batch_size) batch.emplace_back(*endpoint, trial.bytes);
  Payload ack(*endpoint, Payload::min_bytes);
  const auto play = endpoint->rank() == 0 ? send_batches : receive_batches;
  const Seconds per_batch = time_per_step(
      *endpoint, trial.duration, [&](std::uint32_t count) { return play(batch, ack, count); });
  endpoint->finish();
  if (endpoint->rank() == 0) print_result(batch_size / per_batch.count());
}

}  // namespace

Case rate_case() {
  return {.name = "rate",
          .unit = "messages/s",
          .higher_is_better = true,
          .sizes = {64},
          .targets = {{.route = "shm", .bytes = 64, .times_better = 20},
                      {.route = "tcp", .bytes = 64, .times_better = 2},
                      {.route = "shm", .bytes = 64, .compared = "mpi", .times_better = 0.5},
                      {.route = "tcp", .bytes = 64, .compared = "mpi", .times_better = 2}},
          .quick_rounds = 3,
          .in_child = measure_rate,
          .duration = short_loop};
}

}  // namespace manyworld::bench
