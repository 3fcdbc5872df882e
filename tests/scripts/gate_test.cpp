// Scripts of an opening that crosses a loss, played to the Gates of three ranks.
#include "collective/gate.hpp"

#include <gtest/gtest.h>

#include <utility>

namespace manyworld::detail {
namespace {

/// Notes wait on their links until the script delivers them.
class GateScript : public testing::Test {
 protected:
  GateScript() {
    connect(0, 1);
    connect(0, 2);
    connect(1, 2);
  }

  void connect(int one, int other) {
    gates[one].on_joined(other, other + 1, sent[one]);
    gates[other].on_joined(one, one + 1, sent[other]);
  }
  /// What is on the link is lost, and the same two processes connect again.
  void reconnect(int one, int other) {
    for (const auto& [from, to] : {std::pair(one, other), std::pair(other, one)}) {
      gates[from].on_parted(to, {Errc::peer_lost, to}, sent[from]);
      std::erase_if(sent[from], [to = to](const auto& action) { return action.to_rank == to; });
    }
    connect(one, other);
  }
  void deliver(int from, int to) {
    for (const Gate::Action& action : std::exchange(sent[from], {})) {
      if (action.to_rank != to) {
        sent[from].push_back(action);
      } else {
        EXPECT_TRUE(gates[to].on_note(from, action.note, sent[to]));
      }
    }
  }
  void regroup(std::initializer_list<int> ranks) {
    for (const int rank : ranks) gates[rank].regroup(sent[rank]);
  }
  void deliver_to_and_from_host() {
    for (const int rank : {1, 2}) deliver(rank, 0);
    for (const int rank : {1, 2}) deliver(0, rank);
  }
  /// The host opens an epoch, and rank 1 does not hear of it yet.
  void open_for_all_but_rank_one() {
    regroup({0, 1, 2});
    for (const int rank : {1, 2}) deliver(rank, 0);
    deliver(0, 2);
    ASSERT_EQ(gates[2].state(), Gate::State::open);
  }

  std::array<Gate, 3> gates{Gate(0, 3, 1), Gate(1, 3, 2), Gate(2, 3, 3)};
  std::array<Gate::Actions, 3> sent;
};

// Rank 1 would otherwise wait for ever for what rank 2 sent over the old session.
TEST_F(GateScript, AnEpochThatOpenedBeforeALossIsOverThoughTheSameProcessIsBack) {
  open_for_all_but_rank_one();
  reconnect(1, 2);
  deliver(0, 1);
  EXPECT_EQ(gates[1].state(), Gate::State::broken);
  EXPECT_EQ(gates[1].cause().rank, 2);
}

TEST_F(GateScript, ThatAlsoHoldsIfTheLossCameBetweenACancelAndTheNextRegroup) {
  open_for_all_but_rank_one();
  gates[1].stop({Errc::cancelled, 1}, sent[1]);
  reconnect(1, 2);
  regroup({1});
  deliver(0, 1);
  EXPECT_EQ(gates[1].state(), Gate::State::broken);
  EXPECT_EQ(gates[1].cause().rank, 2);
}

TEST_F(GateScript, ARegroupWaitsThroughALossThatTheHostHearsOfInTime) {
  regroup({1, 2});
  reconnect(1, 2);
  deliver_to_and_from_host();
  regroup({0});
  deliver_to_and_from_host();
  for (const Gate& gate : gates) EXPECT_EQ(gate.state(), Gate::State::open);
}

}  // namespace
}  // namespace manyworld::detail
