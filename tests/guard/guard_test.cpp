// The guarded port: who gets in, what a stranger learns, the status query, and a listener's limits.
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <list>
#include <mutex>

#include "../unit/wire_peer.hpp"
#include "link/status_codec.hpp"
#include "link/token.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

const std::string token = "correct-horse-battery";

testing::AssertionResult says(const std::string& text, const std::string& part) {
  return testing::AssertionResult(text.find(part) != std::string::npos) << text;
}

Error closing(const World& world) { return outcome(world.wait_ready()).error(); }

std::string bytes_of(const HandshakePacket& packet) {
  ByteWriter out;
  encode_packet(out, packet);
  return {reinterpret_cast<const char*>(out.bytes().data()), out.size()};
}

Sealed wrap(Seal& seal, const HandshakePacket& packet) {
  return {bytes_of(packet), seal.sign(bytes_of(packet))};
}

template <class T>
T unwrap(Seal& seal, const Sealed& packet) {
  EXPECT_TRUE(seal.verify(packet.content, packet.signature));
  return std::get<T>(decode_packet(std::as_bytes(std::span(packet.content))).value());
}

Seal seal_for(Seal::Side side, const std::string& request, const std::string& challenge) {
  return {Token::find(token, "").value(), side, request, challenge};
}

class Guarded : public testing::Test {
 protected:
  void TearDown() override {
    for (WorldManager& manager : managers_) (void)manager.close(100ms);
    EXPECT_FALSE(says(log(), token));
    unsetenv("MANYWORLD_TOKEN");
    unsetenv("MANYWORLD_TOKEN_FILE");
    std::filesystem::remove(file);
  }

  WorldManager& start(ManagerOptions options = {.token = token}) {
    options.log_level = LogLevel::debug;
    options.log = [lines = lines_](LogLevel /*level*/, std::string_view line) {
      const std::lock_guard lock(lines->mutex);
      lines->text.append(line).append("\n");
    };
    return managers_.emplace_back(std::move(options));
  }

  World host(int size = 2) { return start().join(options_for("hidden", 0, size)); }
  World guest(const World& of, ManagerOptions options) {
    return start(std::move(options)).join(options_for(of.name(), 1, of.size(), of.address()));
  }

  std::string log() {
    const std::lock_guard lock(lines_->mutex);
    return lines_->text;
  }

  /// A connection on which both sides have proved the token.
  static std::pair<WirePeer, Seal> proven(const World& world) {
    WirePeer peer = WirePeer::greet(world.address(), ChallengeRequest{.nonce = "n"});
    Seal seal = seal_for(Seal::Side::dialer, "n", peer.hear<Challenge>().nonce);
    peer.say(wrap(seal, Proof{}));
    unwrap<Proof>(seal, peer.hear<Sealed>());
    return {std::move(peer), seal};
  }

  const std::string file = testing::TempDir() + "manyworld-guard-" + std::to_string(getpid());

 private:
  struct Lines {
    std::mutex mutex;
    std::string text;
  };
  std::shared_ptr<Lines> lines_ = std::make_shared<Lines>();
  std::list<WorldManager> managers_;
};

TEST_F(Guarded, MembersWithTheTokenFromAnySourceFormAWorldAndShareMemory) {
  std::ofstream(file) << "\xEF\xBB\xBF" << token << "\r\n";
  WorldOptions options = options_for("hidden", 0, 4);
  options.backend = Backend::automatic;
  std::vector<World> ranks;
  const auto add = [&](const ManagerOptions& manager) {
    options.address = ranks.emplace_back(start(manager).join(options)).address();
    ++options.rank;
  };
  setenv("MANYWORLD_TOKEN_FILE", file.c_str(), 1);
  add({});
  setenv("MANYWORLD_TOKEN", "overridden", 1);
  add({.token = token});
  add({.token_file = file});
  setenv("MANYWORLD_TOKEN", (" \"" + token + "\"\r").c_str(), 1);
  add({});
  for (const World& world : ranks) outcome(world.wait_ready()).value();
  EXPECT_TRUE(delivers(ranks[3], ranks[1]));
  for (const PeerStatus& peer : ranks[1].status().peers) EXPECT_EQ(peer.link, Route::shm);
}

TEST_F(Guarded, AMemberWithAWrongTokenOrNoneIsRefusedAndToldWhy) {
  const World world = host();
  const World open = start({}).join(options_for("open", 0, 2));
  for (const auto& [member, reason] :
       {std::pair{guest(world, {.token = token + "!"}), "wrong token"},
        std::pair{guest(world, {}), "requires a token"},
        std::pair{guest(open, {.token = token}), "has no token"}}) {
    const Error error = closing(member);
    EXPECT_EQ(error.code, Errc::unauthorized);
    EXPECT_TRUE(says(error.cause, reason));
    EXPECT_FALSE(says(error.cause, token));
  }
  until([&] { return says(log(), "the listener on " + world.address() + " refused"); });
  EXPECT_EQ(world.status().peers[0].counters.sessions, 0U);
  EXPECT_TRUE(delivers(guest(world, {.token = token}), world));
}

TEST_F(Guarded, ATokenThatCannotBeHadIsAnErrorAndNeverNoToken) {
  std::ofstream(file) << " \n";
  const auto complaint = [&](const ManagerOptions& options) -> std::string {
    try {
      start(options);
      return "accepted";
    } catch (const Exception& error) {
      return error.what();
    }
  };
  EXPECT_TRUE(says(complaint({.token_file = file}), "is blank"));
  EXPECT_TRUE(says(complaint({.token_file = file + "/x"}), "cannot read token_file"));
  EXPECT_TRUE(says(complaint({.token_file = "/"}), "is a directory"));
  EXPECT_TRUE(says(complaint({.token_file = "/dev/zero"}), "is too long"));
  EXPECT_TRUE(says(complaint({.token = " "}), "is blank"));
  EXPECT_TRUE(says(complaint({.max_name_bytes = 4097}), "max_name_bytes"));
  EXPECT_TRUE(says(complaint({.max_handshakes = 0}), "max_handshakes"));
}

TEST_F(Guarded, AStrangerLearnsNothingFromAnyListener) {
  const World world = host(3);
  WorldManager& member = start();
  outcome(member.join(options_for("hidden", 1, 3, world.address())).wait_connected(0)).value();
  Hello absent = hello_to(world, 1, 7);
  absent.world = "absent";
  for (const std::string& address : {world.address(), member.status().listeners.at(0)}) {
    const std::string answer = bytes_of(WirePeer::greet(address, StatusQuery{}).hear<Refusal>());
    EXPECT_TRUE(says(answer, "requires a token"));
    for (const Hello& hello : {hello_to(world, 1, 7), hello_to(world, 2, 7), absent}) {
      EXPECT_EQ(bytes_of(WirePeer::greet(address, hello).hear<Refusal>()), answer);
    }
  }
}

TEST_F(Guarded, ARecordedOrUnsealedNoteIsRefusedAtEveryStep) {
  const World world = host();
  const Hello hello = hello_to(world, 1, 7);
  const auto ask_for_challenge = [&] {
    return WirePeer::greet(world.address(), ChallengeRequest{.nonce = "n"});
  };
  const auto expect_denied = [](const WirePeer& peer, const HandshakePacket& packet) {
    peer.say(packet);
    EXPECT_EQ(peer.hear<Refusal>().code, RefusalCode::unauthorized);
    peer.await_hang_up();
  };
  const WirePeer honest = ask_for_challenge();
  Seal seal = seal_for(Seal::Side::dialer, "n", honest.hear<Challenge>().nonce);
  const Sealed proof = wrap(seal, Proof{});
  honest.say(proof);
  const auto answer = honest.hear<Sealed>();
  unwrap<Proof>(seal, answer);
  for (const HandshakePacket& packet :
       {HandshakePacket(proof), HandshakePacket(answer), HandshakePacket(hello),
        HandshakePacket(Sealed{proof.content, ""})}) {
    const WirePeer peer = ask_for_challenge();
    peer.hear<Challenge>();
    expect_denied(peer, packet);
  }
  expect_denied(honest, proof);

  // Somebody who has only passed the proofs on cannot go on from there.
  expect_denied(proven(world).first, hello);
  auto [peer, own] = proven(world);
  expect_denied(peer, Sealed{bytes_of(StatusQuery{}), wrap(own, hello).signature});
  EXPECT_EQ(world.status().peers[0].counters.sessions, 0U);
}

TEST_F(Guarded, TheTicketOnTheWireDoesNotOpenTheRendezvous) {
  WorldOptions options = options_for("hidden", 0, 2);
  options.backend = Backend::automatic;
  const World world = start().join(options);
  Hello hello = hello_to(world, 1, 7);
  hello.backend = Backend::automatic;
  hello.features = feature_shared_memory;
  auto [peer, seal] = proven(world);
  peer.say(wrap(seal, hello));
  const auto welcome = unwrap<Welcome>(seal, peer.hear<Sealed>());
  const Fd socket = Rendezvous::visit(welcome.ticket, "");
  Rendezvous::deliver(socket, welcome.ticket, socket);
  peer.say(wrap(seal, Confirm{{true}}));
  EXPECT_TRUE(says(unwrap<Admit>(seal, peer.hear<Sealed>()).shm.reason, "another process"));
}

TEST_F(Guarded, AMemberTellsAFalseHostNothingAndDoesNotTakeItsOwnProofBack) {
  const WireListener false_host;
  const World world = start().join(options_for("hidden", 1, 2, false_host.address()));
  const WirePeer liar = false_host.accept();
  const auto first = liar.hear<ChallengeRequest>();
  liar.say(Refusal{RefusalCode::evicted, "go away\x1b[2J"});

  const WirePeer mirror = false_host.accept();
  EXPECT_TRUE(says(world.status().reason, "go away\\x1b[2J"));
  const auto request = mirror.hear<ChallengeRequest>();
  EXPECT_NE(request.nonce, first.nonce);
  mirror.say(Challenge{request.nonce});
  const auto proof = mirror.hear<Sealed>();
  for (const std::string& secret : {token, world.name()}) {
    EXPECT_FALSE(says(bytes_of(request) + bytes_of(proof), secret));
  }
  mirror.say(proof);
  EXPECT_TRUE(says(closing(world).cause, "did not prove"));
}

TEST_F(Guarded, AStrangerOnTheHostsPortDoesNotEndAWorkingWorld) {
  WorldManager& owner = start();
  const World world = owner.join(options_for("hidden", 0, 2));
  const World member = guest(world, {.token = token});
  ASSERT_TRUE(delivers(member, world));
  owner.close().value();
  const WorldOptions again = options_for("hidden", 0, 2, world.address());
  WorldManager& stranger = start({.token = "another"});
  stranger.join(again);
  until([&] { return says(member.status().reason, "wrong token"); });
  stranger.close().value();
  outcome(start().join(again).wait_ready()).value();
}

TEST_F(Guarded, AStaleListingThatLeadsToAnotherJobIsNoWrongToken) {
  const World other_job = start({.token = "another"}).join(options_for("hidden", 0, 2));
  std::ofstream(file) << "manyworld 7 " << other_job.address() << " hidden\n";
  WorldOptions options{.name = "hidden", .rank = 1, .size = 2, .lookup = "file://" + file};
  options.network_interface = "lo";
  const World member = start().join(options);
  until([&] { return says(member.status().reason, "is gone"); });
  options.rank = 0;
  start().join(options);
  outcome(member.wait_ready()).value();
  options.rank = 1;
  EXPECT_EQ(closing(start({}).join(options)).code, Errc::unauthorized);
}

TEST_F(Guarded, AnOlderBuildIsToldSoAndCanReadEveryOpening) {
  const World world = host();
  const auto refusal = WirePeer::greet(world.address(), Hello{1, 1}).hear<Refusal>();
  EXPECT_EQ(refusal.code, RefusalCode::wire_version);
  for (const HandshakePacket& opening :
       {HandshakePacket(Hello{}), HandshakePacket(ChallengeRequest{}),
        HandshakePacket(StatusQuery{})}) {
    const std::string bytes = bytes_of(opening);
    EXPECT_EQ(bytes.substr(0, 9) + bytes.substr(13, 4), std::string("MNYWORLD\0\3\0\3\0", 13));
  }
}

TEST_F(Guarded, OnlyAListenerBeyondLoopbackWithoutATokenWarns) {
  WorldOptions wide = options_for("wide", 0, 2);
  wide.listen_address = "0.0.0.0";
  WorldManager& guarded = start();
  WorldManager& open = start({});
  guarded.join(wide);
  open.join(options_for("narrow", 0, 2));
  open.join(wide);
  guarded.close().value();
  const std::string address = open.status().listeners.at(1);
  open.close().value();
  until([&] { return says(log(), "listening on " + address + " without a token"); });
  EXPECT_EQ(log().find("without a token"), log().rfind("without a token"));
}

TEST_F(Guarded, StatusComesWholeAndOnlyWithTheToken) {
  WorldManager& manager = start();
  const World world = manager.join(options_for("odd\n\x1b\xff", 0, 2));
  const World member = guest(world, {.token = token});
  ASSERT_TRUE(delivers(member, world));
  // Enough for many parts.
  manager.join(options_for("large", 0, 1000, world.address()));
  const ManagerStatus status = fetch_status(world.address(), {token, "", patience}).value();
  ASSERT_EQ(status.worlds.size(), 2U);
  EXPECT_EQ(status.listeners, std::vector{world.address()});
  EXPECT_EQ(status.worlds[0].peers.at(998).rank, 999);
  EXPECT_EQ(status.worlds[0].reason, manager.find("large").status().reason);
  EXPECT_EQ(status.worlds[1].name, world.name());
  EXPECT_EQ(status.worlds[1].epoch, world.status().epoch);
  EXPECT_EQ(status.worlds[1].peers.at(0).pid, getpid());
  EXPECT_EQ(status.worlds[1].peers[0].counters.bytes.at(Route::tcp).received, sizeof(int));

  EXPECT_EQ(fetch_status(world.address(), {"", "", patience}).error().code, Errc::unauthorized);
  EXPECT_EQ(fetch_status(world.address(), {"x", "", patience}).error().code, Errc::unauthorized);
  EXPECT_EQ(fetch_status("a b").error().code, Errc::invalid_argument);
  const WireListener frozen;
  EXPECT_EQ(fetch_status(frozen.address(), {.timeout = 20ms}).error().code, Errc::timeout);
  const World open = start({}).join(options_for("open", 0, 2));
  EXPECT_EQ(fetch_status(open.address(), {.timeout = patience})->worlds.at(0).name, "open");
  outcome(open.leave()).value();
  EXPECT_EQ(fetch_status(open.address(), {.timeout = patience}).error().code, Errc::unavailable);
}

TEST_F(Guarded, AStatusIsDecodedAsTextOrNotAtAll) {
  PeerStatus peer{.rank = -1, .reason = "a\nb", .gpu_route = Route::nccl};
  peer.latencies.recovery = {{0, UINT64_MAX, 3}, 5s};
  const std::string bytes =
      encode_status({{{.closed = Error{Errc::evicted, "w", 2, "why"}, .peers = {peer}}}, {"x"}});
  const WorldStatus world = decode_status(bytes).value().worlds.at(0);
  EXPECT_EQ(world.closed.value().message(), "world \"w\": why");
  EXPECT_EQ(world.peers.at(0).rank, -1);
  EXPECT_EQ(world.peers[0].reason, "a\\x0ab");
  EXPECT_EQ(world.peers[0].gpu_route, Route::nccl);
  EXPECT_EQ(world.peers[0].latencies.recovery, peer.latencies.recovery);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_FALSE(decode_status(bytes.substr(0, size))) << size;
  }
  EXPECT_FALSE(decode_status("\xff\xff\xff\xff\xff\x7f"));
}

TEST_F(Guarded, OneHandshakeTooManyDisplacesTheOldestStranger) {
  const World world = start({.token = token, .max_handshakes = 2}).join(options_for("w", 0, 2));
  auto [member, seal] = proven(world);
  const WirePeer idle = WirePeer::greet(world.address(), ChallengeRequest{});
  idle.hear<Challenge>();
  const WirePeer newcomer = WirePeer::greet(world.address(), ChallengeRequest{});
  newcomer.hear<Challenge>();
  EXPECT_EQ(idle.hear<Refusal>().code, RefusalCode::busy);
  member.say(wrap(seal, hello_to(world, 1, 7)));
  EXPECT_EQ(unwrap<Welcome>(seal, member.hear<Sealed>()).pid, getpid());
}

TEST_F(Guarded, AMemberThatIsDisplacedAfterItsProofIsNotToldOfAWrongToken) {
  const World world = start({.token = token, .max_handshakes = 1}).join(options_for("w", 0, 2));
  const WirePeer member = proven(world).first;
  WirePeer::greet(world.address(), ChallengeRequest{}).hear<Challenge>();
  EXPECT_EQ(member.hear<Refusal>().code, RefusalCode::busy);
}

TEST_F(Guarded, NamesAndAcceptedWorldsAreLimited) {
  WorldManager& host = start({.token = token, .max_name_bytes = 4000});
  WorldManager& guests = start({.token = token, .max_name_bytes = 4096});
  const std::string address =
      host.accept({"*", 2, "127.0.0.1:0", options_for("", 0, 2), 1}).address();
  const auto ask = [&](std::size_t length) {
    return guests.join(options_for(std::string(length, 'n'), 1, 2, address));
  };
  outcome(ask(4000).wait_ready()).value();
  const Error error = closing(ask(4096));
  EXPECT_EQ(error.code, Errc::too_large);
  EXPECT_TRUE(says(error.cause, "max_name_bytes is 4000"));
  const World waiting = ask(1);
  until([&] { return says(waiting.status().reason, "max_worlds (1)"); });
  EXPECT_THROW(ask(4097), Exception);

  for (std::size_t WorldOptions::*limit :
       {&WorldOptions::max_message_bytes, &WorldOptions::max_tensors, &WorldOptions::max_dimensions,
        &WorldOptions::max_metadata_bytes}) {
    WorldOptions options = options_for("limited", 0, 1);
    options.*limit = SIZE_MAX;
    EXPECT_THROW(host.join(options), Exception);
  }
}

}  // namespace
}  // namespace manyworld::detail
