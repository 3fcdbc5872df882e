// A faulty network between two members, played by a proxy, and members that cannot share memory.
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <future>

#include "chaos/suite.hpp"
#include "support/proxy.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

using enum EventKind;

class Network : public WorldTest {
 protected:
  /// On TCP all of a session's bytes pass through the proxy.
  WorldOptions tcp_options(int size, Duration timeout = long_timeout) {
    WorldOptions result = options(size);
    result.backend = Backend::tcp;
    result.timeout = timeout;
    return result;
  }

  /// Joins as `rank`, listening behind the proxy, where higher ranks dial.
  World join_behind_proxy(WorldOptions options, int rank) {
    options.listen_address = behind.address();
    (rank == 0 ? options.address : options.advertise_address) = proxy.address();
    return join(options, rank);
  }

  World join_through_proxy(WorldOptions options, int rank) {
    options.address = proxy.address();
    return join(options, rank);
  }

  /// Cuts ranks 1 and 2 apart while both reach the host, and then mends the cut.
  void check_partition(Proxy::Mode fault, Duration timeout) {
    const WorldOptions shared = tcp_options(3, timeout);
    const std::vector<World> ranks{join(shared, 0), join_behind_proxy(shared, 1), join(shared, 2)};
    for (const World& world : ranks) finish(world.wait_ready());
    const std::optional<Epoch> epoch = ranks[0].status().epoch;
    const Peer before = ranks[2].peer(1);

    proxy.set(fault);
    EXPECT_TRUE(is(failure(ranks[1].recv(2)), Errc::peer_lost, ranks[1], 2));
    EXPECT_TRUE(is(failure(ranks[2].recv(1)), Errc::peer_lost, ranks[2], 1));
    talk(ranks[0], ranks[1]);
    talk(ranks[0], ranks[2]);
    EXPECT_TRUE(contains(ranks[2].status().reason, "rank 1"));

    proxy.set(Proxy::Mode::open);
    for (const World& world : ranks) finish(world.wait_ready());
    talk(ranks[1], ranks[2]);
    EXPECT_EQ(await_peer(ranks[2], 1, before).incarnation(), before.incarnation());
    EXPECT_EQ(ranks[0].status().epoch, epoch);
    EXPECT_EQ(owner(ranks[0]).event_kinds(), (std::vector{peer_joined, peer_joined, formed}));
  }

  const Port& behind = reserve_port();
  Proxy proxy{behind.number()};
};

TEST_F(Network, ACutBetweenTwoMembersIsTheirsAloneAndHeals) {
  check_partition(Proxy::Mode::cut, long_timeout);
}

TEST_F(Network, ASilentPartitionBetweenTwoMembersIsTheirsAloneAndHeals) {
  check_partition(Proxy::Mode::silent, short_timeout);
}

TEST_F(Network, AMemberCutFromTheHostKeepsItsOtherSessions) {
  const WorldOptions shared = tcp_options(3);
  WorldOptions direct = shared;
  direct.address = behind.address();
  const World host = join_behind_proxy(shared, 0);
  const World near = join(direct, 1);
  const World far = join_through_proxy(shared, 2);
  for (const World& world : {host, near, far}) finish(world.wait_ready());
  const Peer between = near.peer(2);

  proxy.set(Proxy::Mode::cut);
  EXPECT_TRUE(is(failure(host.recv(2)), Errc::peer_lost));
  EXPECT_TRUE(is(failure(far.recv(0)), Errc::peer_lost));
  talk(host, near);
  talk(near, far);
  proxy.set(Proxy::Mode::open);
  for (const World& world : {host, far}) finish(world.wait_ready());
  talk(host, far);
  EXPECT_TRUE(between.connected());
}

TEST_F(Network, AMemberSupersedesItsOwnHalfOpenSession) {
  const WorldOptions shared = tcp_options(2);
  const World host = join_behind_proxy(shared, 0);
  const World member = join_through_proxy(shared, 1);
  talk(host, member);
  const Peer before = host.peer(1);

  proxy.leave_half_open();
  EXPECT_EQ(await_peer(host, 1, before).incarnation(), before.incarnation());
  EXPECT_TRUE(is(failure(host.recv(1)), Errc::peer_lost));
  EXPECT_TRUE(is(failure(member.recv(0)), Errc::peer_lost));
  finish(member.wait_ready());
  await_peer(member, 0);
  talk(host, member);
}

TEST_F(Network, AfterAPowerCutTheReplacementGetsInOnceTheOldSessionTimesOut) {
  WorldOptions shared = tcp_options(2, short_timeout);
  const World host = join_behind_proxy(shared, 0);
  shared.address = proxy.address();
  DrivenProcess victim = start_process(shared, 1, host);
  proxy.set(Proxy::Mode::silent);
  victim.freeze();  // The kernel would report its death, which a machine without power cannot.

  shared.address = behind.address();
  const World replacement = join(shared, 1);
  EXPECT_TRUE(contains(failure(host.recv(1)).cause, "silent"));
  await_peer(host, 1);
  talk(host, replacement);
}

TEST_F(Network, AnEvictedMemberThatMissedTheNoticeIsToldWhenItRedials) {
  const WorldOptions shared = tcp_options(2);
  const World host = join_behind_proxy(shared, 0);
  const World member = join_through_proxy(shared, 1);
  talk(host, member);
  proxy.set(Proxy::Mode::silent);
  host.evict(1).value();
  proxy.set(Proxy::Mode::cut);
  owner(member).await(peer_lost);

  proxy.set(Proxy::Mode::open);
  EXPECT_TRUE(is(await_closed(member), Errc::evicted));
  EXPECT_EQ(status_of(host, 1).counters.sessions, 1U);
}

TEST_F(Network, ASlowTransferOutlastsBothTimeoutsWhileItMakesProgress) {
  WorldOptions shared = tcp_options(2, short_timeout);
  shared.transfer_timeout = short_timeout;
  const World host = join_behind_proxy(shared, 0);
  const World member = join_through_proxy(shared, 1);
  talk(host, member);

  proxy.set(Proxy::Mode::slow);
  const auto started = std::chrono::steady_clock::now();
  const auto bytes = static_cast<std::size_t>(48 * mib * (short_timeout / 1s));
  Work<void> send = member.send(numbered(1, bytes), 0);
  EXPECT_EQ(number_in(host.recv(1)), 1);
  finish(send);
  EXPECT_GT(std::chrono::steady_clock::now() - started, short_timeout);
}

TEST_F(Network, WithNoWindowToSpareAnOfferedSendWaitsForTheReceiversAnswer) {
  WorldOptions shared = tcp_options(2);
  shared.prefetch_limit = 0;
  shared.inline_limit = 0;
  const World host = join_behind_proxy(shared, 0);
  const World member = join_through_proxy(shared, 1);
  Work<Message> receive = host.recv(1);
  talk(host, member);
  proxy.set(Proxy::Mode::silent);
  Work<void> send = member.send(numbered(1), 0);
  EXPECT_FALSE(send.wait_for(moment));
  proxy.set(Proxy::Mode::cut);
  EXPECT_TRUE(is(failure(send), Errc::peer_lost));
  EXPECT_TRUE(is(failure(receive), Errc::peer_lost));
}

/// Moves the calling thread, and the threads that it starts, to a network with only a loopback.
bool enter_private_network() {
  if (::unshare(CLONE_NEWNET) != 0) return false;
  const Socket control(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  ifreq request{};
  std::string_view("lo").copy(request.ifr_name, IFNAMSIZ);
  request.ifr_flags = IFF_UP;
  return ::ioctl(control.descriptor(), SIOCSIFFLAGS, &request) == 0;
}

TEST_F(Network, AcrossNetworkNamespacesMemoryIsSharedOnlyThroughASocketDirectory) {
  const TemporaryDirectory volume;
  // Without the directory, the member counts as one on another machine.
  const Variable token("MANYWORLD_TOKEN", "a secret");
  for (const Route expected : {Route::tcp, Route::shm}) {
    WorldOptions shared = options();
    if (expected == Route::shm) shared.socket_directory = volume.path();
    const World host = join_behind_proxy(shared, 0);
    const auto join_from_a_container = [&] {
      if (!enter_private_network()) return World();
      proxy.listen_here();
      World member = join_through_proxy(shared, 1);
      finish(member.wait_ready());
      return member;
    };
    const World member = std::async(std::launch::async, join_from_a_container).get();
    if (!member) GTEST_SKIP() << "this process may not make a network namespace";

    talk(host, member);
    for (const PeerStatus& status : {status_of(host, 1), status_of(member, 0)}) {
      EXPECT_EQ(status.link, expected) << status.route_reason;
      EXPECT_EQ(status.counters.bytes.at(expected).sent, small + large);
      EXPECT_FALSE(status.route_reason.empty());
    }
    finish(member.leave());
    finish(host.leave());
  }
}

using SharedMemory = WorldTest;

TEST_F(SharedMemory, ThatIsForbiddenMeansTcpAndStatusSaysWhy) {
  DrivenProcess confined;
  if (confined.run("forbid_memfd") == 0) GTEST_SKIP() << "seccomp is not available";
  // One side makes the memory, so the world falls back in at least one of the two roles.
  int fallbacks = 0;
  for (const int rank : {0, 1}) {
    const WorldOptions shared = options(2, "rank " + std::to_string(rank));
    const World world = join(shared, 1 - rank);
    confined.join(shared, rank);
    talk(world, confined, rank);
    const PeerStatus status = status_of(world, rank);
    EXPECT_EQ(status.counters.bytes.at(status.link).sent, small + large);
    if (status.link == Route::tcp) {
      ++fallbacks;
      EXPECT_TRUE(contains(status.route_reason, "shared memory"));
    }
  }
  EXPECT_GT(fallbacks, 0);
}

}  // namespace
}  // namespace manyworld::test
