// Members that are killed and restarted, and how the survivors learn of it.
#include <optional>

#include "chaos/suite.hpp"

namespace manyworld::test {
namespace {

using enum EventKind;

/// Kills rank 1 and starts its replacement, without handing the loss to any operation.
DrivenProcess replace(DrivenProcess& victim, const WorldOptions& options, const World& host) {
  victim.kill();
  return start_process(options, 1, host);
}

TEST_P(Chaos, LosingAMemberFailsOnlyTheOperationsWithIt) {
  const WorldOptions shared = options(3);
  const World host = join(shared, 0);
  const World last = join(shared, 2);
  DrivenProcess victim = start_process(shared, 1, host);
  const Peer peer = await_peer(last, 1);
  Work<void> send = last.send(numbered(1, large), 1);
  Work<Message> receive = host.recv(1);
  Work<Message> between_survivors = host.recv(2);
  victim.kill();

  const Error error = failure(send);
  EXPECT_TRUE(is(error, Errc::peer_lost, last, 1));
  EXPECT_EQ(error.peer, peer);
  EXPECT_TRUE(contains(error.message(), "\"test\": rank 1"));
  EXPECT_TRUE(is(failure(receive), Errc::peer_lost, host, 1));
  finish(last.send(numbered(2), 0));
  EXPECT_EQ(number_in(between_survivors), 2);
  talk(host, last);

  const PeerStatus status = status_of(host, 1);
  EXPECT_FALSE(status.connected || status.reason.empty() || host.status().epoch);
  EXPECT_EQ(status.pid, victim.pid());
  EXPECT_EQ(status.counters.losses, 1U);
}

TEST_P(Chaos, ADeadMemberDoesNotCountTowardsForming) {
  const WorldOptions shared = options(3);
  const World host = join(shared, 0);
  DrivenProcess victim(shared, 1);
  const Peer peer = await_peer(host, 1);
  victim.kill();
  await_end(peer);
  const World last = join(shared, 2);
  talk(host, last);

  for (const World& world : {host, last}) {
    EXPECT_TRUE(is(failure(world.wait_ready({.timeout = moment})), Errc::timeout));
    EXPECT_EQ(owner(world).count(formed), 0U);
  }
  DrivenProcess replacement = start_process(shared, 1, last);
  for (const World& world : {host, last}) owner(world).await(formed);
  talk(last, replacement, 1);
}

TEST_P(Chaos, AnyRankCanBeRestartedWhileTheOthersKeepTheirSession) {
  for (const int rank : {0, 1, 2}) {
    SCOPED_TRACE("restarting rank " + std::to_string(rank));
    const WorldOptions shared = options(3);
    const World one = join(shared, (rank + 1) % 3);
    const World other = join(shared, (rank + 2) % 3);
    DrivenProcess victim = start_process(shared, rank, one);
    for (const World& world : {one, other}) finish(world.wait_ready());
    until([&] { return one.status().epoch.has_value(); });
    const std::optional<Epoch> first_epoch = one.status().epoch;
    const Peer between_survivors = one.peer(other.rank());

    // It is both the producer and the consumer of large tensors, before and after.
    talk(one, victim, rank);
    victim.kill();
    for (const World& world : {one, other}) {
      EXPECT_TRUE(is(failure(world.recv(rank)), Errc::peer_lost, world, rank));
    }
    talk(one, other);

    DrivenProcess replacement(shared, rank);
    for (const World& world : {one, other}) {
      finish(world.wait_ready());
      talk(world, replacement, rank);
      EXPECT_EQ(owner(world).await(peer_lost).peer.pid(), victim.pid());
    }
    EXPECT_TRUE(between_survivors.connected());
    until([&] { return one.status().epoch && one.status().epoch == other.status().epoch; });
    EXPECT_NE(one.status().epoch, first_epoch);
  }
}

TEST_P(Chaos, ARestartedHostsPartialRosterEndsNoSession) {
  const WorldOptions shared = options(3);
  const World first = join(shared, 1);
  DrivenProcess second(shared, 2);
  DrivenProcess host = start_process(shared, 0, first);
  second.wait_ready();
  const Peer peer = await_peer(first, 2);

  second.freeze();
  host.kill();
  const World successor = join(shared, 0);
  EXPECT_TRUE(is(failure(first.recv(0)), Errc::peer_lost));
  await_peer(first, 0);
  talk(successor, first);
  EXPECT_FALSE(first.status().epoch);

  second.thaw();
  finish(successor.wait_ready());
  talk(first, second, 2);
  EXPECT_TRUE(peer.connected());
}

TEST_P(Chaos, AnotherIncarnationInTheRosterEndsTheOldSession) {
  const WorldOptions shared = options(3);
  const World host = join(shared, 0);
  const World last = join(shared, 2);
  DrivenProcess frozen = start_process(shared, 1, host);
  const Peer old_peer = await_peer(last, 1);
  frozen.freeze();
  host.evict(1).value();

  const World replacement = join(shared, 1);
  await_peer(last, 1, old_peer);
  EXPECT_EQ(failure(last.recv(1)).peer, old_peer);
  talk(last, replacement);
}

TEST_P(Chaos, OperationsByRankFailAtOnceUntilTheRankIsBack) {
  const WorldOptions shared = options();
  const World host = join(shared, 0);
  DrivenProcess victim = start_process(shared, 1, host);
  victim.kill();
  owner(host).await(peer_lost);
  for (int i = 0; i < 3; ++i) {
    EXPECT_TRUE(is(failure(host.recv(1)), Errc::peer_lost, host, 1));
    EXPECT_TRUE(is(failure(host.send(numbered(1), 1)), Errc::peer_lost, host, 1));
  }
  DrivenProcess replacement = start_process(shared, 1, host);
  talk(host, replacement, 1);
}

TEST_P(Chaos, AnUnseenLossFailsTheNextOperationOnce) {
  const std::vector<std::function<Error(const World&)>> operations{
      [](const World& host) { return failure(host.send(numbered(-1), 1)); },
      [](const World& host) { return failure(host.recv(1)); },
      [](const World& host) { return failure(host.recv_into(blank(small), 1)); },
      [this](const World& host) { return failure(owner(host).manager().recv_any()); }};
  for (const auto& operation : operations) {
    const WorldOptions shared = options();
    const World host = join(shared, 0);
    DrivenProcess member = start_process(shared, 1, host);
    const Peer old_peer = host.peer(1);
    member = replace(member, shared, host);
    const Error error = operation(host);
    EXPECT_TRUE(is(error, Errc::peer_lost, host, 1));
    EXPECT_EQ(error.peer, old_peer);
    talk(host, member, 1);
  }
}

TEST_P(Chaos, ALossThatWasDroppedUntakenIsStillReported) {
  const WorldOptions shared = options();
  const World host = join(shared, 0);
  DrivenProcess member = start_process(shared, 1, host);
  {
    const Work<Message> pending = host.recv(1);
    member.kill();
    ASSERT_TRUE(pending.wait_for(patience));
    host.recv(1).detach();
    host.send(numbered(-1), 1).detach();
  }
  member = start_process(shared, 1, host);
  EXPECT_TRUE(is(failure(host.send(numbered(-1), 1)), Errc::peer_lost, host, 1));
  talk(host, member, 1);
}

TEST_P(Chaos, WholeMessagesComeBeforeTheLossAndTheReplacementsAfterIt) {
  for (const bool by_inbox : {false, true}) {
    const WorldOptions shared = inline_options();
    const World host = join(shared, 0);
    const auto next = [&] { return by_inbox ? owner(host).manager().recv_any() : host.recv(1); };
    DrivenProcess member = start_process(shared, 1, host);
    const Peer old_peer = host.peer(1);
    constexpr int count = 20;
    for (int i = 0; i < count; ++i) member.send(0, i);
    await_queued(host, 1, count);
    member = replace(member, shared, host);
    member.send(0, count);

    for (int i = 0; i < count; ++i) {
      const Message message = finish(next());
      EXPECT_EQ(number_in(message), i);
      EXPECT_EQ(message.from, old_peer);
    }
    EXPECT_EQ(failure(next()).peer, old_peer);
    EXPECT_EQ(number_in(next()), count);
  }
}

TEST_P(Chaos, AnActiveInboxReportsEachLossOnceEvenIfAnOperationDid) {
  const WorldOptions shared = options();
  const World host = join(shared, 0);
  WorldManager& manager = owner(host).manager();
  DrivenProcess member = start_process(shared, 1, host);
  EXPECT_TRUE(is(failure(manager.recv_any({.timeout = 0s})), Errc::timeout));
  member.kill();
  EXPECT_TRUE(is(failure(host.recv(1)), Errc::peer_lost));

  ASSERT_TRUE(manager.recv_any().wait_for(
      patience));  // The Work is dropped unread, so the loss is still unreported.
  EXPECT_TRUE(is(failure(manager.recv_any()), Errc::peer_lost, host, 1));
  EXPECT_TRUE(is(failure(manager.recv_any({.timeout = moment})), Errc::timeout));
}

TEST_P(Chaos, AReplyThroughAnOldPeerNeverReachesTheReplacement) {
  const WorldOptions shared = inline_options();
  const World host = join(shared, 0);
  DrivenProcess member = start_process(shared, 1, host);
  member.send(0, 1);
  member.send(0, 2);
  const Message request = finish(host.recv(1));
  member = replace(member, shared, host);

  EXPECT_FALSE(request.from.connected());
  EXPECT_NE(request.from.incarnation(), host.peer(1).incarnation());
  request.from.send(numbered(-1)).detach();
  EXPECT_EQ(number_in(request.from.recv()), 2);
  for (int i = 0; i < 2; ++i) {
    EXPECT_TRUE(is(failure(request.from.recv()), Errc::peer_lost, host, 1));
    EXPECT_EQ(failure(request.from.send(numbered(-1))).peer, request.from);
  }
  finish(host.peer(1).send(numbered(3)));
  EXPECT_EQ(member.receive(0), 3);
}

TEST_P(Chaos, OnceTheReplacementIsReachedLeftoversBelongToTheOldPeerAlone) {
  const WorldOptions shared = inline_options();
  const World host = join(shared, 0);
  DrivenProcess member = start_process(shared, 1, host);
  const Peer old_peer = host.peer(1);
  member.send(0, 100);  // The reply to an old request.
  member = replace(member, shared, host);

  EXPECT_TRUE(is(failure(host.send(numbered(1), 1)), Errc::peer_lost));
  finish(host.send(numbered(1), 1));
  Work<Message> reply = host.recv(1);
  EXPECT_EQ(member.receive(0), 1);
  member.send(0, 101);
  EXPECT_EQ(number_in(reply), 101);
  EXPECT_EQ(number_in(old_peer.recv()), 100);
}

TEST_P(Chaos, LossesWithNoMessageBetweenThemMerge) {
  const WorldOptions shared = inline_options();
  const World host = join(shared, 0);
  DrivenProcess member = start_process(shared, 1, host);
  for (const int number : {1, 2}) {
    member.send(0, number);
    for (int i = 0; i < 3; ++i) member = replace(member, shared, host);
  }
  member.send(0, 3);

  for (const int number : {1, 2}) {
    EXPECT_EQ(number_in(host.recv(1)), number);
    EXPECT_TRUE(is(failure(host.recv(1)), Errc::peer_lost));
  }
  EXPECT_EQ(number_in(host.recv(1)), 3);
  EXPECT_EQ(status_of(host, 1).counters.losses, 6U);
}

TEST_P(Chaos, LeftoversOfACrashLoopCountAgainstTheWindow) {
  WorldOptions shared = inline_options();
  shared.window = 16 * kib;
  const World host = join(shared, 0);
  constexpr int each = 12;
  DrivenProcess member = start_process(shared, 1, host);
  for (int life = 0; life < 8; ++life) {
    for (int i = 0; i < each; ++i) member.post(0, i, kib);
    member = replace(member, shared, host);
  }
  EXPECT_GT(status_of(host, 1).queued_bytes, shared.window / 2);
  EXPECT_LE(status_of(host, 1).queued_bytes, shared.window + 2 * kib);

  // Receiving the dead members' messages frees the window for the one that is alive.
  member.post(0, each, kib);
  for (int number = -1; number != each;) {
    Work<Message> receive = host.recv(1);
    const Result<Message> result = outcome(receive);
    const int expected = number + 1;
    number = result ? number_in(*result) : -1;
    EXPECT_TRUE(!result || number == expected || number == each) << number;
  }
  for (int i = 0; i < 8; ++i) member.send(0, i, kib);
}

TEST_P(Chaos, ASmallMessageDoesNotOvertakeALargeOneThatIsLost) {
  const WorldOptions shared = inline_options();
  const World host = join(shared, 0);
  DrivenProcess member = start_process(shared, 1, host);
  const Peer peer = host.peer(1);
  member.send(0, 1);
  member.post(0, 2, large);
  member.post(0, 3);
  await_queued(host, 1, 3);
  member.kill();
  await_end(peer);

  EXPECT_EQ(number_in(host.recv(1)), 1);
  EXPECT_TRUE(is(failure(host.recv(1)), Errc::peer_lost));
  EXPECT_TRUE(is(failure(peer.recv()), Errc::peer_lost));
  EXPECT_TRUE(is(failure(owner(host).manager().recv_any()), Errc::peer_lost));
}

TEST_P(Chaos, WhatWasWrittenBeforeACrashIsReadBeforeTheEndIsReported) {
  // The reader is frozen, so it wakes to find the messages and the closed socket together.
  const WorldOptions shared = inline_options();
  DrivenProcess reader(shared, 0);
  DrivenProcess writer(shared, 1);
  writer.send(0, -1);
  EXPECT_EQ(reader.receive(1), -1);
  reader.freeze();
  constexpr int count = 100;
  for (int i = 0; i < count; ++i) writer.send(0, i);
  writer.kill();
  reader.thaw();

  for (int i = 0; i < count; ++i) ASSERT_EQ(reader.receive(1), i);
  EXPECT_TRUE(is(reader.ask("receive", 1).error(), Errc::peer_lost));
}

TEST_P(Chaos, AWaitingRivalTakesTheRankWhenTheIncumbentDies) {
  const WorldOptions shared = options();
  const World host = join(shared, 0);
  DrivenProcess incumbent = start_process(shared, 1, host);
  const std::vector<World> rivals{join(shared, 1), join(shared, 1)};
  for (const World& rival : rivals) await_reason(rival, "rank_taken");
  talk(host, incumbent, 1);

  const Peer old_peer = host.peer(1);
  incumbent.kill();
  EXPECT_EQ(failure(host.recv(1)).peer, old_peer);
  until([&] { return rivals[0].status().ready || rivals[1].status().ready; });
  const bool first_won = rivals[0].status().ready;
  await_peer(host, 1);
  talk(host, rivals[first_won ? 0 : 1]);
  const World& loser = rivals[first_won ? 1 : 0];
  await_reason(loser, "rank_taken");
  EXPECT_FALSE(loser.status().closed);
}

TEST_P(Chaos, AnAcceptedWorldClosesAfterACrashAndIsAcceptedAgain) {
  TestManager& leader = start();
  const WorldOptions shared = options(2, "replica/1");
  leader.manager().accept({"replica/*", 2, shared.address, shared});
  for (const std::size_t life : {1U, 2U}) {
    DrivenProcess replica(shared, 1);
    replica.post(0, 1, large);
    EXPECT_EQ(number_in(leader.manager().recv_any()), 1);
    replica.kill();
    const Error error = failure(leader.manager().recv_any());
    EXPECT_TRUE(is(error, Errc::peer_lost, leader.await(closed, life).world, 1));
  }
}

}  // namespace
}  // namespace manyworld::test
