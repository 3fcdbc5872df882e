// Joining, accepting by pattern, and what status() says meanwhile.
#include <unistd.h>

#include <algorithm>
#include <set>
#include <tuple>

#include "conformance/suite.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

/// Every rank sends its own number to every other, all at once.
void talk_all_to_all(const std::vector<World>& ranks) {
  std::vector<Work<void>> sends;
  for (const World& from : ranks) {
    for (const World& to : ranks) {
      if (to != from) sends.push_back(from.send(numbered(from.rank()), to.rank()));
    }
  }
  for (const World& to : ranks) {
    for (const World& from : ranks) {
      if (to == from) continue;
      EXPECT_EQ(number_in(to.recv(from.rank())), from.rank());
    }
  }
  finish(sends);
}

AcceptOptions accepting(std::string pattern, const WorldOptions& options) {
  return {std::move(pattern), options.size, options.address, options};
}

WorldOptions named(WorldOptions options, std::string name) {
  options.name = std::move(name);
  return options;
}

TEST_P(Conformance, MembersStartInAnyOrder) {
  std::vector order{0, 1, 2};
  do {
    const WorldOptions shared = options(3);
    std::vector<World> ranks;
    ranks.reserve(order.size());
    for (const int rank : order) {
      ranks.push_back(join(shared, rank));
      if (ranks.size() == 1 && rank != 0) await_reason(ranks.front(), "refused");
    }
    for (const World& world : ranks) finish(world.wait_ready());
    talk_all_to_all(ranks);
  } while (std::ranges::next_permutation(order).found);
}

TEST_P(Conformance, AWorldOfOneFormsAtOnceWithoutAnAddress) {
  WorldOptions alone = options(1);
  alone.address.clear();
  const World world = join(alone, 0);
  EXPECT_TRUE(world.status().ready);
  finish(world.wait_ready({.timeout = 0s}));
  EXPECT_EQ(owner(world).await(EventKind::formed).world, world);
  EXPECT_TRUE(owner(world).manager().status().listeners.empty());
  EXPECT_TRUE(is(failure(world.send(numbered(1), 0)), Errc::invalid_argument));
  finish(world.leave());
}

TEST_P(Conformance, ThirtyTwoRanksAllReachEachOther) {
  // Both ends of all 496 sessions are in this process.
  const DescriptorLimit raised(16384);
  if (raised.value() < 8192) GTEST_SKIP() << "the limit on descriptors is too low";
  const std::vector<World> ranks = form(options(32));
  talk_all_to_all(ranks);
  for (const World& world : ranks) {
    for (const PeerStatus& peer : world.status().peers) EXPECT_EQ(peer.counters.sessions, 1U);
  }
  std::vector<Work<void>> leaves;
  leaves.reserve(ranks.size());
  for (const World& world : ranks) leaves.push_back(world.leave({.timeout = patience}));
  finish(leaves);
}

TEST_P(Conformance, MembersTalkBeforeTheWorldIsWhole) {
  const WorldOptions shared = options(5);
  const World host = join(shared, 0);
  const World first = join(shared, 1);
  const World third = join(shared, 3);
  talk(first, third);
  talk(host, third);
  talk(host, first);

  const Error error = failure(host.wait_ready({.timeout = 1ms}));
  EXPECT_TRUE(is(error, Errc::timeout));
  EXPECT_TRUE(contains(error.cause, "2"));
  EXPECT_TRUE(contains(error.cause, "4"));
  Work<void> cancelled = first.wait_ready();
  cancelled.cancel();
  EXPECT_TRUE(is(failure(cancelled), Errc::cancelled));
  EXPECT_EQ(owner(host).count(EventKind::formed), 0U);
}

TEST_P(Conformance, WorldsShareOnePortOrUseSeveral) {
  TestManager& leader = start();
  TestManager& worker = start();
  const WorldOptions one_port = options();
  const std::vector<WorldOptions> all{named(one_port, "a"), named(one_port, "b"), options(2, "c")};
  std::vector<std::pair<World, World>> pairs;
  pairs.reserve(all.size());
  for (const WorldOptions& each : all)
    pairs.emplace_back(leader.join(each, 0), worker.join(each, 1));
  int number = 0;
  for (const auto& [host, member] : pairs) member.send(numbered(number++), 0).detach();
  number = 0;
  for (const auto& [host, member] : pairs) EXPECT_EQ(number_in(host.recv(1)), number++);

  const ManagerStatus status = leader.manager().status();
  EXPECT_EQ(std::set(status.listeners.begin(), status.listeners.end()),
            (std::set{one_port.address, all[2].address}));
  ASSERT_EQ(status.worlds.size(), 3U);
  EXPECT_EQ(status.worlds[1].name, "b");

  // The port stays open for as long as any of its worlds does.
  finish(pairs[0].first.leave());
  finish(pairs[1].second.leave());
  EXPECT_TRUE(is(failure(pairs[1].first.recv(1)), Errc::peer_left));
  const World newcomer = join(all[1], 1);
  finish(pairs[1].first.wait_ready());
  await_peer(pairs[1].first, 1);
  talk(pairs[1].first, newcomer);
}

TEST_P(Conformance, AManagerHoldsDifferentRanksInDifferentWorlds) {
  std::vector<TestManager*> stages{&start(), &start(), &start()};
  std::vector<std::pair<World, World>> ring;
  for (std::size_t i = 0; i < stages.size(); ++i) {
    const WorldOptions edge = options(2, "edge" + std::to_string(i));
    ring.emplace_back(stages[i]->join(edge, 0), stages[(i + 1) % stages.size()]->join(edge, 1));
  }
  for (const auto& [upstream, downstream] : ring) talk(upstream, downstream);
}

TEST_P(Conformance, StatusDescribesTheWorldAndItsPeers) {
  const WorldOptions shared = options(3);
  const World host = join(shared, 0);
  const World member = join(shared, 1);
  const Peer peer = await_peer(host, 1);

  WorldStatus status = host.status();
  EXPECT_EQ(std::tie(status.name, status.size, status.address, status.backend),
            std::tie(shared.name, shared.size, shared.address, shared.backend));
  EXPECT_EQ(status.timeout, long_timeout);
  EXPECT_FALSE(status.ready || status.closed || status.epoch);
  EXPECT_TRUE(contains(status.reason, "rank 2"));
  ASSERT_EQ(status.peers.size(), 2U);
  EXPECT_TRUE(status.peers[0].connected && status.peers[0].reason.empty());
  EXPECT_EQ(status.peers[0].incarnation, peer.incarnation());
  EXPECT_EQ(status.peers[0].pid, ::getpid());
  EXPECT_EQ(peer.pid(), ::getpid());
  EXPECT_TRUE(contains(status.peers[0].address, "127.0.0.1:"));
  EXPECT_FALSE(status.peers[1].connected || status.peers[1].reason.empty() || host.peer(2));

  join(shared, 2);
  finish(host.wait_ready());
  status = host.status();
  EXPECT_TRUE(status.ready && status.reason.empty() && status.epoch);
  until([&] { return member.status().epoch == status.epoch; });
}

TEST_P(Conformance, AWorldThatIsNotHostedYetIsWaitedFor) {
  TestManager& leader = start();
  const WorldOptions early = options(2, "early");
  leader.join(early, 0);
  const World member = join(named(early, "late"), 1);
  await_reason(member, "unknown");
  EXPECT_FALSE(member.status().closed);
  talk(leader.join(named(early, "late"), 0), member);
}

TEST_P(Conformance, AcceptHostsTheWorldsThatNewcomersName) {
  TestManager& leader = start();
  const WorldOptions shared = options();
  const World early = join(named(shared, "replica/early"), 1);
  const Acceptor acceptor = leader.manager().accept(accepting("replica/*", shared));
  EXPECT_EQ(acceptor.address(), shared.address);

  for (const World& replica : {early, join(named(shared, "replica/late"), 1)}) {
    replica.send(numbered(1, large), 0).detach();
    const Message request = finish(leader.manager().recv_any());
    EXPECT_EQ(request.from.world_name(), replica.name());
    request.from.send(numbered(2)).detach();
    EXPECT_EQ(number_in(replica.recv(0)), 2);

    const World accepted = leader.manager().find(replica.name());
    EXPECT_EQ(accepted.rank(), 0);
    EXPECT_EQ(accepted.status().timeout, long_timeout);
    EXPECT_EQ(status_of(accepted, 1).counters.bytes.at(GetParam().payload).received, large);
  }
}

TEST_P(Conformance, AnAcceptedWorldClosesOnceItsMessagesAndItsLossAreTaken) {
  TestManager& leader = start();
  const WorldOptions shared = inline_options(2, "job");
  leader.manager().accept(accepting("*", shared));
  for (std::size_t round = 1; round <= 2; ++round) {
    const World member = join(shared, 1);
    finish(member.send(numbered(1), 0));
    finish(member.leave());
    leader.await(EventKind::peer_left, round);

    EXPECT_TRUE(leader.manager().find("job"));
    EXPECT_EQ(number_in(leader.manager().recv_any()), 1);
    const World accepted = leader.manager().find("job");
    ASSERT_TRUE(accepted);
    // The loss may be taken from the inbox or by rank.
    const Error loss = failure(round == 1 ? leader.manager().recv_any() : accepted.recv(1));
    EXPECT_TRUE(is(loss, Errc::peer_left, accepted, 1));
    if (round == 2) (void)leader.manager().recv_any({.timeout = 0s}).wait();
    EXPECT_EQ(leader.await(EventKind::closed, round).world, accepted);
    EXPECT_TRUE(leader.manager().status().worlds.empty());
  }
}

TEST_P(Conformance, AnAcceptedWorldMayHaveManyRanksAndStaysWhileAnyIsThere) {
  TestManager& leader = start();
  const WorldOptions shared = options(3, "group");
  leader.manager().accept(accepting("group", shared));
  const World second = join(shared, 2);
  const World first = join(shared, 1);
  const World host = leader.await(EventKind::formed).world;
  talk_all_to_all({host, first, second});

  finish(first.leave());
  EXPECT_TRUE(is(failure(leader.manager().recv_any()), Errc::peer_left, host, 1));
  talk(host, second);
}

using Accepting = WorldTest;

TEST_F(Accepting, MatchesWholeNamesAgainstThePattern) {
  TestManager& leader = start();
  const WorldOptions shared = options();
  leader.manager().accept(accepting("gpu?/*.in", shared));
  leader.manager().accept(accepting("[cpu]", shared));
  TestManager& worker = start();
  for (const char* name : {"gpu0/.in", "gpu1/a.in/b.in", "[cpu]"}) {
    finish(worker.join(named(shared, name), 1).wait_ready());
  }
  for (const char* name : {"gpu/a.in", "gpu10/a.in", "gpu0/a.inn", "xgpu0/a.in", "c"}) {
    await_reason(worker.join(named(shared, name), 1), "unknown");
    EXPECT_FALSE(leader.manager().find(name));
  }
}

TEST_F(Accepting, LeavesJoinedWorldsTheirOwnOptions) {
  TestManager& leader = start();
  const WorldOptions joined = options(3, "special");
  WorldOptions others = joined;
  others.size = 2;
  leader.manager().accept(accepting("*", others));
  const World host = leader.join(joined, 0);
  talk(host, join(joined, 2));
}

TEST_F(Accepting, MakesNewcomersWaitWhileItIsFull) {
  TestManager& leader = start();
  const WorldOptions shared = options();
  AcceptOptions one_at_a_time = accepting("*", shared);
  one_at_a_time.max_worlds = 1;
  leader.manager().accept(one_at_a_time);
  const World first = join(named(shared, "first"), 1);
  finish(first.wait_ready());
  const World second = join(named(shared, "second"), 1);
  Work<void> admitted = second.wait_ready();
  EXPECT_FALSE(admitted.wait_for(100ms));

  finish(first.leave());
  EXPECT_TRUE(is(failure(leader.manager().recv_any()), Errc::peer_left));
  finish(admitted);
}

TEST_F(Accepting, StopsOnCloseWhileAcceptedWorldsGoOn) {
  TestManager& leader = start();
  WorldOptions shared = options();
  shared.address = "127.0.0.1:0";
  const Acceptor acceptor = leader.manager().accept(accepting("*", shared));
  shared.address = acceptor.address();
  const World early = join(named(shared, "early"), 1);
  const World host = leader.await(EventKind::formed).world;
  acceptor.close();
  acceptor.close();

  const World late = join(named(shared, "late"), 1);
  await_reason(late, "unknown");
  talk(host, early);
  finish(late.leave());
  finish(early.leave());
  finish(host.leave());
  until([&] { return leader.manager().status().listeners.empty(); });
}

TEST_F(Accepting, ServesHundredsOfShortLivedWorldsAndKeepsNone) {
  TestManager& leader = start();
  TestManager& worker = start();
  const WorldOptions shared = options();
  const Inbox inbox = leader.manager().make_inbox();
  AcceptOptions to_inbox = accepting("job/*", shared);
  to_inbox.world.inbox = inbox;
  leader.manager().accept(to_inbox);
  constexpr int count = 200;
  for (int i = 0; i < count; ++i) {
    const World job = worker.join(named(shared, "job/" + std::to_string(i)), 1);
    job.send(numbered(i), 0).detach();
    EXPECT_EQ(number_in(inbox.recv_any()), i);
    finish(job.leave());
    EXPECT_TRUE(is(failure(inbox.recv_any()), Errc::peer_left, job, 1));
  }
  leader.await(EventKind::closed, count);
  EXPECT_TRUE(leader.manager().status().worlds.empty());
}

}  // namespace
}  // namespace manyworld::test
