// The `shrink` case: from the SIGKILL of rank 0 to the end of the survivors' next all_reduce.
#include <algorithm>
#include <deque>
#include <stdexcept>

#include "case.hpp"
#include "helper_process.hpp"
#include "two_ranks.hpp"

namespace manyworld::bench {
namespace {

constexpr int ranks_before_shrink = 8;
constexpr double shrink_limit_ms = 50;

/// The steady clock is the same for all processes on a machine.
double milliseconds_since(Clock::time_point origin) {
  return std::chrono::duration<double, std::milli>(Clock::now() - origin).count();
}

void run_shrinking_rank(const Trial& trial) {
  WorldOptions options = options_on_route(trial);
  options.name = "shrink";
  options.size = trial.ranks;
  options.rank = std::stoi(read_word());
  options.address = "127.0.0.1:" + read_word();
  const Clock::time_point origin{Clock::duration(std::stoll(read_word()))};
  WorldManager manager({.log_level = LogLevel::error});
  const World world = manager.join(options);
  if (world.rank() == 0)
    answer({std::stod(world.address().substr(world.address().rfind(':') + 1))});
  world.regroup(setup_limit).wait().value();
  world.barrier().wait().value();
  if (world.rank() == 0) {
    answer();
    read_word();
    return;
  }

  Work<void> pending = world.all_reduce(Tensor::of({1.0F}));
  answer();
  if (const Result<void> result = pending.wait(); result) {
    throw std::runtime_error("the all_reduce succeeded without rank 0");
  }
  const World shrunk = world.shrink({.timeout = setup_limit.timeout}).wait().value();
  const Tensor sum = Tensor::of({1.0F});
  shrunk.all_reduce(sum).wait().value();
  const double finished = milliseconds_since(origin);

  // A rank that went on to exit would slow down those that have not finished.
  shrunk.barrier().wait().value();
  await_on_route(shrunk, trial);
  if (sum.values<float>()[0] != static_cast<float>(trial.ranks - 1)) {
    throw std::runtime_error("the sum is not that of all survivors");
  }
  answer({finished});
  read_word();
}

double time_to_carry_on(const Trial& trial) {
  const Clock::time_point origin = Clock::now();
  std::deque<HelperProcess> ranks;
  int port = 0;
  for (int rank = 0; rank < trial.ranks; ++rank) {
    HelperProcess& started = ranks.emplace_back(trial, std::to_string(rank));
    started.send_words(std::to_string(port) + " " +
                       std::to_string(origin.time_since_epoch().count()));
    if (rank == 0) port = static_cast<int>(started.await_answer().at(0));
  }
  for (HelperProcess& rank : ranks) rank.await_answer();

  const double killed = milliseconds_since(origin);
  ranks.front().kill();
  double last = killed;
  for (auto rank = ranks.begin() + 1; rank != ranks.end(); ++rank) {
    last = std::max(last, rank->await_answer().at(0));
  }
  return last - killed;
}

}  // namespace

Case shrink_case() {
  return {.name = "shrink",
          .unit = "ms",
          .sizes = {sizeof(float)},
          .targets = {{.route = "shm",
                       .bytes = sizeof(float),
                       .limit = shrink_limit_ms,
                       .ranks = ranks_before_shrink},
                      {.route = "tcp",
                       .bytes = sizeof(float),
                       .limit = shrink_limit_ms,
                       .ranks = ranks_before_shrink}},
          .quick_rounds = 1,
          .applies_to = is_manyworld_link,
          .sample = time_to_carry_on,
          .in_child = run_shrinking_rank,
          .rank_counts = {ranks_before_shrink},
          // The survivors must be a majority, and the message is one float.
          .can_measure = [](const Trial& trial) {
            return trial.ranks >= 3 && trial.bytes == sizeof(float);
          }};
}

}  // namespace manyworld::bench
