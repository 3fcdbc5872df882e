// How long leaving and closing go on with no deadline, and what they say when they give up.
#include <mutex>

#include "conformance/suite.hpp"
#include "support/proxy.hpp"

namespace manyworld::test {
namespace {

constexpr Duration give_up_after = short_timeout / 2;

class CutOff : public WorldTest {
 protected:
  WorldOptions impatient(int size = 2, std::string name = "test") {
    WorldOptions made = options(size, std::move(name));
    made.inline_limit = default_inline_limit;
    made.transfer_timeout = give_up_after;
    return made;
  }

  /// Takes messages for twice as long as `leave` waits for one that is not taken.
  static int read_slowly(const World& host, const Work<void>& leave) {
    constexpr int count = 16;
    for (int i = 0; i < count; ++i) {
      EXPECT_FALSE(leave.wait_for(2 * give_up_after / count));
      EXPECT_EQ(number_in(host.recv(1)), i);
    }
    return count;
  }
};

TEST_F(CutOff, LeavingGoesOnWhileASlowReaderTakesLargeMessages) {
  const auto [host, member] = form_pair(impatient());
  for (int i = 0; i < 20; ++i) member.send(numbered(i, large), 0).detach();
  Work<void> leave = member.leave();
  for (int i = read_slowly(host, leave); i < 20; ++i) EXPECT_EQ(number_in(host.recv(1)), i);
  finish(leave);
}

// The reader takes far less than a quarter of its window, which is what it usually gives credit
// for.
TEST_F(CutOff, LeavingGoesOnWhileASlowReaderTakesSmallMessages) {
  WorldOptions narrow = impatient();
  narrow.window = 64 * kib;
  const auto [host, member] = form_pair(narrow);
  for (int i = 0; i < 500; ++i) member.send(numbered(i), 0).detach();
  Work<void> leave = member.leave();
  for (int i = read_slowly(host, leave); i < 500; ++i) ASSERT_EQ(number_in(host.recv(1)), i);
  finish(leave);
}

TEST_F(CutOff, OnlyThePeerThatTakesNothingIsGivenUp) {
  const std::vector<World> ranks = form(impatient(3));
  const Peer seen_by_stuck = ranks[2].peer(1);
  for (int i = 0; i < 17; ++i) ranks[1].send(numbered(i, large), 0).detach();
  for (int i = 0; i < 3; ++i) ranks[1].send(numbered(i, large), 2).detach();
  Work<void> leave = ranks[1].leave();
  const int taken = read_slowly(ranks[0], leave);
  EXPECT_EQ(number_in(ranks[0].recv(1)), taken);

  const Error error = failure(leave);
  EXPECT_TRUE(is(error, Errc::timeout, ranks[1], 2));
  EXPECT_TRUE(contains(error.cause, "3 sends to rank 2 were cut off: it took nothing for"));
  EXPECT_EQ(status_of(ranks[1], 2).counters.sends_lost, 3U);
  await_end(seen_by_stuck);
}

TEST_F(CutOff, APeerThatOnlySendsMakesNoProgress) {
  const auto [host, member] = form_pair(impatient());
  member.send(numbered(1, large), 0).detach();
  Work<void> leave = member.leave();
  until([&, &chatty = host] {
    (void)chatty.send(numbered(2), 1).wait();
    return leave.done();
  });
  EXPECT_TRUE(is(failure(leave), Errc::timeout, member, 0));
}

TEST_F(CutOff, APeerThatNeverJoinsIsGivenUp) {
  const World member = join(impatient(), 1);
  member.send(numbered(1), 0).detach();
  EXPECT_TRUE(contains(failure(member.leave()).cause, "did not join"));
}

TEST_F(CutOff, TwoThatLeaveGiveUpOnEachOtherAtOnce) {
  for (const std::size_t bytes : {small, large}) {
    WorldOptions narrow = impatient();
    narrow.window = 4 * kib;
    narrow.transfer_timeout = long_timeout;
    const auto [host, member] = form_pair(narrow);
    for (int i = 0; i < 40; ++i) member.send(numbered(i, bytes), 0).detach();
    Work<void> leave = member.leave();
    finish(host.leave());
    const Error error = failure(leave);
    EXPECT_TRUE(is(error, Errc::timeout, member, 0));
    EXPECT_TRUE(contains(error.cause, "left without receiving"));
  }
}

TEST_F(CutOff, APeerThatIsLostMeanwhileCountsToo) {
  WorldOptions on_tcp = options();
  on_tcp.backend = Backend::tcp;
  const Port& port = reserve_port();
  on_tcp.address = port.address();
  const World host = join(on_tcp, 0);
  Proxy network(port.number());
  on_tcp.address = network.address();
  const World member = join(on_tcp, 1);
  member.send(numbered(1, large), 0).detach();
  await_queued(host, 1, 1);
  Work<void> leave = member.leave();
  network.set(Proxy::Mode::cut);
  EXPECT_TRUE(contains(failure(leave).cause, "1 send to rank 0 was cut off: rank 0 lost"));
}

TEST_F(CutOff, ACollectiveThatNobodyWaitsForCountsToo) {
  const auto [host, member] = form_pair(impatient());
  member.barrier().detach();
  EXPECT_TRUE(contains(failure(member.leave()).cause, "collectives"));
}

TEST_F(CutOff, NothingIsReportedIfNothingWasOwed) {
  const auto [host, member] = form_pair(impatient());
  finish(member.send(numbered(1), 0));
  finish(member.leave({.timeout = 0s}));
  EXPECT_EQ(number_in(host.recv(1)), 1);
}

TEST_F(CutOff, ALeaveThatNobodyReadsWritesToTheLog) {
  const auto [host, member] = form_pair(impatient());
  member.send(numbered(1, large), 0).detach();
  (void)member.leave({.timeout = 0s});
  until([&, &left = member] { return owner(left).warnings("was cut off") == 1; });
}

TEST_F(CutOff, CloseNamesEachWorldAndCanBeInterrupted) {
  TestManager& sender = start();
  for (const char* name : {"one", "two"}) {
    sender.join(options(2, name), 0).send(numbered(1), 1).detach();
  }
  int calls = 0;
  const Error error = sender.manager().close({}, [&] { return ++calls == 2; }).error();
  EXPECT_EQ(calls, 2);
  EXPECT_TRUE(is(error, Errc::timeout));
  EXPECT_TRUE(contains(error.message(), "\"one\""));
  EXPECT_TRUE(contains(error.message(), "\"two\""));
  EXPECT_TRUE(sender.manager().close());
  EXPECT_EQ(sender.warnings(), 0U);
}

TEST_F(CutOff, TheDestructorWritesToTheLog) {
  std::mutex mutex;
  std::vector<std::string> errors;
  const auto keep_errors = [&](LogLevel level, std::string_view line) {
    const std::lock_guard lock(mutex);
    if (level == LogLevel::error) errors.emplace_back(line);
  };
  WorldManager({.log = keep_errors}).join(impatient()).send(numbered(1), 1).detach();
  const std::lock_guard lock(mutex);
  ASSERT_EQ(errors.size(), 1U);
  EXPECT_TRUE(contains(errors[0], "1 send to rank 1 was cut off"));
}

}  // namespace
}  // namespace manyworld::test
