// Sends and receives whose Works are dropped: what reaches the peer, and what the log says.
#include <array>
#include <list>
#include <tuple>

#include "conformance/suite.hpp"

namespace manyworld::test {
namespace {

TEST_P(Matching, ABufferCanBeRefilledOnceItsSendIsDropped) {
  WorldOptions narrow = options();
  narrow.window = 4 * kib;
  const auto [host, member] = form_pair(narrow);
  constexpr int count = 12;
  for (const std::size_t bytes : {kib, large}) {
    const Tensor buffer = blank(bytes);
    // The first ones are dropped in mid-transfer, and the others while they wait.
    std::array early{host.recv(1), host.recv(1), host.recv(1)};
    for (int i = 0; i < count; ++i) {
      buffer.copy_from(numbered(i, bytes));
      (void)member.send(buffer, 0);
    }
    fill_bytes(buffer, 0);
    for (std::size_t i = 0; i < count; ++i) {
      ASSERT_EQ(i < early.size() ? number_in(early.at(i)) : number_in(host.recv(1)), i);
    }
  }
}

TEST_P(Conformance, TheLastMessageAndLossOfAnAcceptedWorldCanBePutBackAfterItHasClosed) {
  const WorldOptions shared = options();
  TestManager& leader = start();
  leader.manager().accept({"*", 2, shared.address, shared});
  const World member = join(shared, 1);
  std::array untaken{leader.manager().recv_any(), leader.manager().recv_any(),
                     leader.manager().recv_any()};
  for (const int number : {1, 2}) finish(member.send(numbered(number), 0));
  finish(member.leave());
  leader.await(EventKind::closed);
  for (const std::size_t i : {2U, 1U, 0U}) untaken.at(i) = {};
  (void)leader.manager().recv_any();

  for (const int number : {1, 2}) EXPECT_EQ(number_in(leader.manager().recv_any()), number);
  EXPECT_TRUE(is(failure(leader.manager().recv_any()), Errc::peer_left));
  EXPECT_FALSE(leader.manager().recv_any().done());
}

/// An accepted world whose member has left, with two finished receives that nobody has read.
class UnreadAtTheEnd : public WorldTest {
 protected:
  void SetUp() override {
    WorldTest::SetUp();
    shared = options();
    leader.manager().accept({"*", 2, shared.address, shared, /*max_worlds=*/1});
    const World member = join(shared, 1);
    accepted = leader.await(EventKind::peer_joined).world;
    unread = {accepted.recv(1), accepted.recv(1)};
    for (const int number : {1, 2}) finish(member.send(numbered(number), 0));
    ASSERT_TRUE(unread[1].wait_for(patience));
    finish(member.leave());
    leader.await(EventKind::peer_left);
  }

  void drop_once_closed() {
    leader.await(EventKind::closed);
    for (const std::size_t i : {1U, 0U}) unread.at(i) = {};
  }
  void expect_both_by_rank(Errc then) const {
    EXPECT_TRUE(is(failure(accepted.recv(1, {.tag = 7})), then));
    for (const int number : {1, 2}) EXPECT_EQ(number_in(accepted.recv(1)), number);
    EXPECT_TRUE(is(failure(accepted.recv(1)), then));
  }

  TestManager& leader = start();
  WorldOptions shared;
  World accepted;
  std::array<Work<Message>, 2> unread;
};

TEST_F(UnreadAtTheEnd, MessagesGoToTheNextReceivesByRank) {
  EXPECT_TRUE(is(failure(accepted.recv(1)), Errc::peer_left));
  drop_once_closed();
  expect_both_by_rank(Errc::closed);
}

TEST_F(UnreadAtTheEnd, MessagesOutliveAWorldThatMadeRoomForAnother) {
  shared.name = "newcomer";
  finish(join(shared, 1).wait_ready());
  drop_once_closed();
  expect_both_by_rank(Errc::peer_left);
}

TEST_F(UnreadAtTheEnd, MessagesGoToAnInboxThatIsInUse) {
  const Error loss = failure(leader.manager().recv_any());
  EXPECT_TRUE(is(loss, Errc::peer_left));
  drop_once_closed();
  for (const int number : {1, 2}) {
    const Message message = finish(leader.manager().recv_any());
    EXPECT_EQ(number_in(message.tensors.at(0)), number);
    EXPECT_EQ(message.from, loss.peer);
  }
  EXPECT_FALSE(leader.manager().recv_any().done());
}

TEST_F(UnreadAtTheEnd, AMessageGoesToARecvAnyThatIsWaiting) {
  EXPECT_TRUE(is(failure(leader.manager().recv_any()), Errc::peer_left));
  leader.await(EventKind::closed);
  Work<Message> waiting = leader.manager().recv_any();
  unread[0] = {};
  EXPECT_EQ(number_in(waiting), 1);
}

TEST_F(UnreadAtTheEnd, MessagesAreThrownAwayByALeave) {
  finish(accepted.leave());
  drop_once_closed();
  EXPECT_TRUE(is(failure(accepted.recv(1)), Errc::closed));
}

TEST_P(Conformance, ARecvIntoDroppedInMidTransferFreesItsBufferAndLosesNothing) {
  const auto [host, member] = form_pair(options());
  constexpr std::size_t bytes = 16 * mib;
  const Tensor buffer = blank(bytes);
  // A receive that has ended before the drop keeps its message, so it may take several tries.
  int number = 0;
  until([&, &receiver = host, &sender = member] {
    sender.send(numbered(++number, bytes), 0).detach();
    sender.send(numbered(-number), 0).detach();
    await_queued(receiver, 1, 2);
    (void)receiver.recv_into(buffer, 1);
    fill_bytes(buffer, 0);
    const int next = number_in(receiver.recv(1));
    if (next == -number) return false;
    EXPECT_EQ(next, number);
    EXPECT_EQ(number_in(receiver.recv(1)), -number);
    return true;
  });
  EXPECT_TRUE(all_bytes_are(buffer, 0));
}

TEST_P(Conformance, ADroppedSendThatIsRefusedIsLoggedOnce) {
  const auto [host, member] = form_pair(options());
  EXPECT_TRUE(is(failure(member.send(numbered(1), 7)), Errc::invalid_argument));
  for (int i = 0; i < 3; ++i) (void)member.send(numbered(1), 5);
  owner(member).manager().close().value();
  EXPECT_EQ(owner(member).warnings("nobody waited for"), 1U);
  EXPECT_EQ(owner(member).warnings("rank 5 is out of range"), 1U);
}

/// Rank 0 has been replaced, and rank 1's program has not been told.
class UnreportedLoss : public RouteTest {
 protected:
  void SetUp() override {
    RouteTest::SetUp();
    if (IsSkipped()) return;
    shared = options();
    std::tie(host, member) = form_pair(shared);
    replace_host();
  }

  void lose_host() {
    const Peer old = member.peer(0);
    finish(host.leave());
    await_end(old);
  }
  void restart_host() {
    host = join(shared, 0);
    await_peer(member, 0);
  }
  void replace_host() {
    lose_host();
    restart_host();
  }
  [[nodiscard]] std::uint64_t lost() const { return status_of(member, 0).counters.sends_lost; }

  WorldOptions shared;
  World host;
  World member;
};

INSTANTIATE_TEST_SUITE_P(, UnreportedLoss, ::testing::ValuesIn(every_route()),
                         ::testing::PrintToStringParamName());

TEST_P(UnreportedLoss, DroppedSendsReachTheReplacementInOrder) {
  int sent = 0;
  const auto send = [&] {
    const Tensor buffer = numbered(sent, sent % 4 == 0 ? large : small);
    ++sent;
    Work<void> work = member.send(buffer, 0);
    EXPECT_TRUE(work.done());
    fill_bytes(buffer, 0);
    return work;
  };
  (void)send();
  send().detach();
  {
    Work<void> last;  // Each is dropped after the next has been made.
    for (int i = 0; i < 4; ++i) last = send();
  }
  std::list<Work<void>> kept;
  for (int i = 0; i < 4; ++i) kept.push_back(send());
  while (!kept.empty()) kept.pop_back();

  for (int i = 0; i < sent; ++i) ASSERT_EQ(number_in(host.recv(1)), i);
  EXPECT_EQ(lost(), 0U);
  EXPECT_TRUE(is(failure(member.recv(0)), Errc::peer_left));
  talk(host, member);
}

TEST_P(UnreportedLoss, ASendWhoseResultIsReadIsNeverDelivered) {
  member.send(numbered(1), 0).detach();
  Work<void> read = member.send(numbered(-1), 0);
  Work<void> read_later = member.send(numbered(-2), 0);
  Work<void> dropped_later = member.send(numbered(-3), 0);
  member.send(numbered(2), 0).detach();
  EXPECT_TRUE(is(failure(read), Errc::peer_left, member, 0));
  Work<void> retry = member.send(numbered(3), 0);
  EXPECT_TRUE(is(failure(read_later), Errc::peer_left, member, 0));
  dropped_later = {};

  for (const int number : {1, 2, 3}) EXPECT_EQ(number_in(host.recv(1)), number);
  finish(retry);
  EXPECT_EQ(lost(), 1U);
  talk(host, member);
}

TEST_P(UnreportedLoss, ACancelledSendIsNeverDelivered) {
  member.send(numbered(-1), 0).cancel();
  member.send(numbered(1), 0).detach();
  EXPECT_EQ(number_in(host.recv(1)), 1);
  EXPECT_EQ(lost(), 0U);
}

TEST_P(UnreportedLoss, AWorkThatIsKeptUnreadDoesNotHoldUpLaterSends) {
  Work<void> kept = member.send(numbered(-1), 0);
  member.send(numbered(1), 0).detach();
  EXPECT_EQ(number_in(host.recv(1)), 1);
  EXPECT_TRUE(is(failure(kept), Errc::peer_left));
  talk(host, member);
}

TEST_P(UnreportedLoss, LeavingDeliversTheSendsThatAreStillUnread) {
  Work<void> first = member.send(numbered(1), 0);
  const Work<void> never_read = member.send(numbered(2, large), 0);
  Work<void> leave = member.leave();
  EXPECT_FALSE(never_read.done());
  for (const int number : {1, 2}) EXPECT_EQ(number_in(host.recv(1)), number);
  finish(leave);
  finish(first);
}

TEST_P(UnreportedLoss, LeavingReportsAnUnreadSendThatWasOvertaken) {
  const Work<void> kept = member.send(numbered(-1), 0);
  member.send(numbered(1), 0).detach();
  EXPECT_EQ(number_in(host.recv(1)), 1);
  EXPECT_TRUE(contains(failure(member.leave()).cause, "1 send to rank 0 was cut off"));
}

TEST_P(UnreportedLoss, SendsThatAreLostAreCountedAndLogged) {
  member.send(numbered(-1, large), 0).detach();
  await_queued(host, 1, 1);
  lose_host();
  until([&] { return owner(member).warnings("1 send to rank 0 that nobody waited for") == 1; });
  for (int i = 0; i < 3; ++i) member.send(numbered(-2), 0).detach();
  EXPECT_EQ(lost(), 4U);

  restart_host();
  until([&] { return owner(member).warnings("to rank 0 that nobody waited for") >= 2; });
  member.send(numbered(1), 0).detach();
  EXPECT_EQ(number_in(host.recv(1)), 1);
  EXPECT_EQ(lost(), 4U);
}

}  // namespace
}  // namespace manyworld::test
