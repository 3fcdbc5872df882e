// The `all_reduce` case: the time of one sum of float32 values in place, over two ranks or four.
#include <algorithm>
#include <manyworld/tensor.hpp>
#include <stdexcept>

#include "case.hpp"
#include "transfer.hpp"

namespace manyworld::bench {
namespace {

/// Whole numbers, so that their sums are exact, and never zero unless `factor` is.
Tensor summands(std::int64_t count, float factor) {
  Tensor tensor = Tensor::empty({count});
  std::uint32_t state = 0;
  for (float& value : tensor.values<float>()) {
    state = state * 2654435761U + 1;
    value = factor * static_cast<float>(1 + (state >> 16U));
  }
  return tensor;
}

void require_right(bool right) {
  if (!right) throw std::runtime_error("a sum came out wrong");
}

/// Sum 0 synchronises the ranks and is not timed. On the CPU each sum carries its number at both
/// ends. On a GPU the copies for that would cost as much as the sum.
Seconds repeat(const Tensor& tensor, const Endpoint::Sum& sum, float ranks, std::uint32_t count) {
  const bool numbered = tensor.device().type == DeviceType::cpu;
  const std::span<float> values = numbered ? tensor.values<float>() : std::span<float>();
  Clock::time_point start;
  for (std::uint32_t i = 0; i <= count; ++i) {
    if (i == 1) start = Clock::now();
    const auto number = static_cast<float>(i % 1024 + 1);
    if (numbered) values.front() = values.back() = number;
    sum();
    require_right(!numbered ||
                  (values.front() == ranks * number && values.back() == ranks * number));
  }
  return Clock::now() - start;
}

void measure_sums(const Trial& trial) {
  if (trial.bytes % sizeof(float) != 0)
    throw std::runtime_error("the size must be a multiple of 4");
  const auto count = static_cast<std::int64_t>(trial.bytes / sizeof(float));
  const auto endpoint = trial.contender.connect();
  const auto ranks = static_cast<float>(endpoint->ranks());
  const Tensor tensor =
      summands(count, static_cast<float>(endpoint->rank() + 1)).to(endpoint->device());
  const Endpoint::Sum sum =
      endpoint->bind_sum({static_cast<float*>(tensor.data()), static_cast<std::size_t>(count)});

  sum();
  const Tensor found = tensor.to({});
  const Tensor expected = summands(count, ranks * (ranks + 1) / 2);
  require_right(std::ranges::equal(found.values<float>(), expected.values<float>()));

  // Anything but zeros would overflow as it is summed again and again.
  tensor.copy_from(Tensor::zeros({count}));
  const Seconds took = time_per_step(*endpoint, trial.duration, [&](std::uint32_t steps) {
    return repeat(tensor, sum, ranks, steps);
  });
  endpoint->finish();
  if (endpoint->rank() == 0) print_result(took / std::chrono::microseconds(1));
}

}  // namespace

Case all_reduce_case() {
  return {
      .name = "all_reduce",
      .unit = "us",
      .sizes = {4, 16 * mib},
      .targets =
          {{.route = "shm", .bytes = 4, .times_better = 20},
           {.route = "tcp", .bytes = 4, .times_better = 2},
           {.route = "shm", .bytes = 16 * mib, .times_better = 2},
           {.route = "tcp", .bytes = 16 * mib, .times_better = 1},
           {.route = "gloo", .bytes = 16 * mib, .times_better = 1 / 1.1},
           {.route = "nccl", .bytes = 16 * mib, .times_better = 1 / 1.1},
           {.route = "shm", .bytes = 16 * mib, .compared = "mpi", .times_better = 1},
           {.route = "shm", .bytes = 4, .compared = "mpi", .times_better = 1 / 1.5},
           {.route = "shm", .bytes = 4, .compared = "mpi", .times_better = 1 / 2.0, .ranks = 4}},
      .quick_rounds = 3,
      // CUDA IPC and the bare streams have no collectives.
      .applies_to =
          [](const Contender& c) {
            return c.in_every_case && c.route != "cuda_ipc" && c.system != "bare";
          },
      .in_child = measure_sums,
      .rank_counts = {2, 4},
      .can_measure =
          [](const Trial& t) {
            return t.ranks == 2 || t.contender.route == "shm" || t.contender.route == "tcp";
          },
      .only_if_named = [](const Trial& t) { return t.ranks > 2 && t.contender.route == "tcp"; },
      .duration = short_loop};
}

}  // namespace manyworld::bench
