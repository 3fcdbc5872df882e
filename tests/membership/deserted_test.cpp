// Accepted worlds whose members are gone, at a host that has never called `recv_any`.
#include "support/driven_process.hpp"
#include "support/fixture.hpp"

namespace manyworld::test {
namespace {

class Deserted : public WorldTest {
 protected:
  void accept(std::size_t max_worlds, int size = 2) {
    shared = options(size);
    shared.inline_limit = default_inline_limit;
    host.manager().accept({"*", size, shared.address, shared, max_worlds});
  }
  [[nodiscard]] WorldOptions client(const std::string& name) const {
    WorldOptions named = shared;
    named.name = name;
    return named;
  }
  /// The host's world, once it has a session with `rank`.
  World await_accepted(const std::string& name, int rank = 1) {
    World world;
    until([&] { return (world = host.manager().find(name)) && world.peer(rank); });
    return world;
  }
  World come_and_go(const std::string& name) {
    const World member = clients.join(client(name), 1);
    finish(member.wait_ready());
    World accepted = await_accepted(name);
    const Peer peer = accepted.peer(1);
    finish(member.leave());
    await_end(peer);
    return accepted;
  }
  World come_and_crash(const std::string& name) {
    DrivenProcess member(client(name), 1);
    World accepted = await_accepted(name);
    const Peer peer = accepted.peer(1);
    member.kill();
    await_end(peer);
    return accepted;
  }

  TestManager& host = start();
  TestManager& clients = start();
  WorldOptions shared;
};

TEST_F(Deserted, OnlyTheLatestGoodbyesKeepTheirWorldsAndTheInboxStillGetsAll) {
  constexpr std::size_t count = 100;
  constexpr std::size_t kept = 64;
  accept(16384);
  const World lost = come_and_crash("lost");
  for (std::size_t i = 0; i < count; ++i) come_and_go(std::to_string(i));
  host.await(EventKind::closed, count - kept);
  EXPECT_EQ(host.manager().status().worlds.size(), kept + 1);
  EXPECT_EQ(host.manager().find("lost"), lost);

  std::map<std::string, Errc> ends;
  for (std::size_t i = 0; i <= count; ++i) {
    const Error end = failure(host.manager().recv_any());
    EXPECT_EQ(end.peer.world_name(), end.world);
    EXPECT_EQ(end.code, end.world == "lost" ? Errc::peer_lost : Errc::peer_left);
    ends[end.world] = end.code;
  }
  EXPECT_EQ(ends.size(), count + 1);
  EXPECT_FALSE(host.manager().recv_any().done());
}

TEST_F(Deserted, AWorldThatMakesRoomStillReportsItsLossByRankAndToTheInbox) {
  accept(2);
  const World lost = come_and_crash("lost");
  const World left = come_and_go("left");
  finish(clients.join(client("first"), 1).wait_ready());
  await_closed(left);
  EXPECT_FALSE(lost.status().closed);
  finish(clients.join(client("second"), 1).wait_ready());
  await_closed(lost);

  EXPECT_TRUE(is(failure(lost.send(numbered(1), 1)), Errc::peer_lost, lost, 1));
  EXPECT_TRUE(is(failure(left.recv(1)), Errc::peer_left, left, 1));
  EXPECT_TRUE(is(failure(host.manager().recv_any()), Errc::peer_left, left, 1));
  EXPECT_TRUE(is(failure(host.manager().recv_any()), Errc::peer_lost, lost, 1));
}

TEST_F(Deserted, UnreadMessagesKeepTheirWorldUntilTheyAreTaken) {
  accept(1);
  const World member = clients.join(client("writer"), 1);
  finish(member.send(numbered(7), 0));
  finish(member.leave());
  const World accepted = host.await(EventKind::peer_left).world;

  const World next = clients.join(client("next"), 1);
  await_reason(next, "1 of them only hold messages");
  until([&] { return host.warnings("max_worlds") != 0; });
  EXPECT_EQ(number_in(accepted.recv(1)), 7);
  finish(next.wait_ready());
}

TEST_F(Deserted, AWorldStaysWhileAnyMemberIsThereOrOnceOneIsBack) {
  accept(1, 3);
  const World first = clients.join(client("group"), 1);
  const World accepted = await_accepted("group");
  await_peer(first, 0);
  finish(first.leave());
  host.await(EventKind::peer_left);
  const World second = join(client("group"), 2);
  EXPECT_EQ(await_accepted("group", 2), accepted);

  await_reason(clients.join(client("next"), 1), "max_worlds");
  talk(accepted, second);
}

}  // namespace
}  // namespace manyworld::test
