// A real manager shakes hands with members that hesitate, lie or come from another build.
#include "wire_fixture.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

bool mentions(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

Errc closing_code(const World& world) {
  until([&] { return world.status().closed.has_value(); });
  return world.status().closed.value_or(Error{}).code;
}

using Answering = Wire;
using Dialling = Wire;

TEST_F(Answering, RefusesOlderAndNewerWireVersions) {
  const World world = manager.join(hosting());
  for (const int version : {oldest_wire_version - 1, newest_wire_version + 1}) {
    const auto only = static_cast<std::uint16_t>(version);
    const WirePeer peer = WirePeer::knock(world.address(), Opening{only, only});
    EXPECT_EQ(peer.hear<Refusal>().code, RefusalCode::wire_version);
    peer.await_hang_up();
  }
  EXPECT_FALSE(world.status().closed);
}

TEST_F(Answering, MeetsALaterBuildAtItsOwnVersionAndIgnoresUnknownFeatures) {
  const World world = manager.join(hosting());
  Hello hello = hello_to(world, 1, first_run);
  const Opening later{.newest_version = newest_wire_version + 5};
  hello.features = std::uint64_t{1} << 63U;
  EXPECT_EQ(WirePeer::greet(world.address(), hello, later).hear<Welcome>().version,
            newest_wire_version);
}

TEST_F(Answering, RefusesARankOutOfRange) {
  const World world = manager.join(hosting());
  for (const int rank : {-1, 0, 2, INT32_MAX}) {
    const WirePeer peer = WirePeer::greet(world.address(), hello_to(world, rank, first_run));
    EXPECT_EQ(peer.hear<Refusal>().code, RefusalCode::incompatible) << rank;
  }
}

TEST_F(Answering, RefusesADialThatExpectsAnotherIncarnation) {
  const World world = manager.join(hosting());
  Hello hello = hello_to(world, 1, first_run);
  const std::uint64_t real = WirePeer::greet(world.address(), hello).hear<Welcome>().incarnation;
  hello.to_incarnation = real + 1;
  EXPECT_EQ(WirePeer::greet(world.address(), hello).hear<Refusal>().code, RefusalCode::not_yet);
  hello.to_incarnation = real;
  EXPECT_EQ(WirePeer::greet(world.address(), hello).hear<Welcome>().incarnation, real);
}

TEST_F(Answering, AHelloWithoutAConfirmNeitherTakesARankNorEndsASession) {
  const World world = manager.join(hosting());
  const WirePeer hesitant = WirePeer::greet(world.address(), hello_to(world, 1, first_run));
  hesitant.hear<Welcome>();
  EXPECT_EQ(world.status().peers[0].counters.sessions, 0U);

  const WirePeer holder = WirePeer::join(world, 1, second_run);
  WirePeer::greet(world.address(), hello_to(world, 1, second_run)).hear<Welcome>();
  holder.message(Tensor::of({1}));
  EXPECT_EQ(outcome(world.recv(1))->from.incarnation(), second_run);
  EXPECT_EQ(world.status().peers[0].counters.sessions, 1U);
}

TEST_F(Answering, AnAcceptedWorldIsMadeOnlyByTheConfirm) {
  const Acceptor acceptor = manager.accept(
      {.pattern = "guest/*", .size = 2, .address = hosting().address, .world = hosting()});
  Hello hello = hello_to(manager.join(hosting()), 1, first_run);
  hello.world = "guest/1";
  const WirePeer peer = WirePeer::greet(acceptor.address(), hello);
  peer.hear<Welcome>();
  EXPECT_FALSE(manager.find("guest/1"));
  peer.say(Confirm{});
  peer.hear<Admit>();
  peer.await_frame(FrameType::roster);
  EXPECT_TRUE(manager.find("guest/1"));
}

TEST_F(Answering, RefusesAConfirmForARankThatWasTakenMeanwhile) {
  const World world = manager.join(hosting());
  const WirePeer slow = WirePeer::greet(world.address(), hello_to(world, 1, first_run));
  slow.hear<Welcome>();
  const WirePeer quick = WirePeer::join(world, 1, second_run);
  slow.say(Confirm{});
  EXPECT_EQ(slow.hear<Refusal>().code, RefusalCode::rank_taken);
  EXPECT_EQ(world.peer(1).incarnation(), second_run);
}

TEST_F(Answering, RefusesAConfirmForAWorldThatWasReopenedMeanwhile) {
  const World old = manager.join(hosting());
  const WirePeer slow = WirePeer::greet(old.address(), hello_to(old, 1, first_run));
  slow.hear<Welcome>();
  outcome(old.leave()).value();
  const World world = manager.join(hosting());
  slow.say(Confirm{});
  EXPECT_EQ(slow.hear<Refusal>().code, RefusalCode::not_yet);
  EXPECT_FALSE(world.peer(1));
}

TEST_F(Answering, AnIncarnationSupersedesItsOwnHalfOpenSessionAndTheLossIsSeen) {
  const World world = manager.join(hosting());
  const WirePeer half_open = WirePeer::join(world, 1, first_run);
  const Peer before = world.peer(1);
  const WirePeer fresh = WirePeer::join(world, 1, first_run);
  half_open.await_hang_up();
  fresh.message(Tensor::of({1}));

  const Error loss = outcome(world.recv(1)).error();
  EXPECT_EQ(loss.code, Errc::peer_lost);
  EXPECT_EQ(loss.peer, before);
  const Peer after = outcome(world.recv(1))->from;
  EXPECT_NE(after, before);
  EXPECT_EQ(after.incarnation(), first_run);
}

TEST_F(Answering, AnEvictedIncarnationIsNotReadmittedButAnotherIs) {
  const World world = manager.join(hosting());
  const WirePeer stuck = WirePeer::join(world, 1, first_run);
  world.evict(1).value();
  stuck.await_frame(FrameType::evicted);
  const WirePeer again = WirePeer::greet(world.address(), hello_to(world, 1, first_run));
  EXPECT_EQ(again.hear<Refusal>().code, RefusalCode::evicted);
  const WirePeer successor = WirePeer::join(world, 1, second_run);
  EXPECT_EQ(world.peer(1).incarnation(), second_run);
}

TEST_F(Answering, HangsUpOnNotesThatAreOutOfOrder) {
  const World world = manager.join(hosting());
  const Hello hello = hello_to(world, 1, first_run);
  for (const HandshakePacket& packet :
       {HandshakePacket(hello), HandshakePacket(Welcome{}), HandshakePacket(Admit{})}) {
    const WirePeer peer = WirePeer::greet(world.address(), hello);
    peer.hear<Welcome>();
    peer.say(packet);
    peer.await_hang_up();
  }
  EXPECT_EQ(world.status().peers[0].counters.sessions, 0U);
}

TEST_F(Dialling, AHostThatRefusesTheWireVersionClosesTheWorldAsIncompatible) {
  const WireListener host;
  const World world = manager.join(options_for("tested", 1, 2, host.address()));
  const WirePeer peer = host.accept();
  peer.hear<Opening>();
  peer.say(Refusal{RefusalCode::wire_version, "only version 99"});
  const Error error = outcome(world.wait_ready()).error();
  EXPECT_EQ(error.code, Errc::incompatible);
  EXPECT_TRUE(mentions(error.cause, "only version 99")) << error.cause;
}

TEST_F(Dialling, AWelcomeInAnUnknownWireVersionClosesTheWorldAsIncompatible) {
  const WireListener host;
  const World world = manager.join(options_for("tested", 1, 2, host.address()));
  const WirePeer peer = host.accept();
  peer.invite();
  peer.say(Welcome{.version = newest_wire_version + 1, .incarnation = first_run});
  EXPECT_EQ(closing_code(world), Errc::incompatible);
}

TEST_F(Dialling, KeepsTryingAPortThatIsNotManyworldsAndJoinsOnceItIs) {
  const WireListener host;
  const World world = manager.join(options_for("tested", 1, 2, host.address()));
  const WirePeer web_server = host.accept();
  web_server.write(std::as_bytes(std::span("HTTP/1.1 400 Bad Request\r\n\r\n")));
  const WirePeer peer = host.accept();
  EXPECT_TRUE(mentions(world.status().reason, "not Manyworld")) << world.status().reason;

  EXPECT_EQ(peer.invite().world, "tested");
  peer.say(Welcome{.incarnation = first_run, .timeout = long_timeout});
  peer.hear<Confirm>();
  EXPECT_FALSE(world.peer(0));
  peer.say(Admit{});
  EXPECT_TRUE(outcome(world.wait_ready()));
}

TEST_F(Dialling, GivesUpOnAFrozenHostsKernelAndDialsAgain) {
  const WireListener host;
  WorldOptions options = options_for("tested", 1, 2, host.address());
  options.timeout = 20ms;
  const World world = manager.join(options);
  host.accept().await_hang_up();
  host.accept().await_hang_up();
  EXPECT_FALSE(world.status().closed);
}

TEST_F(Dialling, AMemberThatReachesItselfIsNotItsOwnHost) {
  WorldOptions options = options_for("tested", 1, 3, hosting().address);
  options.listen_address = options.address;
  const World world = manager.join(options);
  until([&] { return mentions(world.status().reason, options.address); });
  EXPECT_FALSE(world.status().closed);
  EXPECT_EQ(world.status().peers[0].counters.sessions, 0U);
}

TEST_F(Dialling, NamesTheIncarnationThatTheRosterGaveForALowerRank) {
  const World host = other_manager.join(options_for("tested", 0, 3));
  const WireListener listener;
  Hello hello = hello_to(host, 1, first_run);
  hello.address = listener.address();
  const WirePeer lower = WirePeer::greet(host.address(), hello);
  lower.hear<Welcome>();
  lower.say(Confirm{});
  manager.join(options_for("tested", 2, 3, host.address()));
  const auto heard = listener.accept().invite();
  EXPECT_EQ(heard.to_rank, 1);
  EXPECT_EQ(heard.to_incarnation, first_run);
}

}  // namespace
}  // namespace manyworld::detail
