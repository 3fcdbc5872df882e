// The `receive` case: the latency of `recv` and `recv_any`, which allocate, against `recv_into`.
#include <array>
#include <string>
#include <vector>

#include "case.hpp"
#include "helper_process.hpp"
#include "ping_pong.hpp"
#include "two_ranks.hpp"

namespace manyworld::bench {
namespace {

/// One process's two worlds. `recv_any` has a world to itself, since from its first call on an
/// inbox fetches ahead, which could cost `recv_into` a copy.
struct PingPongWorlds {
  PingPongWorlds(int rank, const Trial& trial, const std::string& address)
      : by_rank(join_as(rank, manager, trial, "by_rank", address, manager.make_inbox())),
        by_inbox(join_as(rank, manager, trial, "by_inbox", by_rank.address())),
        ping_pongs{PingPong(by_rank, {}, trial.bytes),
                   PingPong(by_inbox, manager.inbox(), trial.bytes)} {}

  PingPong& ping_pong(ReceiveCall call) {
    return ping_pongs[call == ReceiveCall::recv_any ? 1 : 0];
  }

  WorldManager manager{ManagerOptions{.log_level = LogLevel::error}};
  World by_rank;
  World by_inbox;
  std::array<PingPong, 2> ping_pongs;
};

/// The calls take short turns, forwards and then backwards, so that neither a drift nor a jump in
/// the machine's speed favours one.
std::vector<ReceiveCall> receive_turns(const Trial& trial) {
  const int cycles = trial.bytes > 16 * mib ? 1 : 4;
  std::vector<ReceiveCall> turns;
  for (int i = 0; i < cycles; ++i) {
    turns.insert(turns.end(), {ReceiveCall::recv_into, ReceiveCall::recv, ReceiveCall::recv_any,
                               ReceiveCall::recv_any, ReceiveCall::recv, ReceiveCall::recv_into});
  }
  return turns;
}

void follow_with_each_call(const Trial& trial) {
  read_word();  // There is only one role.
  PingPongWorlds worlds(1, trial, read_word());
  for (const ReceiveCall call : receive_turns(trial)) worlds.ping_pong(call).follow(call);
  read_word();
}

std::vector<double> lead_with_each_call(const Trial& trial) {
  PingPongWorlds worlds(0, trial, any_local_port);
  HelperProcess follower(trial, "follower");
  follower.send_words(worlds.by_rank.address());
  await_on_route(worlds.by_rank, trial);
  await_on_route(worlds.by_inbox, trial);

  std::array<double, 3> means{};
  const std::vector<ReceiveCall> turns = receive_turns(trial);
  const double turns_each = static_cast<double>(turns.size()) / means.size();
  for (const ReceiveCall call : turns) {
    means.at(static_cast<std::size_t>(call)) +=
        worlds.ping_pong(call).lead(call, trial.duration / turns_each) / turns_each;
  }
  const auto [into, recv, any] = means;
  return {into, recv, any, recv / into, any / into};
}

}  // namespace

Case receive_case() {
  return {
      .name = "receive",
      .sizes = {4, 64 * kib, 4 * mib, 64 * mib},
      .quick_rounds = 1,
      .applies_to = is_manyworld_link,
      .in_child = follow_with_each_call,
      .figures = {{.name = "recv_into", .unit = "us"},
                  {.name = "recv", .unit = "us"},
                  {.name = "recv_any", .unit = "us"},
                  {.name = "recv_ratio", .unit = "x", .limit = 1.1, .limit_from_bytes = mib},
                  {.name = "recv_any_ratio", .unit = "x", .limit = 1.1, .limit_from_bytes = mib}},
      .sample_figures = lead_with_each_call,
      .duration = short_loop};
}

}  // namespace manyworld::bench
