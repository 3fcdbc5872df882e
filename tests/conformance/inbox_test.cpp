// recv_any: fairness, fetching ahead, and how trouble in one world is reported.
#include <future>
#include <map>
#include <set>

#include "conformance/suite.hpp"

namespace manyworld::test {
namespace {

TEST_P(Matching, AnInboxTakesEveryTagOfEveryWorldInOrder) {
  TestManager& leader = start();
  constexpr int count = 20;
  const std::vector<std::string> names{"a", "b", "c"};
  for (const std::string& name : names) {
    const World sender = form_pair(leader, options(2, name)).second;
    for (int i = 0; i < count; ++i) {
      const Tensor tensor = numbered(i, i % 4 == 0 ? large / 4 : small);
      sender.send(tensor, 0, {.tag = static_cast<Tag>(i % 2), .metadata = name}).detach();
    }
  }
  std::map<std::pair<std::string, Tag>, int> seen;
  for (std::size_t i = 0; i < count * names.size(); ++i) {
    const Message message = finish(leader.manager().recv_any());
    EXPECT_EQ(message.from, leader.manager().find(message.metadata).peer(1));
    const int earlier = seen[{message.metadata, message.tag}]++;
    EXPECT_EQ(number_in(message), 2 * earlier + static_cast<int>(message.tag));
  }
  EXPECT_TRUE(is(failure(leader.manager().recv_any({.timeout = 1ms})), Errc::timeout));
}

TEST_P(Conformance, AnInboxTakesSendersInTurn) {
  // Turns are among whole messages, and a queued one is not whole until it has reached its GPU.
  put_payloads_on({});
  TestManager& leader = start();
  const WorldOptions trio = inline_options(3, "trio");
  const World hub = leader.join(trio, 0);
  const auto [solo, single] = form_pair(leader, inline_options(2, "solo"));
  const std::vector<World> senders{join(trio, 1), join(trio, 2), single};
  constexpr std::size_t count = 30;
  for (const World& sender : senders) {
    for (std::size_t i = 0; i < count; ++i) finish(sender.send(numbered(1), 0));
  }
  await_queued(hub, 1, count);
  await_queued(hub, 2, count);
  await_queued(solo, 1, count);

  for (std::size_t turn = 0; turn < count; ++turn) {
    std::set<std::pair<std::string, int>> served;
    for (std::size_t i = 0; i < senders.size(); ++i) {
      const Peer from = finish(leader.manager().recv_any()).from;
      served.emplace(from.world_name(), from.rank());
    }
    ASSERT_EQ(served.size(), senders.size()) << "in turn " << turn;
  }
}

TEST_P(Conformance, APendingRecvAnyServesAWorldThatIsJoinedLater) {
  TestManager& leader = start();
  Work<Message> pending = leader.manager().recv_any();
  const auto [host, member] = form_pair(leader, options());
  finish(member.send(numbered(1, large), 0));
  EXPECT_EQ(number_in(pending), 1);
}

TEST_P(Matching, ReceivesByRankMatchBeforeTheInbox) {
  const auto [host, member] = form_pair(options());
  for (const std::size_t bytes : {small, large}) {
    Work<Message> any = owner(host).manager().recv_any();
    Work<Message> by_rank = host.recv(1);
    Work<Message> by_peer = host.peer(1).recv();
    for (const int number : {1, 2, 3}) finish(member.send(numbered(number, bytes), 0));
    EXPECT_EQ(number_in(by_rank), 1);
    EXPECT_EQ(number_in(by_peer), 2);
    EXPECT_EQ(number_in(any), 3);
  }
}

TEST_P(Conformance, AnInboxFetchesAheadFromItsFirstCallAndUnderItsCap) {
  WorldOptions capped = options();
  capped.prefetch_limit = 2 * large + kib;
  const auto [host, member] = form_pair(capped);
  std::vector<Work<void>> sends;
  for (const int number : {0, 1, 2, 3, 4}) sends.push_back(member.send(numbered(number, large), 0));
  await_queued(host, 1, sends.size());
  EXPECT_FALSE(sends[0].wait_for(moment));

  WorldManager& manager = owner(host).manager();
  EXPECT_EQ(number_in(manager.recv_any()), 0);
  ASSERT_TRUE(sends[2].wait_for(patience));
  EXPECT_FALSE(sends[3].wait_for(moment));
  EXPECT_LT(status_of(host, 1).queued_bytes, 3 * large);

  // What was fetched for the inbox is still there for receives by rank.
  EXPECT_EQ(number_in(host.recv_into(blank(large), 1)), 1);
  EXPECT_EQ(number_in(host.recv(1)), 2);
  EXPECT_EQ(number_in(manager.recv_any()), 3);
  EXPECT_EQ(number_in(manager.recv_any()), 4);
  finish(sends);
}

TEST_P(Conformance, AnInboxAlwaysAdmitsOneMessage) {
  WorldOptions capped = options();
  capped.prefetch_limit = 1;
  const auto [host, member] = form_pair(capped);
  for (int i = 0; i < 3; ++i) member.send(numbered(i, large), 0).detach();
  for (int i = 0; i < 3; ++i) EXPECT_EQ(number_in(owner(host).manager().recv_any()), i);
}

TEST_P(Conformance, ALaterMessageWhoseReceiveWasDroppedDoesNotBlockTheInbox) {
  WorldOptions capped = options();
  capped.prefetch_limit = 1;
  const auto [host, member] = form_pair(capped);
  member.send(numbered(0, large), 0, {.tag = 0}).detach();
  member.send(numbered(1, large), 0, {.tag = 1}).detach();
  await_queued(host, 1, 2);

  // The allocator keeps the receive matched and unfinished until it has been dropped.
  std::promise<void> dropped;
  const auto allocator = [go = dropped.get_future().share()](const TensorSpec& spec) {
    go.wait();
    return Tensor::empty(spec.shape, spec.dtype, spec.device);
  };
  (void)host.recv(1, {.tag = 1, .allocator = allocator});
  dropped.set_value();

  WorldManager& manager = owner(host).manager();
  EXPECT_EQ(number_in(manager.recv_any()), 0);
  EXPECT_EQ(number_in(manager.recv_any()), 1);
}

TEST_P(Matching, ARecvAnyThatIsGivenUpSwallowsNothing) {
  const auto [host, member] = form_pair(options());
  WorldManager& manager = owner(host).manager();
  for (const std::size_t bytes : {small, large}) {
    EXPECT_TRUE(is(failure(manager.recv_any({.timeout = 1ms})), Errc::timeout));
    Work<Message> cancelled = manager.recv_any();
    cancelled.cancel();
    EXPECT_TRUE(is(failure(cancelled), Errc::cancelled));
    (void)manager.recv_any();

    for (const int number : {1, 2, 3}) finish(member.send(numbered(number, bytes), 0));
    ASSERT_TRUE(manager.recv_any().wait_for(patience));
    EXPECT_EQ(number_in(manager.recv_any()), 1);
    ASSERT_TRUE(manager.recv_any().wait_for(patience));
    EXPECT_EQ(number_in(host.recv(1)), 2);
    EXPECT_EQ(number_in(manager.recv_any()), 3);
  }
}

TEST_P(Conformance, EachWorldIsInExactlyOneInbox) {
  TestManager& leader = start();
  const Inbox side = leader.manager().make_inbox();
  EXPECT_NE(side, leader.manager().inbox());
  WorldOptions aside = options(2, "aside");
  const World side_sender = join(aside, 1);
  aside.inbox = side;
  const World side_host = leader.join(aside, 0);
  const World main_sender = form_pair(leader, options(2, "main")).second;

  Work<Message> on_main = leader.manager().inbox().recv_any();
  side_sender.send(numbered(1), 0).detach();
  EXPECT_EQ(number_in(side.recv_any()), 1);
  Work<Message> on_side = side.recv_any();
  finish(main_sender.send(numbered(2), 0));
  EXPECT_EQ(number_in(on_main), 2);

  side.close();
  EXPECT_TRUE(is(failure(on_side), Errc::closed));
  EXPECT_TRUE(is(failure(side.recv_any()), Errc::closed));
  talk(side_host, side_sender);
  main_sender.send(numbered(3), 0).detach();
  EXPECT_EQ(number_in(leader.manager().recv_any()), 3);
}

TEST_P(Conformance, AnInboxReportsAGoodbyeOnceAfterTheMessages) {
  TestManager& leader = start();
  const auto [host, leaver] = form_pair(leader, inline_options(2, "left"));
  const World stayer = form_pair(leader, options(2, "right")).second;
  const Peer peer = host.peer(1);
  for (const int number : {1, 2}) finish(leaver.send(numbered(number), 0));
  finish(leaver.leave());
  await_end(peer);

  for (const int number : {1, 2}) EXPECT_EQ(number_in(leader.manager().recv_any()), number);
  const Error error = failure(leader.manager().recv_any());
  EXPECT_TRUE(is(error, Errc::peer_left, host, 1));
  EXPECT_EQ(error.peer, peer);
  stayer.send(numbered(3), 0).detach();
  EXPECT_EQ(number_in(leader.manager().recv_any()), 3);
}

TEST_P(Conformance, AnInboxReportsAWorldThatClosedByItselfOnce) {
  TestManager& worker = start();
  const WorldOptions first = options(2, "first");
  const World evictor = join(first, 0);
  const World evicted = worker.join(first, 1);
  const World sender = form_pair(worker, options(2, "second")).second;
  finish(evictor.wait_ready());
  finish(evicted.wait_ready());

  Work<Message> pending = worker.manager().recv_any();
  evictor.evict(1).value();
  const Error error = failure(pending);
  EXPECT_TRUE(is(error, Errc::evicted));
  EXPECT_EQ(error.world, "first");
  sender.send(numbered(1), 0).detach();
  EXPECT_EQ(number_in(worker.manager().recv_any()), 1);
}

TEST_P(Conformance, LeavingAWorldDoesNotDisturbItsInbox) {
  TestManager& leader = start();
  const auto [host, member] = form_pair(leader, inline_options(2, "left"));
  const World sender = form_pair(leader, options(2, "right")).second;
  Work<Message> pending = leader.manager().recv_any();
  finish(host.leave());
  finish(sender.send(numbered(1), 0));
  EXPECT_EQ(number_in(pending), 1);
}

TEST_P(Matching, ThreadsShareAnInboxAndEachMessageIsSeenOnce) {
  TestManager& leader = start();
  constexpr int each = 150;
  const auto take_share = [&leader] {
    std::vector<int> numbers;
    while (numbers.size() < each) {
      // Short timeouts race with arrivals, and must not lose any.
      Work<Message> hasty = leader.manager().recv_any({.timeout = 20us});
      const Result<Message> result = outcome(hasty);
      numbers.push_back(result ? number_in(*result) : number_in(leader.manager().recv_any()));
    }
    return numbers;
  };
  std::vector<World> senders;
  std::vector<std::future<std::vector<int>>> shares;
  for (const char* name : {"a", "b", "c"}) {
    senders.push_back(form_pair(leader, options(2, name)).second);
    shares.push_back(std::async(std::launch::async, take_share));
  }
  int total = 0;
  for (int i = 0; i < each; ++i) {
    for (const World& sender : senders) {
      finish(sender.send(numbered(total++, i % 16 == 0 ? 100 * kib : small), 0));
    }
  }
  std::set<int> seen;
  for (auto& share : shares) {
    for (const int number : share.get()) seen.insert(number);
  }
  EXPECT_EQ(std::ssize(seen), total);
}

TEST_P(Conformance, ASessionThatAMessageCameFromHasALossOfItsOwn) {
  const WorldOptions shared = options();
  const auto [host, first] = form_pair(shared);
  WorldManager& leader = owner(host).manager();
  first.send(numbered(1), 0).detach();
  Peer last = finish(leader.recv_any()).from;
  const Peer known = last;
  finish(first.leave());
  for (int silent_sessions = 0; silent_sessions < 3; ++silent_sessions) {
    const World member = join(shared, 1);
    last = await_peer(host, 1, last);
    finish(member.leave());
  }
  await_end(last);

  EXPECT_EQ(failure(leader.recv_any()).peer, known);
  EXPECT_EQ(failure(leader.recv_any()).peer, last);
  EXPECT_FALSE(leader.recv_any().done());
}

}  // namespace
}  // namespace manyworld::test
