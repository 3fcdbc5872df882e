// The `behind_bulk` case: a message's time over 100 Mbit/s, behind a huge one of another tag.
#include <algorithm>
#include <string>
#include <vector>

#include "case.hpp"
#include "chaos/slow_link.hpp"
#include "helper_process.hpp"
#include "two_ranks.hpp"

namespace manyworld::bench {
namespace {

constexpr double slow_megabits_per_second = 100;
constexpr std::size_t bulk_bytes = 256 * mib;
constexpr Tag bulk_tag = 1;
constexpr Tag question_tag = 2;

/// Once both ranks are there.
World join_across(int rank, WorldManager& manager, const Trial& trial) {
  World world = join_as(rank, manager, trial, "behind", tools::SlowLink::address(0));
  await_on_route(world, trial);
  return world;
}

ManagerOptions with_token() { return {.log_level = LogLevel::off, .token = "benchmark"}; }

/// Answers each question with an empty message, until it is killed.
void run_answerer(const Trial& trial) {
  WorldManager manager(with_token());
  const World world = join_across(0, manager, trial);
  const Work<Message> bulk = world.recv(1, {.tag = bulk_tag});
  while (world.recv(1, {.tag = question_tag}).wait()) world.send({}, 1).detach();
}

void run_asker(const Trial& trial) {
  WorldManager manager(with_token());
  const World world = join_across(1, manager, trial);
  const Tensor question = filled_tensor(trial.bytes);
  const auto ask = [&] {
    const Clock::time_point start = Clock::now();
    world.send(question, 0, {.tag = question_tag}).wait().value();
    world.recv(0).wait().value();
    return Seconds(Clock::now() - start) / std::chrono::milliseconds(1);
  };
  ask();
  const double alone = ask();

  const Work<void> bulk =
      world.send(Tensor::empty({std::int64_t{bulk_bytes}}, uint8), 0, {.tag = bulk_tag});
  // The queues have this long to fill.
  (void)bulk.wait_for(std::chrono::duration_cast<Duration>(2 * trial.duration));
  double slowest = 0;
  const Clock::time_point start = Clock::now();
  do {
    slowest = std::max(slowest, ask());
  } while (Clock::now() - start < trial.duration);
  answer({alone, slowest});
  read_word();
}

void run_behind_role(const Trial& trial) {
  read_word() == "asker" ? run_asker(trial) : run_answerer(trial);
}

std::vector<double> sample_behind_bulk(const Trial& trial) {
  const tools::SlowLink link(
      {.round_trip = trial.round_trip, .megabits_per_second = slow_megabits_per_second},
      trial.link_congestion_control);
  const auto start_on = [&](int host, const std::string& role) {
    const auto visit = link.visit(host);
    return HelperProcess(trial, role);
  };
  const HelperProcess answerer = start_on(0, "answerer");
  return start_on(1, "asker").await_answer();
}

}  // namespace

Case behind_bulk_case() {
  using namespace std::chrono_literals;
  return {
      .name = "behind_bulk",
      .sizes = {128 * kib},
      .rounds = slow_rounds,
      .quick_rounds = 1,
      .applies_to =
          [](const Contender& c) { return c.system == "manyworld" && c.route == link_route; },
      .in_child = run_behind_role,
      .figures = {{.name = "alone", .unit = "ms"}, {.name = "behind", .unit = "ms", .limit = 200}},
      .sample_figures = sample_behind_bulk,
      .round_trips = {1ms, 20ms}};
}

}  // namespace manyworld::bench
