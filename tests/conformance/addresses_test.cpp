// Names, address families, listening and advertising, and when memory is shared.
#include <unistd.h>

#include <array>

#include "conformance/suite.hpp"
#include "support/names.hpp"
#include "support/proxy.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

WorldOptions at(WorldOptions options, std::string address, std::string listen_address = {}) {
  options.address = std::move(address);
  options.listen_address = std::move(listen_address);
  return options;
}

TEST_P(Conformance, WorldsFormOverIpv6) {
  if (!has_ipv6()) GTEST_SKIP() << "this machine has no ::1";
  const std::vector<World> ranks = form(at(options(3), reserve_port().address("[::1]")));
  talk(ranks[0], ranks[1]);
  talk(ranks[1], ranks[2]);
  EXPECT_TRUE(contains(status_of(ranks[2], 1).address, "[::1]:"));
}

TEST_P(Conformance, TheMachinesOwnNameIsNeverConsulted) {
  std::array<char, 256> own_name{};
  ASSERT_EQ(::gethostname(own_name.data(), own_name.size() - 1), 0);
  const Names names;
  const std::vector<World> ranks = form(options(3));
  talk(ranks[1], ranks[2]);
  EXPECT_EQ(names.lookups(own_name.data()), 0);
  EXPECT_TRUE(contains(status_of(ranks[2], 1).address, "127.0.0.1:"));
}

TEST_P(Conformance, TheHostsNameMayResolveLateAndThenMove) {
  Names names;
  const Port& port = reserve_port();
  const WorldOptions by_name = at(options(), port.address("leader.test"));
  const World member = join(by_name, 1);
  until([&] { return names.lookups("leader.test") > 1; });
  const Error error = failure(member.wait_ready({.timeout = 1ms}));
  EXPECT_TRUE(is(error, Errc::timeout));
  EXPECT_TRUE(contains(error.cause, "rank 0"));
  EXPECT_TRUE(contains(error.cause, "leader.test"));

  for (const char* home : {"127.0.0.2", "127.0.0.3"}) {
    const World host = join(at(by_name, by_name.address, home), 0);
    names.set("leader.test", {home});
    await_peer(member, 0);
    talk(host, member);
    finish(host.leave());
    EXPECT_TRUE(is(failure(member.recv(0)), Errc::peer_left));
  }
}

TEST_P(Conformance, WithoutSharedMemoryOnEitherSideTheLinkIsTcpAndStatusSaysWhy) {
  for (const int refuser : {0, 1}) {
    TestManager first;
    TestManager second;
    WorldOptions shared = options();
    shared.shared_memory = refuser != 0;
    const World host = first.join(shared, 0);
    shared.shared_memory = refuser != 1;
    const World member = second.join(shared, 1);
    talk(host, member);

    const Route usual = GetParam().payload;
    const Route payload = usual == Route::shm || usual == Route::cuda_ipc ? Route::tcp : usual;
    for (const PeerStatus& status : {status_of(host, 1), status_of(member, 0)}) {
      EXPECT_EQ(status.link, Route::tcp);
      EXPECT_FALSE(status.route_reason.empty());
      EXPECT_EQ(status.counters.bytes.size(), 1U);
      EXPECT_EQ(status.counters.bytes.at(payload).sent, small + large);
    }
  }
}

class Addresses : public WorldTest {
 protected:
  Names names;
  const Port& port = reserve_port();
};

TEST_F(Addresses, PortZeroGetsAFreePort) {
  const World host = join(at(options(), "127.0.0.1:0"), 0);
  EXPECT_NE(host.address(), "127.0.0.1:0");
  EXPECT_EQ(owner(host).manager().status().listeners, std::vector{host.address()});
  const World member = join(at(options(), host.address()), 1);
  talk(host, member);
  finish(member.leave());
}

TEST_F(Addresses, ABareIpv6AddressMeansTheDefaultPort) {
  if (!has_ipv6()) GTEST_SKIP() << "this machine has no ::1";
  const WorldOptions bare = at(options(), "::1");
  World host;
  try {
    host = join(bare, 0);
  } catch (const Exception& exception) {
    ASSERT_EQ(exception.code(), Errc::address_in_use) << exception.what();
    GTEST_SKIP() << "something else has the default port";
  }
  EXPECT_EQ(host.address(), "[::1]:" + std::to_string(default_port));
  const World member = join(bare, 1);
  talk(host, member);
  finish(member.leave());
}

TEST_F(Addresses, AHostOnLocalhostIsReachedByBothFamilies) {
  if (!has_ipv6()) GTEST_SKIP() << "this machine has no ::1";
  names.set("localhost", {"::1", "127.0.0.1"});
  const WorldOptions shared = at(options(4), port.address("localhost"));
  const std::vector<World> ranks{join(shared, 0), join(shared, 1),
                                 join(at(shared, port.address("127.0.0.1")), 2),
                                 join(at(shared, port.address("[::1]")), 3)};
  for (const World& world : ranks) finish(world.wait_ready());
  talk(ranks[2], ranks[3]);
}

TEST_F(Addresses, EveryRecordOfANameIsTried) {
  names.set("leader.test", {"::1", "127.0.0.2", "127.0.0.1"});
  const WorldOptions shared = at(options(), port.address("leader.test"), "127.0.0.1");
  const auto [host, member] = form_pair(shared);
  talk(host, member);
}

TEST_F(Addresses, ARecordThatAcceptsAndSaysNothingIsPassedOver) {
  const Socket frozen = Socket::listen(port.number());
  names.set("leader.test", {"127.0.0.1", "127.0.0.2"});
  WorldOptions shared = at(options(), port.address("leader.test"), "127.0.0.2");
  shared.timeout = short_timeout;
  const auto [host, member] = form_pair(shared);
  EXPECT_TRUE(frozen.accept());
}

TEST_F(Addresses, AHostWhoseAddressIsNotItsOwnListensOnAllInterfaces) {
  // As a pod behind a Service, whose name need not even resolve there.
  const World host = join(at(options(), port.address("service.test")), 0);
  EXPECT_EQ(host.address(), port.address("service.test"));
  talk(host, join(at(options(), port.address("127.0.0.5")), 1));
}

TEST_F(Addresses, AHostOnOneAddressListensOnNoOther) {
  join(at(options(), port.address("127.0.0.2")), 0);
  const World member = join(at(options(), port.address("127.0.0.1")), 1);
  await_reason(member, "refused");
  const Error error = failure(member.wait_ready({.timeout = 1ms}));
  EXPECT_TRUE(contains(error.cause, "rank 0"));
  EXPECT_TRUE(contains(error.cause, port.address()));
  EXPECT_TRUE(contains(error.cause, "refused"));
}

TEST_F(Addresses, AHostMayListenOnAnotherPortThanMembersDial) {
  const Proxy service(port.number());
  const WorldOptions shared = at(options(), service.address());
  talk(join(at(shared, shared.address, port.address()), 0), join(shared, 1));
}

TEST_F(Addresses, AMemberMayAdvertiseANameWithoutAPort) {
  names.set("worker.test", {"127.0.0.4"});
  const WorldOptions shared = options(3);
  WorldOptions advertising = at(shared, shared.address, "127.0.0.4");
  advertising.advertise_address = "worker.test";
  join(shared, 0);
  talk(join(advertising, 1), join(shared, 2));
  EXPECT_GT(names.lookups("worker.test"), 0);
}

TEST_F(Addresses, ASlowResolverHoldsUpNeitherOtherWorldsNorLeaving) {
  const Latch latch;
  names.hold("slow.test", latch);
  TestManager& worker = start();
  const World waiting = worker.join(at(options(2, "slow"), port.address("slow.test")), 1);
  latch.await_arrival();

  const WorldOptions by_name = at(options(), port.address("localhost"));
  talk(join(by_name, 0), worker.join(by_name, 1));
  finish(waiting.leave());
  latch.open();
}

TEST_F(Addresses, ADialThatReachesAnotherJobsMemberJoinsNothing) {
  // Two jobs use the same world name, and one's rank 1 advertises where the other's listens.
  const WorldOptions theirs = options(3);
  const World their_host = join(theirs, 0);
  const World their_first = join(at(theirs, theirs.address, port.address()), 1);
  await_peer(their_first, 0);

  const WorldOptions ours = options(3);
  WorldOptions misleading = ours;
  misleading.advertise_address = port.address();
  join(ours, 0);
  join(misleading, 1);
  const World our_second = join(ours, 2);
  until([&] { return contains(status_of(our_second, 1).reason, port.address()); });

  EXPECT_FALSE(our_second.peer(1) || our_second.status().closed);
  EXPECT_EQ(status_of(their_first, 2).counters.sessions, 0U);
  talk(their_first, join(theirs, 2));
}

TEST_F(Addresses, AMemberThatDialsItselfKeepsWaiting) {
  TestManager& confused = start();
  confused.join(at(options(2, "other"), port.address()), 0);
  const World member = confused.join(at(options(3), port.address(), port.address()), 1);
  EXPECT_TRUE(is(failure(member.wait_ready({.timeout = 100ms})), Errc::timeout));
  EXPECT_EQ(confused.count(EventKind::peer_joined), 0U);
}

using SocketDirectory = WorldTest;

TEST_F(SocketDirectory, GivesSharedMemoryAndIsLeftEmpty) {
  const TemporaryDirectory directory;
  WorldOptions shared = options();
  shared.socket_directory = directory.path();
  const auto [host, member] = form_pair(shared);
  talk(host, member);
  EXPECT_EQ(status_of(host, 1).counters.bytes.at(Route::shm).sent, small + large);
  finish(member.leave());
  finish(host.leave());
  EXPECT_TRUE(directory.empty());
}

TEST_F(SocketDirectory, ThatCannotBeUsedDoesNotStopTheWorld) {
  const TemporaryDirectory directory;
  for (const std::string& name : {std::string("/missing"), "/" + std::string(200, 'x')}) {
    WorldOptions shared = options();
    shared.socket_directory = directory.path() + name;
    const auto [host, member] = form_pair(shared);
    talk(host, member);
    EXPECT_FALSE(status_of(host, 1).route_reason.empty());
  }
}

}  // namespace
}  // namespace manyworld::test
