// How operations end: timeouts, cancelling, dropping, and taking the result.
#include <atomic>
#include <future>
#include <thread>

#include "conformance/suite.hpp"

namespace manyworld::test {
namespace {

TEST_P(Matching, AReceiveThatTimesOutOrIsCancelledLeavesNoTrace) {
  const auto [host, member] = form_pair(options());
  for (const std::size_t bytes : {small, large}) {
    const Tensor buffer = mapped(bytes);
    const auto started = std::chrono::steady_clock::now();
    Work<Message> by_rank = host.recv(1, {.timeout = 10ms});
    Work<Message> by_peer = host.peer(1).recv_into(buffer, {.timeout = 10ms});
    Work<Message> cancelled = host.recv_into(buffer, 1);
    EXPECT_TRUE(is(failure(by_rank), Errc::timeout, host, 1));
    EXPECT_GE(std::chrono::steady_clock::now() - started, 10ms);
    EXPECT_TRUE(is(failure(by_peer), Errc::timeout, host, 1));
    cancelled.cancel();
    EXPECT_TRUE(is(failure(cancelled), Errc::cancelled, host, 1));
    (void)host.recv_into(buffer, 1);
    EXPECT_EQ(status_of(host, 1).pending_receives, 0U);

    Work<void> send = member.send(numbered(1, bytes), 0);
    await_queued(host, 1, 1);
    EXPECT_EQ(number_in(host.recv(1)), 1);
    finish(send);
    EXPECT_TRUE(all_bytes_are(buffer, 0));
  }
  EXPECT_EQ(status_of(host, 1).counters.sessions, 1U);
}

TEST_P(Matching, AnOfferThatTimesOutOrIsCancelledLeavesNoTrace) {
  const auto [host, member] = form_pair(options());
  Work<void> before = member.send(numbered(1), 0);
  Work<void> cancelled = member.send(numbered(2, large), 0);
  Work<void> timed = member.peer(0).send(numbered(3, large), {.timeout = 10ms});
  Work<void> after = member.send(numbered(4), 0);
  EXPECT_TRUE(is(failure(timed), Errc::timeout, member, 0));
  cancelled.cancel();
  EXPECT_TRUE(is(failure(cancelled), Errc::cancelled, member, 0));
  await_queued(host, 1, 2);

  EXPECT_EQ(number_in(host.recv(1)), 1);
  EXPECT_EQ(number_in(host.recv(1)), 4);
  finish(before);
  finish(after);
  EXPECT_EQ(status_of(host, 1).counters.sessions, 1U);
}

TEST_P(Matching, ASendThatWaitsForCreditCanBeCancelled) {
  WorldOptions narrow = options();
  narrow.window = 4 * kib;
  const auto [host, member] = form_pair(narrow);
  constexpr int count = 200;
  std::vector<Work<void>> sends;
  sends.reserve(count);
  for (int i = 0; i < count; ++i) sends.push_back(member.send(numbered(i, kib), 0));
  Work<void> cancelled = member.send(numbered(-1), 0);
  Work<void> timed = member.send(numbered(-2), 0, {.timeout = 10ms});
  sends.push_back(member.send(numbered(count), 0));

  cancelled.cancel();
  EXPECT_TRUE(is(failure(cancelled), Errc::cancelled, member, 0));
  EXPECT_TRUE(is(failure(timed), Errc::timeout, member, 0));
  for (int i = 0; i <= count; ++i) ASSERT_EQ(number_in(host.recv(1)), i);
  finish(sends);
}

TEST_P(Matching, CancelledOffersGiveTheirCreditBack) {
  WorldOptions narrow = options();
  narrow.window = 4 * kib;
  const auto [host, member] = form_pair(narrow);
  const Tensor tensor = numbered(1, large);
  for (int i = 0; i < 200; ++i) {
    Work<void> send = member.send(tensor, 0);
    await_queued(host, 1, 1);
    send.cancel();
    ASSERT_TRUE(is(failure(send), Errc::cancelled));
  }
  EXPECT_EQ(status_of(host, 1).queued_bytes, 0U);
}

TEST_P(Matching, AfterTheMatchBothSidesEndWithTheRealResult) {
  const auto [host, member] = form_pair(options());
  Work<void> send = member.send(numbered(1, 16 * mib), 0);
  await_queued(host, 1, 1);
  Work<Message> receive = host.recv_into(blank(16 * mib), 1, {.timeout = 1ns});
  receive.cancel();
  send.cancel();
  EXPECT_EQ(number_in(receive), 1);
  finish(send);
}

TEST_P(Matching, AZeroTimeoutTakesWhatIsThereAndDoesNotWait) {
  const auto [host, member] = form_pair(options());
  EXPECT_TRUE(is(failure(host.recv(1, {.timeout = 0s})), Errc::timeout));
  for (const std::size_t bytes : {small, large}) {
    Work<void> send = member.send(numbered(1, bytes), 0, {.timeout = Duration::max()});
    await_queued(host, 1, 1);
    EXPECT_EQ(number_in(host.recv(1, {.timeout = 0s})), 1);
    finish(send);
  }
}

TEST_P(Matching, AnUntakenMessageReturnsToTheHeadOfItsQueue) {
  const auto [host, member] = form_pair(options());
  for (const std::size_t bytes : {small, large}) {
    member.send(numbered(1, bytes), 0, {.metadata = "first"}).detach();
    member.send(numbered(2, bytes), 0).detach();
    await_queued(host, 1, 2);
    ASSERT_TRUE(host.recv(1).wait_for(patience));
    (void)host.recv(1);  // This one may be dropped in mid-transfer.
    await_queued(host, 1, 2);

    const Message message = finish(host.recv_into(blank(bytes), 1));
    EXPECT_EQ(number_in(message), 1);
    EXPECT_EQ(message.metadata, "first");
    EXPECT_EQ(number_in(host.recv(1)), 2);
  }
}

TEST_P(Matching, AReceiveDroppedInMidTransferLosesNothingAndKeepsTheOrder) {
  const auto [host, member] = form_pair(options());
  member.send(numbered(1, 16 * mib), 0).detach();
  member.send(numbered(2), 0).detach();
  await_queued(host, 1, 2);
  (void)host.recv(1);
  EXPECT_EQ(number_in(host.recv(1)), 1);
  EXPECT_EQ(number_in(host.recv(1)), 2);
}

TEST_P(Matching, AnUntakenMessageGoesToAReceiveThatIsAlreadyWaiting) {
  const auto [host, member] = form_pair(options());
  Work<Message> dropped = host.recv(1);
  Work<Message> waiting = host.recv(1);
  finish(member.send(numbered(1), 0));
  ASSERT_TRUE(dropped.wait_for(patience));
  dropped = {};
  EXPECT_EQ(number_in(waiting), 1);
}

TEST_P(Matching, ADetachedReceiveSwallowsOneMessage) {
  const auto [host, member] = form_pair(options());
  for (const std::size_t bytes : {small, large}) {
    host.recv(1).detach();
    finish(member.send(numbered(1, bytes), 0));
    member.send(numbered(2, bytes), 0).detach();
    EXPECT_EQ(number_in(host.recv(1)), 2);
  }
}

TEST_P(Matching, OperationsWaitForTheFirstSession) {
  const WorldOptions shared = options();
  const World member = join(shared, 1);
  Work<void> first = member.send(numbered(1, large), 0);
  Work<void> cancelled = member.send(numbered(-1), 0);
  Work<void> timed = member.send(numbered(-2), 0, {.timeout = 10ms});
  Work<void> second = member.send(numbered(2), 0);
  Work<Message> timed_receive = member.recv(0, {.timeout = 10ms});
  Work<Message> receive = member.recv(0);
  cancelled.cancel();
  EXPECT_TRUE(is(failure(cancelled), Errc::cancelled, member, 0));
  EXPECT_TRUE(is(failure(timed), Errc::timeout, member, 0));
  EXPECT_TRUE(is(failure(timed_receive), Errc::timeout, member, 0));
  EXPECT_FALSE(first.done());
  EXPECT_EQ(status_of(member, 0).pending_sends, 2U);

  const World host = join(shared, 0);
  finish(host.send(numbered(3), 1));
  EXPECT_EQ(number_in(receive), 3);
  EXPECT_EQ(number_in(host.recv(1)), 1);
  EXPECT_EQ(number_in(host.recv(1)), 2);
  finish(first);
  finish(second);
}

TEST_P(Conformance, ATimeoutFromBeforeTheFirstSessionStillFiresAfterIt) {
  const WorldOptions shared = options();
  const World host = join(shared, 0);
  Work<Message> receive = host.recv(1, {.timeout = 100ms});
  Work<void> send = host.send(numbered(1, large), 1, {.timeout = 100ms});
  const World member = join(shared, 1);
  EXPECT_TRUE(is(failure(receive), Errc::timeout, host, 1));
  EXPECT_TRUE(is(failure(send), Errc::timeout, host, 1));
  talk(host, member);
}

TEST_P(Conformance, OperationsEndWithoutAnybodyWaiting) {
  const auto [host, member] = form_pair(options());
  std::vector<std::future<Result<Message>>> results;
  const auto watch = [&results](Work<Message> work) {
    std::promise<Result<Message>> promise;
    results.push_back(promise.get_future());
    work.on_done([to = std::move(promise)](Result<Message> result) mutable {
      to.set_value(std::move(result));
    });
  };
  watch(host.recv(1, {.tag = 1, .timeout = 10ms}));
  watch(host.recv(1));
  watch(host.recv(1));
  member.send(numbered(1), 0).detach();
  member.send(numbered(2, 8 * mib), 0).detach();

  for (const auto& result : results) {
    ASSERT_EQ(result.wait_for(patience), std::future_status::ready);
  }
  EXPECT_TRUE(is(results[0].get().error(), Errc::timeout));
  EXPECT_EQ(number_in(results[1].get().value()), 1);
  EXPECT_EQ(number_in(results[2].get().value()), 2);
}

TEST_P(Conformance, ProgressGoesOnAfterAWaiterGivesUp) {
  const auto [host, member] = form_pair(options());
  Work<Message> receive = host.recv(1);
  EXPECT_FALSE(receive.wait_for(5ms));
  finish(member.send(numbered(1, large), 0));
  EXPECT_EQ(number_in(receive), 1);
}

TEST_P(Conformance, CancelWakesAThreadThatWaits) {
  const auto [host, member] = form_pair(options());
  Work<Message> receive = host.recv(1, {.timeout = patience});
  Work<void> send = host.send(numbered(1, large), 1, {.timeout = patience});
  auto receiver = std::async(std::launch::async, [&] { return receive.wait(); });
  auto sender = std::async(std::launch::async, [&] { return send.wait(); });
  EXPECT_EQ(receiver.wait_for(moment), std::future_status::timeout);
  receive.cancel();
  send.cancel();
  EXPECT_TRUE(is(receiver.get().error(), Errc::cancelled));
  EXPECT_TRUE(is(sender.get().error(), Errc::cancelled));
}

TEST_P(Conformance, OnReadyLeavesTheResultInTheWork) {
  const auto [host, member] = form_pair(options());
  for (const bool taken : {false, true}) {
    const Latch ready;
    ready.open();
    Work<Message> receive = host.recv(1);
    receive.on_ready([ready] { ready.pass(); });
    finish(member.send(numbered(1, large), 0));
    ready.await_arrival();
    EXPECT_TRUE(receive.done());
    if (!taken) {
      receive = {};
      receive = host.recv(1);
    }
    EXPECT_EQ(number_in(receive), 1);
  }
}

TEST_P(Conformance, AResultIsTakenOnce) {
  const auto [host, member] = form_pair(options());
  Work<Message> receive = host.recv(1);
  finish(member.send(numbered(1), 0));
  EXPECT_EQ(number_in(receive), 1);
  receive.cancel();
  EXPECT_TRUE(receive.done());
  EXPECT_TRUE(is(receive.wait().error(), Errc::invalid_argument));
  const Error error = thrown_by([&] { receive.on_done([](const Result<Message>&) {}); });
  EXPECT_TRUE(is(error, Errc::invalid_argument));

  receive = {};
  EXPECT_EQ(status_of(host, 1).queued_messages, 0U);
}

TEST_P(Conformance, ACallbackRunsOnceOnAnotherThreadAndCanStillBeCancelled) {
  struct Seen {
    std::atomic<int> calls{0};
    std::atomic<Errc> code{};
    std::atomic<std::thread::id> thread{};
  };
  const auto [host, member] = form_pair(options());
  const auto record = [](const std::shared_ptr<Seen>& seen) {
    return [seen](const Result<Message>& result) {
      seen->code = result.error().code;
      seen->thread = std::this_thread::get_id();
      ++seen->calls;
    };
  };
  const auto of_ended = std::make_shared<Seen>();
  host.recv(-1).on_done(record(of_ended));
  const auto of_pending = std::make_shared<Seen>();
  Work<Message> pending = host.recv(1, {.timeout = patience});
  pending.on_done(record(of_pending));
  pending.cancel();
  pending.cancel();
  until([&] { return of_ended->calls > 0 && of_pending->calls > 0; });
  owner(host).manager().close().value();

  EXPECT_EQ(of_ended->code.load(), Errc::invalid_argument);
  EXPECT_EQ(of_pending->code.load(), Errc::cancelled);
  for (const auto& seen : {of_ended, of_pending}) {
    EXPECT_EQ(seen->calls, 1);
    EXPECT_NE(seen->thread.load(), std::this_thread::get_id());
  }
}

TEST(EmptyHandles, FailWithInvalidArgument) {
  const Peer peer;
  EXPECT_EQ(peer.rank(), -1);
  EXPECT_FALSE(peer.connected());
  EXPECT_TRUE(is(failure(peer.send(numbered(1))), Errc::invalid_argument));
  EXPECT_TRUE(is(failure(peer.recv()), Errc::invalid_argument));
  EXPECT_TRUE(is(failure(peer.recv_into(blank(small))), Errc::invalid_argument));
  EXPECT_TRUE(is(peer.evict().error(), Errc::invalid_argument));
  EXPECT_EQ(peer.discard(0), 0U);

  const World world;
  EXPECT_TRUE(is(failure(world.send(numbered(1), 0)), Errc::invalid_argument));
  EXPECT_TRUE(is(failure(world.recv(0)), Errc::invalid_argument));
  EXPECT_TRUE(is(failure(world.wait_ready()), Errc::invalid_argument));
  EXPECT_TRUE(is(failure(Inbox().recv_any()), Errc::invalid_argument));
  EXPECT_TRUE(is(Work<void>().wait().error(), Errc::invalid_argument));
}

}  // namespace
}  // namespace manyworld::test
