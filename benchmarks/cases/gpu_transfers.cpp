// The `latency`, `throughput` and `rate` cases of `--gpu`.
#include <vector>

#include "case.hpp"
#include "gpu_payload.hpp"
#include "transfer.hpp"

namespace manyworld::bench {
namespace {

constexpr int gpu_rounds = 9;
constexpr int quick_gpu_rounds = 3;

struct BoundPayload {
  BoundPayload(Endpoint& endpoint, std::size_t bytes)
      : payload(endpoint.device(), bytes), buffer(endpoint.bind(payload.memory())) {}

  GpuPayload payload;
  std::unique_ptr<Buffer> buffer;
};

std::vector<BoundPayload> make_buffers(Endpoint& endpoint, std::size_t bytes, std::size_t count) {
  std::vector<BoundPayload> buffers;
  buffers.reserve(count);
  while (buffers.size() < count) buffers.emplace_back(endpoint, bytes);
  return buffers;
}

// Each rank sends back what it last received, so one payload makes every trip. NCCL runs operations
// in the order of posting, so each receive is posted just after the send that it answers.
// Round trip 0 synchronises the ranks and is not timed.

Seconds gpu_ping(std::vector<BoundPayload>& buffers, std::uint32_t count) {
  Clock::time_point start;
  for (std::uint32_t i = 0; i <= count; ++i) {
    if (i == 1) start = Clock::now();
    Buffer& out = *buffers[i % 2].buffer;
    Buffer& in = *buffers[(i + 1) % 2].buffer;
    out.post_send();
    in.post_recv();
    out.wait_send();
    in.wait_recv();
  }
  return Clock::now() - start;
}

Seconds gpu_pong(std::vector<BoundPayload>& buffers, std::uint32_t count) {
  buffers[0].buffer->post_recv();
  for (std::uint32_t i = 0; i <= count; ++i) {
    Buffer& echo = *buffers[i % 2].buffer;
    echo.wait_recv();
    echo.post_send();
    if (i < count) buffers[(i + 1) % 2].buffer->post_recv();
    echo.wait_send();
  }
  return {};
}

void measure_latency(const Trial& trial) {
  const auto endpoint = trial.contender.connect();
  const bool first = endpoint->rank() == 0;
  std::vector<BoundPayload> buffers = make_buffers(*endpoint, trial.bytes, 2);
  std::uint32_t run = 0;
  const Seconds round_trip = time_per_step(*endpoint, trial.duration, [&](std::uint32_t count) {
    ++run;
    for (const BoundPayload& bound : buffers) bound.payload.clear();
    if (first) buffers[0].payload.fill(run);
    exchange();
    const Seconds took = first ? gpu_ping(buffers, count) : gpu_pong(buffers, count);
    exchange();
    for (const BoundPayload& bound : buffers) bound.payload.check(run);
    return took;
  });
  endpoint->finish();
  if (first) print_result(round_trip / 2 / std::chrono::microseconds(1));
}

/// Keeps one operation in flight in each buffer until `count` have ended.
Seconds stream(std::vector<BoundPayload>& buffers, std::uint32_t count, void (Buffer::*post)(),
               void (Buffer::*wait)()) {
  const Clock::time_point start = Clock::now();
  for (std::size_t i = 0; i < count + buffers.size(); ++i) {
    Buffer& buffer = *buffers[i % buffers.size()].buffer;
    if (i >= buffers.size()) (buffer.*wait)();
    if (i < count) (buffer.*post)();
  }
  return Clock::now() - start;
}

/// Prints the `amount` per message that moves in a second. Rank 0 receives and does the timing, so
/// messages that were only buffered do not count.
void measure_stream(const Trial& trial, std::size_t in_flight, double amount) {
  const auto endpoint = trial.contender.connect();
  const bool receives = endpoint->rank() == 0;
  std::vector<BoundPayload> buffers = make_buffers(*endpoint, trial.bytes, in_flight);
  for (std::uint32_t i = 0; !receives && i < in_flight; ++i) buffers[i].payload.fill(i);

  const Seconds per_window = time_per_step(*endpoint, trial.duration, [&](std::uint32_t windows) {
    const auto count = static_cast<std::uint32_t>(windows * in_flight);
    for (std::uint32_t i = 0; receives && i < in_flight; ++i) buffers[i].payload.clear();
    exchange();
    const Seconds took = receives ? stream(buffers, count, &Buffer::post_recv, &Buffer::wait_recv)
                                  : stream(buffers, count, &Buffer::post_send, &Buffer::wait_send);
    for (std::uint32_t i = 0; receives && i < in_flight; ++i) buffers[i].payload.check(i);
    return took;
  });
  endpoint->finish();
  if (receives) print_result(amount * static_cast<double>(in_flight) / per_window.count());
}

}  // namespace

Case gpu_latency_case() {
  return {.name = "latency",
          .unit = "us",
          .sizes = {4, 64 * kib, 4 * mib, 64 * mib},
          .targets = {{.route = "cuda_ipc", .bytes = 4 * mib, .limit = 300},
                      {.route = "cuda_ipc", .bytes = 64 * mib, .limit = 400}},
          .rounds = gpu_rounds,
          .quick_rounds = quick_gpu_rounds,
          .in_child = measure_latency};
}

Case gpu_throughput_case() {
  return {.name = "throughput",
          .unit = "MB/s",
          .higher_is_better = true,
          .sizes = {4 * mib, 64 * mib},
          .targets = {{.route = "nccl", .bytes = 4 * mib, .times_better = 0.95},
                      {.route = "nccl", .bytes = 64 * mib, .times_better = 0.95}},
          .rounds = gpu_rounds,
          .quick_rounds = quick_gpu_rounds,
          .in_child = [](const Trial& trial) {
            measure_stream(trial, 8, static_cast<double>(trial.bytes) / 1e6);
          }};
}

Case gpu_rate_case() {
  return {.name = "rate",
          .unit = "messages/s",
          .higher_is_better = true,
          .sizes = {64},
          .rounds = gpu_rounds,
          .quick_rounds = quick_gpu_rounds,
          .in_child = [](const Trial& trial) { measure_stream(trial, 64, 1); }};
}

}  // namespace manyworld::bench
