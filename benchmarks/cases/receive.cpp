// The `receive` case: the latency of `recv` and `recv_any`, which allocate, against `recv_into`.
#include <array>
#include <string>
#include <vector>

#include "case.hpp"
#include "helper.hpp"
#include "rally.hpp"
#include "two_ranks.hpp"

namespace manyworld::bench {
namespace {

/// One process's rallies. `recv_any` has a world to itself, since from its first call on an inbox
/// fetches ahead, which could cost `recv_into` a copy.
struct Courts {
  Courts(int rank, const Trial& trial, const std::string& address)
      : by_rank(join_as(rank, manager, trial, "by_rank", address, manager.make_inbox())),
        by_inbox(join_as(rank, manager, trial, "by_inbox", by_rank.address())),
        rallies{Rally(by_rank, {}, trial.bytes), Rally(by_inbox, manager.inbox(), trial.bytes)} {}

  Rally& rally(Receive way) { return rallies[way == Receive::recv_any ? 1 : 0]; }

  WorldManager manager{ManagerOptions{.log_level = LogLevel::error}};
  World by_rank;
  World by_inbox;
  std::array<Rally, 2> rallies;
};

/// Mirrored and short, so that neither a drift nor a jump in the machine's speed favours any way.
std::vector<Receive> receive_turns(const Trial& trial) {
  const int cycles = trial.bytes > 16 * mib ? 4 : 12;
  std::vector<Receive> turns;
  for (int i = 0; i < cycles; ++i) {
    turns.insert(turns.end(), {Receive::recv_into, Receive::recv, Receive::recv_any,
                               Receive::recv_any, Receive::recv, Receive::recv_into});
  }
  return turns;
}

void follow_every_way(const Trial& trial) {
  hear();  // There is only one role.
  Courts courts(1, trial, hear());
  for (const Receive way : receive_turns(trial)) courts.rally(way).follow(way);
  hear();
}

std::vector<double> lead_every_way(const Trial& trial) {
  Courts courts(0, trial, any_local_port);
  Helper follower(trial, "follower");
  follower.tell(courts.by_rank.address());
  await_on_route(courts.by_rank, trial);
  await_on_route(courts.by_inbox, trial);

  std::array<double, 3> means{};
  const std::vector<Receive> turns = receive_turns(trial);
  const double turns_each = static_cast<double>(turns.size()) / means.size();
  for (const Receive way : turns) {
    means.at(static_cast<std::size_t>(way)) +=
        courts.rally(way).lead(way, trial.duration / turns_each) / turns_each;
  }
  const auto [into, recv, any] = means;
  return {into, recv, any, recv / into, any / into};
}

}  // namespace

Case receive_case() {
  return {.name = "receive",
          .sizes = {4 * mib, 64 * mib},
          .rounds = 9,
          .quick_rounds = 1,
          .applies_to = is_manyworld_link,
          .in_child = follow_every_way,
          .figures = {{.name = "recv_into", .unit = "us"},
                      {.name = "recv", .unit = "us"},
                      {.name = "recv_any", .unit = "us"},
                      {.name = "recv_ratio", .unit = "x", .limit = 1.1},
                      {.name = "recv_any_ratio", .unit = "x", .limit = 1.1}},
          .sample_figures = lead_every_way};
}

}  // namespace manyworld::bench
