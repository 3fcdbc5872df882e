// Order, tags, credits and the limits on queues.
#include <algorithm>
#include <future>
#include <numeric>

#include "conformance/suite.hpp"

namespace manyworld::test {
namespace {

/// Mostly small, with a large one now and then for the small ones to overtake.
std::size_t mixed_size(int number) { return number % 5 == 0 ? large / 4 : small; }

/// Posts the numbers from 0 up.
std::vector<Work<void>> post(const World& world, int dst, int count, std::size_t bytes, Tag tag) {
  std::vector<Work<void>> sends;
  sends.reserve(static_cast<std::size_t>(count));
  for (int i = 0; i < count; ++i)
    sends.push_back(world.send(numbered(i, bytes), dst, {.tag = tag}));
  return sends;
}

WorldOptions with_window(WorldOptions options, std::size_t window) {
  options.window = window;
  return options;
}

TEST_P(Matching, MessagesOfATagArriveInOrderWhateverTheirSize) {
  const auto [host, member] = form_pair(options());
  constexpr int count = 60;
  std::vector<Work<void>> sends(count);
  int number = 0;
  for (Work<void>& send : sends) {
    send = member.send(numbered(number, mixed_size(number)), 0);
    ++number;
  }
  for (int i = 0; i < count; ++i) {
    ASSERT_EQ(number_in(i % 2 == 0 ? host.recv(1) : host.peer(1).recv()), i);
  }
  finish(sends);
}

TEST_P(Matching, ReceivesMatchAndEndInTheOrderThatTheyWerePosted) {
  const auto [host, member] = form_pair(options());
  constexpr int count = 30;
  std::vector<Work<Message>> receives;
  receives.reserve(count);
  for (int i = 0; i < count; ++i) {
    receives.push_back(i % 3 == 0 ? host.recv_into(blank(mixed_size(i)), 1) : host.recv(1));
  }
  for (int i = 0; i < count; ++i) member.send(numbered(i, mixed_size(i)), 0).detach();

  ASSERT_TRUE(receives.back().wait_for(patience));
  int expected = 0;
  for (Work<Message>& receive : receives) {
    EXPECT_TRUE(receive.done()) << "a later message overtook " << expected;
    EXPECT_EQ(number_in(receive), expected++);
  }
}

TEST_P(Matching, TagsAreReceivedInAnyOrder) {
  const auto [host, member] = form_pair(options());
  for (const std::size_t bytes : {small, large}) {
    Work<void> first = member.send(numbered(1, bytes), 0, {.tag = 1});
    Work<void> second = member.send(numbered(2, bytes), 0, {.tag = (Tag{1} << 32U) + 1});
    EXPECT_EQ(number_in(host.recv(1, {.tag = (Tag{1} << 32U) + 1})), 2);
    finish(second);
    EXPECT_EQ(number_in(host.recv(1, {.tag = 1})), 1);
    finish(first);
  }
}

TEST_P(Matching, AnyTagTakesTheOldestMessage) {
  const auto [host, member] = form_pair(options());
  const auto tag_of = [](int number) { return static_cast<Tag>(number * 7 % 4); };
  for (int i = 0; i < 20; ++i) {
    member.send(numbered(i, mixed_size(i)), 0, {.tag = tag_of(i)}).detach();
  }
  for (int i = 0; i < 20; ++i) {
    const Message message = finish(host.recv(1, {.tag = any_tag}));
    EXPECT_EQ(number_in(message), i);
    EXPECT_EQ(message.tag, tag_of(i));
  }
}

TEST_P(Matching, TheOldestReceiveWinsWhetherOrNotItNamesTheTag) {
  const auto [host, member] = form_pair(options());
  Work<Message> first = host.recv(1, {.tag = 5});
  Work<Message> second = host.recv(1, {.tag = any_tag});
  Work<Message> third = host.recv(1, {.tag = 5});
  std::vector<Work<void>> sends = post(member, 0, 3, small, 5);
  EXPECT_EQ(number_in(third), 2);
  EXPECT_EQ(number_in(second), 1);
  EXPECT_EQ(number_in(first), 0);
  finish(sends);
}

TEST_P(Matching, ATagGetsPastThousandsThatNobodyAsksFor) {
  constexpr std::size_t window = 16 * kib;
  const auto [host, member] = form_pair(with_window(options(), window));
  constexpr Tag first_orphan = 100;
  std::vector<Work<void>> orphans(3000);
  Tag tag = first_orphan;
  for (Work<void>& orphan : orphans) orphan = member.send(numbered(0, 256), 0, {.tag = tag++});

  // One receive is posted before its send, and the others after.
  Work<Message> early = host.recv(1, {.tag = 1});
  std::vector<Work<void>> wanted = post(member, 0, 20, 256, 2);
  finish(member.send(numbered(7, large), 0, {.tag = 1}));
  EXPECT_EQ(number_in(early), 7);
  for (int i = 0; i < 20; ++i) EXPECT_EQ(number_in(host.recv(1, {.tag = 2})), i);
  finish(wanted);

  const PeerStatus status = status_of(host, 1);
  EXPECT_GT(status.queued_messages, 0U);
  EXPECT_LE(status.queued_bytes, window + kib);
  EXPECT_FALSE(orphans.back().done());
  for (Tag next = first_orphan; next < first_orphan + 300; ++next) {
    ASSERT_EQ(finish(host.recv(1, {.tag = any_tag})).tag, next);
  }
}

TEST_P(Matching, CancelledReceivesDoNotWidenTheWindow) {
  constexpr std::size_t window = 4 * kib;
  const auto [host, member] = form_pair(with_window(options(), window));
  std::vector<Work<void>> filler = post(member, 0, 200, 256, 1);
  for (int i = 0; i < 200; ++i) (void)host.recv(1, {.tag = 2});
  talk(host, member);
  std::vector<Work<void>> unwanted = post(member, 0, 200, 256, 2);
  talk(host, member);
  EXPECT_LE(status_of(host, 1).queued_bytes, 2 * window);

  for (const Tag tag : {2U, 1U}) {
    for (int i = 0; i < 200; ++i) ASSERT_EQ(number_in(host.recv(1, {.tag = tag})), i);
  }
  finish(filler);
  finish(unwanted);
}

TEST_P(Matching, ASlowReceiverHoldsOneWindowAndTheRestWaitsAtTheSender) {
  constexpr std::size_t window = 32 * kib;
  constexpr int count = 300;
  const auto [host, member] = form_pair(with_window(options(), window));
  std::vector<Work<void>> sends = post(member, 0, count, kib, 0);
  EXPECT_FALSE(sends.back().wait_for(moment));
  EXPECT_GT(status_of(member, 0).pending_sends, 0U);

  for (int i = 0; i < count; ++i) {
    ASSERT_LE(status_of(host, 1).queued_bytes, window + 2 * kib);
    ASSERT_EQ(number_in(host.recv(1)), i);
  }
  finish(sends);
  EXPECT_EQ(status_of(member, 0).pending_sends, 0U);
  EXPECT_EQ(status_of(host, 1).queued_bytes, 0U);
}

TEST_P(Matching, OnlyInlineSendsEndWithoutAReceive) {
  const auto [host, member] = form_pair(options());
  const std::size_t limit = GetParam().inline_limit;
  Work<void> offered = member.send(numbered(1, std::max(limit + 1, small)), 0, {.tag = 1});
  await_queued(host, 1, 1);
  EXPECT_FALSE(offered.wait_for(moment));
  EXPECT_TRUE(status_of(host, 1).counters.bytes.empty()) << "the payload moved unasked";
  if (limit > 0) finish(member.send(numbered(2, limit), 0, {.tag = 2}));

  EXPECT_EQ(number_in(host.recv(1, {.tag = 1})), 1);
  finish(offered);
}

TEST_P(Matching, DiscardThrowsAwayOneTagAndItsSendsSucceed) {
  const auto [host, member] = form_pair(options());
  std::vector<Work<void>> orphans = post(member, 0, 3, small, 1);
  orphans.push_back(member.send(numbered(3, large), 0, {.tag = 1}));
  Work<void> kept = member.send(numbered(4), 0, {.tag = 2});
  orphans.push_back(member.send(numbered(5), 0, {.tag = 3}));
  await_queued(host, 1, 6);

  EXPECT_EQ(host.discard(1, 1), 4U);
  EXPECT_EQ(host.discard(1, 1), 0U);
  EXPECT_EQ(host.peer(1).discard(3), 1U);
  finish(orphans);

  member.send(numbered(6), 0, {.tag = 1}).detach();
  EXPECT_EQ(number_in(host.recv(1, {.tag = any_tag})), 4);
  EXPECT_EQ(number_in(host.recv(1, {.tag = any_tag})), 6);
  finish(kept);
}

TEST_P(Matching, DiscardGivesTheWindowBack) {
  const auto [host, member] = form_pair(with_window(options(), 4 * kib));
  std::vector<Work<void>> orphans = post(member, 0, 200, 256, 1);
  std::size_t discarded = 0;
  until([&, &receiver = host] { return (discarded += receiver.discard(1, 1)) == orphans.size(); });
  finish(orphans);
}

TEST_P(Matching, OperationsPastTheCapFailAndLeaveNoTrace) {
  WorldOptions capped = options();
  capped.max_pending_sends = 4;
  capped.max_pending_receives = 3;
  const auto [host, member] = form_pair(capped);

  std::vector<Work<void>> sends = post(member, 0, 4, large, 0);
  EXPECT_TRUE(is(failure(member.send(numbered(9, large), 0)), Errc::queue_full, member, 0));
  EXPECT_TRUE(is(failure(member.peer(0).send(numbered(9))), Errc::queue_full, member, 0));
  for (int i = 0; i < 4; ++i) EXPECT_EQ(number_in(host.recv(1)), i);
  finish(sends);

  std::vector<Work<Message>> receives(3);
  for (Work<Message>& receive : receives) receive = host.recv(1);
  EXPECT_EQ(status_of(host, 1).pending_receives, 3U);
  EXPECT_TRUE(is(failure(host.recv(1)), Errc::queue_full, host, 1));
  sends = post(member, 0, 3, small, 0);
  int expected = 0;
  for (Work<Message>& receive : receives) EXPECT_EQ(number_in(receive), expected++);
  finish(sends);
}

TEST_P(Conformance, TheCapsHoldBeforeTheFirstSessionToo) {
  WorldOptions capped = options();
  capped.max_pending_sends = 2;
  capped.max_pending_receives = 1;
  const World host = join(capped, 0);
  std::vector<Work<void>> sends = post(host, 1, 2, small, 0);
  Work<Message> receive = host.recv(1);
  EXPECT_TRUE(is(failure(host.send(numbered(9), 1)), Errc::queue_full, host, 1));
  EXPECT_TRUE(is(failure(host.recv(1)), Errc::queue_full, host, 1));

  const World member = join(capped, 1);
  for (int i = 0; i < 2; ++i) EXPECT_EQ(number_in(member.recv(0)), i);
  finish(sends);
}

TEST_P(Matching, ADetachedSendThatIsRefusedEndsItsSession) {
  WorldOptions capped = options();
  capped.max_pending_sends = 2;
  const auto [host, member] = form_pair(capped);
  const Peer sender = host.peer(1);
  for (int i = 0; i < 3; ++i) member.send(numbered(i, large), 0).detach();

  await_end(sender);
  EXPECT_TRUE(is(failure(host.recv(1)), Errc::peer_lost, host, 1));
  EXPECT_TRUE(contains(owner(member).await(EventKind::peer_lost).error->cause, "detached"));
}

TEST_P(Matching, ADetachedSendThatTimesOutEndsItsSession) {
  const auto [host, member] = form_pair(options());
  const Peer sender = host.peer(1);
  (void)member.send(numbered(1, large), 0, {.timeout = moment});
  await_end(sender);
  EXPECT_TRUE(is(failure(host.recv(1)), Errc::peer_lost, host, 1));
}

TEST_P(Matching, ThreadsSendAndReceiveInBothDirectionsAtOnce) {
  constexpr int threads = 3;
  constexpr int each = 100;
  const std::vector<World> ranks = form(with_window(options(), 64 * kib));

  const auto send_all = [](const World& world, int thread) {
    for (int i = 0; i < each; ++i) {
      const std::size_t bytes = i % 10 == 0 ? 100 * kib : small + static_cast<std::size_t>(i);
      finish(world.send(numbered(thread * each + i, bytes), 1 - world.rank()));
    }
  };
  const auto receive_share = [](const World& world) {
    std::vector<int> seen(each);
    for (int& number : seen) number = number_in(world.recv(1 - world.rank()));
    return seen;
  };
  std::vector<std::future<void>> senders;
  std::map<int, std::vector<std::future<std::vector<int>>>> receivers;
  for (const World& world : ranks) {
    for (int thread = 0; thread < threads; ++thread) {
      senders.push_back(std::async(std::launch::async, send_all, world, thread));
      receivers[world.rank()].push_back(std::async(std::launch::async, receive_share, world));
    }
  }

  std::vector<int> expected(std::size_t{threads} * each);
  std::iota(expected.begin(), expected.end(), 0);
  for (auto& [rank, shares] : receivers) {
    std::vector<int> all;
    for (auto& share : shares) {
      std::map<int, int> next_of_thread;
      for (const int number : share.get()) {
        EXPECT_GE(number, std::exchange(next_of_thread[number / each], number + 1));
        all.push_back(number);
      }
    }
    std::ranges::sort(all);
    EXPECT_EQ(all, expected) << "at rank " << rank;
  }
  for (std::future<void>& sender : senders) sender.get();
}

/// Takes seconds, so all routes share the wait.
using CrossedOffers = WorldTest;

TEST_F(CrossedOffers, AreLoggedOnceAndStillArrive) {
  std::vector<std::pair<World, World>> pairs;
  std::vector<Work<void>> sends;
  const auto [patient, one_way] = form_pair(options());
  sends.push_back(one_way.send(numbered(1, large), 0));
  for (const RouteCase& each : every_route()) {
    WorldOptions offered = options_on(each);
    offered.inline_limit = 0;
    const auto& [host, member] = pairs.emplace_back(form_pair(offered));
    sends.push_back(host.send(numbered(1), 1));
    sends.push_back(member.send(numbered(2), 0));
  }
  for (const auto& pair : pairs) {
    until([&] { return owner(pair.first).warnings("both directions") > 0; });
  }
  EXPECT_FALSE(sends.back().wait_for(1s));

  for (const auto& [host, member] : pairs) {
    EXPECT_EQ(number_in(member.recv(0)), 1);
    EXPECT_EQ(number_in(host.recv(1)), 2);
    EXPECT_EQ(owner(host).warnings("both directions"), 1U);
  }
  EXPECT_EQ(number_in(patient.recv(1)), 1);
  EXPECT_EQ(owner(patient).warnings() + owner(one_way).warnings(), 0U);
  finish(sends);
}

}  // namespace
}  // namespace manyworld::test
