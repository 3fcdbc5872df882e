// The orderly ways out of a world: leave, evict and closing the manager.
#include <atomic>
#include <future>

#include "conformance/suite.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

using enum EventKind;

TEST_P(Matching, LeavingDeliversPendingSendsAndThenSaysGoodbye) {
  WorldOptions narrow = options();
  narrow.window = 4 * kib;
  const auto [host, member] = form_pair(narrow);
  constexpr int count = 50;
  std::vector<Work<void>> sends;
  sends.reserve(count);
  for (int i = 0; i < count; ++i)
    sends.push_back(member.send(numbered(i, i % 10 ? kib : large), 0));
  Work<Message> unmatched = member.recv(0);
  Work<void> leave = member.leave({.timeout = patience});

  EXPECT_TRUE(is(failure(unmatched), Errc::closed));
  EXPECT_TRUE(is(failure(member.send(numbered(-1), 0)), Errc::closed));
  EXPECT_FALSE(leave.done());
  for (int i = 0; i < count; ++i) ASSERT_EQ(number_in(host.recv(1)), i);
  EXPECT_TRUE(is(failure(host.recv(1)), Errc::peer_left, host, 1));
  finish(sends);
  finish(leave);
  EXPECT_EQ(status_of(host, 1).counters.losses, 0U);
}

TEST_P(Matching, SendsFromBeforeTheFirstSessionAreDeliveredByLeave) {
  const WorldOptions shared = options();
  const World member = join(shared, 1);
  member.send(numbered(1), 0).detach();
  member.send(numbered(2, large), 0).detach();
  Work<void> leave = member.leave({.timeout = patience});

  const World host = join(shared, 0);
  EXPECT_EQ(number_in(host.recv(1)), 1);
  EXPECT_EQ(number_in(host.recv(1)), 2);
  finish(leave);
}

TEST_P(Conformance, LeavingLetsAMatchedReceiveFinish) {
  const auto [host, member] = form_pair(options());
  Work<void> send = member.send(numbered(1, 16 * mib), 0);
  await_queued(host, 1, 1);
  Work<Message> receive = host.recv(1);
  finish(host.leave({.timeout = patience}));
  EXPECT_EQ(number_in(receive), 1);
  finish(send);
}

TEST_P(Conformance, AGoodbyeFailsWhatThePeerHasPending) {
  const auto [host, member] = form_pair(options());
  Work<void> send = host.send(numbered(1, large), 1);
  Work<Message> receive = host.recv(1);
  finish(member.leave({.timeout = patience}));
  EXPECT_TRUE(is(failure(send), Errc::peer_left, host, 1));
  EXPECT_TRUE(is(failure(receive), Errc::peer_left, host, 1));
  EXPECT_TRUE(is(failure(host.send(numbered(2), 1)), Errc::peer_left, host, 1));
}

TEST_P(Conformance, BothSidesMayLeaveAtOnceWithOffersUnmatched) {
  const auto [host, member] = form_pair(options());
  Work<void> there = host.send(numbered(1, large), 1);
  Work<void> back = member.send(numbered(2, large), 0);
  Work<void> first = host.leave({.timeout = 100ms});
  Work<void> second = member.leave({.timeout = 100ms});
  for (Work<void>* send : {&there, &back}) {
    const Errc code = failure(*send).code;
    EXPECT_TRUE(code == Errc::closed || code == Errc::peer_left || code == Errc::peer_lost) << code;
  }
  EXPECT_TRUE(first.wait_for(patience));
  EXPECT_TRUE(second.wait_for(patience));
}

TEST_P(Conformance, ALeaveThatMustCutASendOffSaysSoAndHasLeft) {
  const WorldOptions shared = options();
  const auto [host, member] = form_pair(shared);
  const Peer peer = host.peer(1);
  Work<void> send = member.send(numbered(1, large), 0);
  EXPECT_TRUE(is(failure(member.leave({.timeout = moment})), Errc::timeout));
  EXPECT_TRUE(send.done());
  EXPECT_TRUE(is(failure(send), Errc::closed));
  EXPECT_FALSE(owner(member).manager().find(shared.name));

  await_end(peer);
  EXPECT_EQ(failure(host.recv(1)).peer, peer);
}

TEST_P(Conformance, ALeaveGoesOnWhenItsWorkIsCancelledOrDropped) {
  const auto [host, member] = form_pair(options());
  member.send(numbered(1, large), 0).detach();
  member.leave({.timeout = patience}).cancel();
  Work<void> again = member.leave({.timeout = patience});
  EXPECT_EQ(number_in(host.recv(1)), 1);
  EXPECT_TRUE(is(failure(host.recv(1)), Errc::peer_left));
  finish(again);
  finish(member.leave());
}

TEST_P(Conformance, TheFirstWaitReadySucceedsEvenIfTheHostHasSentAndLeft) {
  const WorldOptions shared = inline_options();
  const World member = join(shared, 1);
  const World host = join(shared, 0);
  finish(host.send(numbered(1), 1));
  finish(host.leave());
  owner(member).await(peer_left);

  finish(member.wait_ready());
  EXPECT_EQ(number_in(member.recv(0)), 1);
  EXPECT_TRUE(is(failure(member.wait_ready({.timeout = moment})), Errc::timeout));

  // The member is still dialling, so a new host makes the world whole again.
  Work<void> whole = member.wait_ready();
  const World successor = join(shared, 0);
  finish(whole);
  EXPECT_TRUE(is(failure(member.recv(0)), Errc::peer_left, member, 0));
  talk(successor, member);
}

TEST_P(Conformance, AHandlePointsAtAnInstanceAndNotAtItsName) {
  const WorldOptions shared = options();
  const auto [old_host, member] = form_pair(shared);
  const Peer old_peer = old_host.peer(1);
  TestManager& process = owner(old_host);
  finish(old_host.leave());
  EXPECT_TRUE(process.manager().status().listeners.empty());

  const World host = process.join(shared, 0);
  EXPECT_NE(host, old_host);
  EXPECT_EQ(process.manager().find(shared.name), host);
  finish(host.wait_ready());
  EXPECT_TRUE(is(failure(old_host.send(numbered(1), 1)), Errc::closed));
  EXPECT_TRUE(is(failure(old_host.wait_ready()), Errc::closed));
  EXPECT_TRUE(is(failure(old_peer.send(numbered(1))), Errc::closed));
  EXPECT_FALSE(old_host.evict(1));
  finish(old_host.leave());

  EXPECT_TRUE(is(failure(member.recv(0)), Errc::peer_left));
  finish(member.wait_ready());
  talk(host, member);
}

TEST_P(Conformance, AFinishedLeaveHasReturnedWhatTheWorldHeld) {
  TestManager& first = start();
  TestManager& second = start();
  const WorldOptions shared = options();
  const auto live_once = [&] {
    const World host = first.join(shared, 0);
    const World member = second.join(shared, 1);
    talk(host, member);
    EXPECT_EQ(mapping_count("memfd:") > 0, GetParam().link == Route::shm);
    finish(member.leave());
    finish(host.leave());
  };
  const std::size_t threads = thread_count();
  const std::size_t descriptors = open_descriptors().size();
  for (int round = 0; round < 2; ++round) {
    live_once();
    EXPECT_EQ(open_descriptors().size(), descriptors);
    EXPECT_EQ(mapping_count("memfd:"), 0U);
  }
  until([&] { return thread_count() <= threads; });
}

TEST_P(Conformance, EventsTellAWorldsStoryInOrder) {
  const WorldOptions shared = options();
  const auto [host, member] = form_pair(shared);
  TestManager& process = owner(host);
  process.await(formed);
  const Peer first = host.peer(1);
  finish(member.leave());
  join(shared, 1);
  const Peer second = await_peer(host, 1, first);
  process.await(formed, 2);
  host.evict(1).value();
  finish(host.leave());

  const Event last = process.await(closed);
  EXPECT_EQ(process.event_kinds(),
            (std::vector{peer_joined, formed, peer_left, peer_joined, formed, peer_lost, closed}));
  EXPECT_EQ(last.world, host);
  EXPECT_TRUE(is(last.error.value(), Errc::closed));
  EXPECT_EQ(process.await(peer_joined, 1).peer, first);
  EXPECT_EQ(process.await(peer_joined, 2).peer, second);
  EXPECT_EQ(process.await(peer_left).peer, first);
  EXPECT_TRUE(is(process.await(peer_left).error.value(), Errc::peer_left, host, 1));
  EXPECT_EQ(process.await(peer_lost).peer, second);
  EXPECT_TRUE(is(process.await(peer_lost).error.value(), Errc::peer_lost, host, 1));
}

TEST_P(Conformance, AnEvictedMemberClosesAndOnlyANewJoinIsAdmitted) {
  const WorldOptions shared = options();
  const auto [host, stuck] = form_pair(shared);
  const Peer peer = host.peer(1);
  Work<void> unanswered = host.send(numbered(1, large), 1);
  Work<Message> waiting = stuck.recv(0, {.tag = 1});
  host.evict(1, "no answer for a minute").value();

  const Error here = failure(unanswered);
  EXPECT_TRUE(is(here, Errc::peer_lost, host, 1));
  EXPECT_TRUE(contains(here.cause, "no answer for a minute"));
  const Error there = failure(waiting);
  EXPECT_TRUE(is(there, Errc::evicted));
  EXPECT_TRUE(contains(there.cause, "no answer for a minute"));
  EXPECT_TRUE(is(owner(stuck).await(closed).error.value(), Errc::evicted));
  EXPECT_TRUE(is(failure(stuck.send(numbered(2), 0)), Errc::evicted));
  EXPECT_TRUE(is(failure(host.wait_ready({.timeout = moment})), Errc::timeout));

  const World fresh = owner(stuck).join(shared, 1);
  EXPECT_NE(await_peer(host, 1).incarnation(), peer.incarnation());
  peer.evict().value();  // It must not hit the replacement.
  talk(host, fresh);
}

TEST_P(Conformance, AnyRankMayEvictAnyOther) {
  for (const auto& [evictor, victim] : {std::pair{1U, 2U}, {2U, 1U}, {1U, 0U}}) {
    const std::vector<World> ranks = form(options(3));
    const World& bystander = ranks[3 - evictor - victim];
    const Peer seen_by_bystander = bystander.peer(ranks[victim].rank());
    ranks[evictor].peer(ranks[victim].rank()).evict().value();
    EXPECT_TRUE(is(await_closed(ranks[victim]), Errc::evicted));
    await_end(seen_by_bystander);
    talk(ranks[evictor], bystander);
  }
}

TEST_P(Conformance, ClosingTheManagerEndsEverythingAndHandlesOutliveIt) {
  const WorldOptions shared = options();
  const World member = join(shared, 1);
  auto manager = std::make_unique<WorldManager>();
  const World host = manager->join(shared);
  const World unformed = manager->join(options(2, "unformed"));
  finish(host.wait_ready());
  const Peer peer = host.peer(1);
  const Inbox inbox = manager->make_inbox();
  Work<Message> receive = host.recv(1);
  Work<Message> any = manager->recv_any();
  Work<Message> on_inbox = inbox.recv_any();
  Work<void> ready = unformed.wait_ready();

  manager->close().value();
  manager->close().value();
  EXPECT_TRUE(is(thrown_by([&] { manager->join(shared); }), Errc::closed));
  EXPECT_TRUE(manager->status().worlds.empty());
  manager.reset();

  for (Work<Message>* work : {&receive, &any, &on_inbox}) {
    EXPECT_TRUE(work->done());
    EXPECT_TRUE(is(failure(*work), Errc::closed));
  }
  EXPECT_TRUE(is(failure(ready), Errc::closed));
  EXPECT_TRUE(is(failure(host.recv(1, {.timeout = 1ms})), Errc::closed));
  EXPECT_TRUE(is(failure(peer.send(numbered(1))), Errc::closed));
  EXPECT_TRUE(is(failure(inbox.recv_any()), Errc::closed));
  EXPECT_TRUE(is(host.status().closed.value(), Errc::closed));
  EXPECT_EQ(peer.world_name(), shared.name);
  EXPECT_TRUE(is(failure(member.recv(0)), Errc::peer_left));

  const auto called = std::make_shared<std::atomic<bool>>();
  host.recv(1).on_done([called](const Result<Message>& result) { *called = !result; });
  until([&] { return called->load(); });
}

TEST_P(Conformance, ClosingIsSafeWhileOtherThreadsUseTheWorld) {
  const auto [host, member] = form_pair(options());
  const auto stream = [](const World& world, bool sending) {
    for (const Tensor tensor = numbered(1, 100 * kib);;) {
      const int other = 1 - world.rank();
      (void)world.status();
      if (sending) {
        Work<void> send = world.send(tensor, other);
        if (const auto result = outcome(send); !result) return result.error();
      } else {
        Work<Message> receive = world.recv(other);
        if (const auto result = outcome(receive); !result) return result.error();
      }
    }
  };
  auto sending = std::async(std::launch::async, stream, host, true);
  auto receiving = std::async(std::launch::async, stream, host, false);
  auto peer_sending = std::async(std::launch::async, stream, member, true);
  auto peer_receiving = std::async(std::launch::async, stream, member, false);
  until([&watched = host] { return status_of(watched, 1).counters.messages_received > 20; });

  WorldManager& manager = owner(host).manager();
  [[maybe_unused]] auto other_closer =
      std::async(std::launch::async, [&manager] { (void)manager.close(patience); });
  (void)manager.close(patience);
  EXPECT_TRUE(is(sending.get(), Errc::closed));
  EXPECT_TRUE(is(receiving.get(), Errc::closed));
  EXPECT_TRUE(is(peer_sending.get(), Errc::peer_left));
  EXPECT_TRUE(is(peer_receiving.get(), Errc::peer_left));
}

TEST_P(Conformance, WaitConnectedNeedsOnlyItsOwnRank) {
  const WorldOptions three = options(3);
  const World host = join(three, 0);
  Work<void> first = host.wait_connected(1);
  const World member = join(three, 1);
  finish(std::move(first));
  EXPECT_TRUE(host.peer(1));
  EXPECT_TRUE(is(failure(host.wait_connected(2, {.timeout = 1ms})), Errc::timeout, host, 2));
  EXPECT_TRUE(is(failure(host.wait_connected(0)), Errc::invalid_argument));

  Work<void> second = host.wait_connected(2);
  finish(host.leave());
  EXPECT_TRUE(is(failure(std::move(second)), Errc::closed));
}

}  // namespace
}  // namespace manyworld::test
