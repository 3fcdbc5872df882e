// The watchdog: members that freeze, are given up, and wake again.
#include <thread>

#include "chaos/suite.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

using Clock = std::chrono::steady_clock;

TEST_P(Chaos, AFrozenMemberIsGivenUpAndRejoinsWhenItWakes) {
  TestManager& leader = start();
  const auto [healthy_host, healthy_member] =
      form_pair(leader, short_timeout_options(2, "healthy"));
  const WorldOptions shared = short_timeout_options();
  const World host = leader.join(shared, 0);
  DrivenProcess member = start_process(shared, 1, host);
  const Peer first_life = host.peer(1);
  const auto last_heard = Clock::now();
  talk(host, member, 1);
  member.freeze();

  Work<Message> receive = host.recv(1);
  // Only the receiver can decide that an offer is withdrawn, so this ends with the session too.
  Work<void> send = host.send(numbered(-1, large), 1, {.timeout = 1ms});
  const Error error = failure(receive);
  EXPECT_GE(Clock::now() - last_heard, short_timeout);
  EXPECT_TRUE(is(error, Errc::peer_lost, host, 1));
  EXPECT_TRUE(contains(error.cause, "silent"));
  EXPECT_TRUE(contains(error.cause, std::to_string(member.pid())));
  EXPECT_FALSE(outcome(send));

  member.thaw();
  EXPECT_EQ(await_peer(host, 1, first_life).incarnation(), first_life.incarnation());
  EXPECT_TRUE(is(member.ask("receive", 0).error(), Errc::peer_lost));
  member.wait_ready();
  talk(host, member, 1);
  talk(healthy_host, healthy_member);
  EXPECT_EQ(status_of(healthy_host, 1).counters.sessions, 1U);
}

TEST_P(Chaos, AReplacementWaitsForAFrozenIncumbentWhichWakesToFindItselfReplaced) {
  const WorldOptions shared = short_timeout_options();
  const World host = join(shared, 0);
  DrivenProcess incumbent = start_process(shared, 1, host);
  incumbent.freeze();
  const World replacement = join(shared, 1);
  EXPECT_TRUE(is(failure(host.recv(1)), Errc::peer_lost));
  const Peer peer = await_peer(host, 1);

  incumbent.thaw();
  EXPECT_TRUE(is(incumbent.await_closed(), Errc::replaced));
  EXPECT_TRUE(is(incumbent.ask("send", 0, 1, small, 0).error(), Errc::replaced));
  talk(host, replacement);
  EXPECT_TRUE(peer.connected());
}

TEST_P(Chaos, AMemberEvictedWhileFrozenIsNotReadmitted) {
  const WorldOptions shared = options();
  const World host = join(shared, 0);
  DrivenProcess stuck = start_process(shared, 1, host);
  stuck.freeze();
  // These fill the link, so that the notice of the eviction cannot simply be written to it.
  std::vector<Work<void>> sends(64);
  for (Work<void>& send : sends) send = host.send(numbered(1, 60 * kib), 1);
  host.evict(1).value();
  EXPECT_TRUE(is(failure(sends.back()), Errc::peer_lost, host, 1));

  stuck.thaw();
  EXPECT_TRUE(is(stuck.await_closed(), Errc::evicted));
  EXPECT_EQ(status_of(host, 1).counters.sessions, 1U);
  stuck.run("leave");
  stuck.join(shared, 1);
  await_peer(host, 1);
  talk(host, stuck, 1);
}

TEST_P(Chaos, MembersTalkOnWhileTheHostIsFrozenAndRejoinWhenItWakes) {
  const WorldOptions shared = short_timeout_options(3);
  const World first = join(shared, 1);
  const World second = join(shared, 2);
  DrivenProcess host = start_process(shared, 0, first);
  for (const World& world : {first, second}) finish(world.wait_ready());
  const Peer between = first.peer(2);
  host.freeze();
  for (const World& world : {first, second}) {
    EXPECT_TRUE(is(failure(world.recv(0)), Errc::peer_lost, world, 0));
  }
  talk(first, second);

  host.thaw();
  for (const World& world : {first, second}) {
    finish(world.wait_ready());
    EXPECT_TRUE(is(host.ask("receive", world.rank()).error(), Errc::peer_lost));
  }
  host.wait_ready();
  talk(second, host, 0);
  EXPECT_TRUE(between.connected());
}

using Freezes = WorldTest;

WorldOptions with_short_timeout(WorldOptions options) {
  options.timeout = short_timeout;
  return options;
}

TEST_F(Freezes, AMemberEvictedAfterItWasGivenUpIsToldWhenItWakes) {
  const WorldOptions shared = with_short_timeout(options());
  const World host = join(shared, 0);
  DrivenProcess member = start_process(shared, 1, host);
  member.freeze();
  failure(host.recv(1)).peer.evict().value();
  member.thaw();
  EXPECT_TRUE(is(member.await_closed(), Errc::evicted));
  EXPECT_EQ(status_of(host, 1).counters.sessions, 1U);
}

TEST_F(Freezes, AWakingHostDoesNotAdmitThoseWhoGaveUp) {
  const WorldOptions shared = options();
  DrivenProcess host(shared, 0);
  host.freeze();
  for (int i = 0; i < 3; ++i) {
    const World impatient = join(shared, 1);
    impatient.send(numbered(-1), 0).detach();
    EXPECT_TRUE(is(failure(impatient.wait_ready({.timeout = moment})), Errc::timeout));
    EXPECT_TRUE(is(failure(impatient.leave({.timeout = 0s})), Errc::timeout));
  }
  host.thaw();

  // Had the host admitted one of them, it would report that loss first.
  talk(join(shared, 1), host, 0);
}

TEST_F(Freezes, AWatchdogThatWasItselfFrozenAccusesNobody) {
  // As when a whole machine is paused. One side wakes well before the other has sent anything.
  const WorldOptions shared = with_short_timeout(options());
  DrivenProcess host(shared, 0);
  DrivenProcess member(shared, 1);
  member.send(0, 1);
  EXPECT_EQ(host.receive(1), 1);
  host.freeze();
  member.freeze();
  std::this_thread::sleep_for(3 * short_timeout / 2);
  host.thaw();
  std::this_thread::sleep_for(short_timeout / 20);
  member.thaw();

  member.send(0, 2);
  EXPECT_EQ(host.receive(1), 2);
  host.send(1, 3);
  EXPECT_EQ(member.receive(0), 3);
}

TEST_F(Freezes, HeartbeatsSuitThePeersTimeoutAndSurviveBlockedCallbacks) {
  const Latch latch;
  TestManager slow([latch](const Event&) { latch.pass(); });
  std::vector<std::pair<World, World>> pairs;
  for (const RouteCase& each : every_route()) {
    for (const int strict_rank : {0, 1}) {
      const WorldOptions lax = options_on(each, 2, each.name + std::to_string(strict_rank));
      pairs.emplace_back(join(with_short_timeout(lax), strict_rank),
                         slow.join(lax, 1 - strict_rank));
      finish(pairs.back().first.wait_ready());
    }
  }
  std::this_thread::sleep_for(2 * short_timeout);
  for (const auto& [strict, lax] : pairs) talk(strict, lax);
  latch.open();
}

TEST_F(Freezes, AHundredIdleTimeoutsAreNoFailureAndCostNextToNothing) {
  // It takes long, so all routes share the wait.
  constexpr Duration timeout = 200ms;
  struct Idle {
    World host;
    World member;
    Work<Message> receive;
    Work<void> offer;
  };
  std::vector<Idle> worlds;
  for (const RouteCase& each : every_route()) {
    WorldOptions shared = options_on(each);
    shared.timeout = sanitized ? 2 * timeout : timeout;
    const auto [host, member] = form_pair(shared);
    worlds.push_back({host, member, host.recv(1), host.send(numbered(2, large), 1)});
  }
  const World without_a_host = join(options(), 1);
  Work<Message> any = owner(without_a_host).manager().recv_any();

  const double share = cpu_share_over(100 * worlds.front().host.status().timeout);
  EXPECT_LT(share, sanitized ? 0.25 : 0.05);
  for (Idle& idle : worlds) {
    finish(idle.member.send(numbered(1), 0));
    EXPECT_EQ(number_in(idle.receive), 1);
    EXPECT_EQ(number_in(idle.member.recv(0)), 2);
    finish(idle.offer);
  }
}

}  // namespace
}  // namespace manyworld::test
