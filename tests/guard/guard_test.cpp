// The guarded port: who gets in, what a stranger learns, the status query, and a listener's limits.
#include <gtest/gtest.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <future>
#include <list>
#include <mutex>

#include "../unit/wire_peer.hpp"
#include "link/status_codec.hpp"
#include "link/tls.hpp"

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

/// A dialer that is played by hand, and has the token. It has come as far as its first packet.
class TlsDialer {
 public:
  explicit TlsDialer(const std::string& address) : wire(WirePeer::knock(address, opening)) {
    wire.hear<Invitation>();
    tls_.shake_hands(outgoing_);
    wire.say(first_step = {std::exchange(outgoing_, {})});
    incoming_ = wire.hear<Sealed>().records;
    tls_.shake_hands(outgoing_);
    EXPECT_TRUE(tls_.established());
  }

  Sealed seal(const HandshakePacket& packet) {
    const std::string plain = bytes_of(packet);
    tls_.encrypt(std::as_bytes(std::span(plain)), outgoing_);
    return {std::exchange(outgoing_, {})};
  }

  template <class T>
  T hear() {
    incoming_ = wire.hear<Sealed>().records;
    std::vector<std::byte> plain(TlsSession::max_record_bytes);
    return std::get<T>(decode_packet(std::span(plain).first(tls_.decrypt(plain))).value());
  }

  static constexpr Opening opening{.has_token = true};
  WirePeer wire;
  Sealed first_step;

 private:
  std::string incoming_;
  std::string outgoing_;
  TlsSession tls_{TlsSession::Side::dialer, tls_key_from(token), [this](Bytes into) {
                    const std::size_t count =
                        incoming_.copy(reinterpret_cast<char*>(into.data()), into.size());
                    incoming_.erase(0, count);
                    return count;
                  }};
};

class Guarded : public testing::Test {
 protected:
  void TearDown() override {
    for (WorldManager& manager : managers_) (void)manager.close(100ms);
    EXPECT_FALSE(says(log(), token));
    unsetenv("MANYWORLD_TOKEN");
    unsetenv("MANYWORLD_TOKEN_FILE");
    unsetenv("MANYWORLD_ENCRYPT");
    unsetenv("MANYWORLD_ALLOW_STRANGERS");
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
  EXPECT_TRUE(says(complaint({.token = token, .allow_strangers = true}), "cannot go with a token"));
  EXPECT_TRUE(says(complaint({.allow_strangers = true, .encrypt = true}), "no key for it"));
  setenv("MANYWORLD_ENCRYPT", "maybe", 1);
  EXPECT_TRUE(says(complaint({}), "MANYWORLD_ENCRYPT must be 1 or 0"));
}

TEST_F(Guarded, AStrangerLearnsNothingFromAnyListener) {
  for (const std::string& given : {token, std::string()}) {
    setenv("MANYWORLD_ALLOW_STRANGERS", given.empty() ? "0" : "1", 1);
    const World world = start({.token = given}).join(options_for("hidden", 0, 3));
    WorldManager& member = start({.token = given});
    outcome(member.join(options_for("hidden", 1, 3, world.address())).wait_connected(0)).value();
    for (const std::string& address : {world.address(), member.status().listeners.at(0)}) {
      const auto refusal = WirePeer::knock(address, Opening{}).hear<Refusal>();
      EXPECT_EQ(refusal.code, RefusalCode::unauthorized);
      EXPECT_TRUE(says(refusal.text, "MANYWORLD_TOKEN"));
      EXPECT_ANY_THROW(WirePeer::knock(address, StatusQuery{}).hear<StatusPart>());
      EXPECT_ANY_THROW(WirePeer::knock(address, hello_to(world, 2, 7)).hear<Welcome>());
    }
  }
}

TEST_F(Guarded, NamingALocalSocketDoesNotMakeAStrangerLocal) {
  const World world = start({}).join(options_for("hidden", 0, 2));
  const LocalityProbe bystander("");
  const WirePeer stranger = WirePeer::knock(world.address(), Opening{.probe = bystander.name()});
  stranger.hear<Invitation>();
  stranger.say(hello_to(world, 1, 7));
  EXPECT_EQ(stranger.hear<Refusal>().code, RefusalCode::unauthorized);
}

TEST_F(Guarded, PassingALocalMembersOpeningOnLetsNobodyElseIn) {
  const World world = start({}).join(options_for("hidden", 0, 2));
  const WireListener middle;
  start({}).join(options_for("hidden", 1, 2, middle.address()));
  const WirePeer member = middle.accept();
  const WirePeer to_host = WirePeer::knock(world.address(), member.hear<Opening>());
  member.say(to_host.hear<Invitation>());
  EXPECT_FALSE(says(member.hear<Sealed>().records, "hidden"));
  to_host.say(hello_to(world, 1, 7));
  EXPECT_ANY_THROW(to_host.hear<Welcome>());
  EXPECT_EQ(world.status().peers[0].counters.sessions, 0U);
}

TEST_F(Guarded, AMemberWithNoTokenTellsAHostThatIsNotLocalNothing) {
  const WireListener far_host;
  const World world = start({}).join(options_for("hidden", 1, 2, far_host.address()));
  const WirePeer host = far_host.accept();
  host.hear<Opening>();
  host.say(Invitation{});
  EXPECT_TRUE(says(host.hear<Refusal>().text, "MANYWORLD_ALLOW_STRANGERS=1"));
  EXPECT_EQ(closing(world).code, Errc::unauthorized);
}

TEST_F(Guarded, ARefusalNamesASocketDirectoryThatCannotBeUsed) {
  const WireListener far_host;
  WorldOptions options = options_for("hidden", 1, 2, far_host.address());
  options.socket_directory = file + "/missing";
  const World world = start({}).join(options);
  const WirePeer host = far_host.accept();
  host.hear<Opening>();
  host.say(Invitation{});
  EXPECT_TRUE(says(closing(world).cause, "cannot listen in socket_directory"));
}

TEST_F(Guarded, ANewcomerThatAnotherMemberRefusesIsToldAtOnce) {
  const World host = start({}).join(options_for("hidden", 0, 3));
  const WireListener member;
  Hello hello = hello_to(host, 1, 7);
  hello.address = member.address();
  const WirePeer to_host = WirePeer::greet(host.address(), hello);
  to_host.hear<Welcome>();
  to_host.say(Confirm{});
  const World newcomer = start({}).join(options_for("hidden", 2, 3, host.address()));
  const WirePeer from_newcomer = member.accept();
  from_newcomer.hear<Opening>();
  from_newcomer.say(Refusal{RefusalCode::unauthorized, "set this"});
  EXPECT_TRUE(says(closing(newcomer).cause, "refused by rank 1: set this"));
}

TEST_F(Guarded, ARecordedChangedOrUnsealedPacketIsRefusedAtEveryStep) {
  const World world = host();
  const Hello hello = hello_to(world, 1, 7);
  const auto expect_denied = [](const WirePeer& peer, const HandshakePacket& packet) {
    peer.say(packet);
    EXPECT_EQ(peer.hear<Refusal>().code, RefusalCode::unauthorized);
    peer.await_hang_up();
  };
  const auto invited = [&] {
    WirePeer peer = WirePeer::knock(world.address(), TlsDialer::opening);
    peer.hear<Invitation>();
    return peer;
  };
  TlsDialer honest(world.address());
  const Sealed recorded = honest.seal(hello);
  honest.wire.say(recorded);
  honest.hear<Welcome>();
  expect_denied(honest.wire, recorded);

  for (const HandshakePacket& packet :
       {HandshakePacket(recorded), HandshakePacket(hello), HandshakePacket(Sealed{}),
        HandshakePacket(Sealed{"garbage"})}) {
    expect_denied(invited(), packet);
    expect_denied(TlsDialer(world.address()).wire, packet);
  }
  const WirePeer replayer = invited();
  replayer.say(honest.first_step);
  replayer.hear<Sealed>();
  expect_denied(replayer, recorded);

  TlsDialer changed(world.address());
  Sealed packet = changed.seal(hello);
  packet.records.back() ^= 1;
  expect_denied(changed.wire, packet);
  EXPECT_EQ(world.status().peers[0].counters.sessions, 0U);
}

TEST_F(Guarded, OneSideThatEncryptsAndOneThatDoesNotAreRefused) {
  for (const bool host_encrypts : {true, false}) {
    const World world =
        start({.token = token, .encrypt = host_encrypts}).join(options_for("w", 0, 2));
    Hello hello = hello_to(world, 1, 7);
    hello.encrypts = !host_encrypts;
    TlsDialer dialer(world.address());
    dialer.wire.say(dialer.seal(hello));
    dialer.hear<Welcome>();
    dialer.wire.say(dialer.seal(Confirm{}));
    EXPECT_TRUE(says(dialer.wire.hear<Refusal>().text, "the same MANYWORLD_ENCRYPT"));
  }
}

TEST_F(Guarded, AMemberTellsAFalseHostNothingAndDoesNotTakeItsOwnRecordsBack) {
  const WireListener false_host;
  const World world = start().join(options_for("hidden", 1, 2, false_host.address()));
  const WirePeer liar = false_host.accept();
  liar.hear<Opening>();
  liar.say(Refusal{RefusalCode::evicted, "go away\x1b[2J"});

  const WirePeer mirror = false_host.accept();
  EXPECT_TRUE(says(world.status().reason, "go away\\x1b[2J"));
  const auto opening = mirror.hear<Opening>();
  mirror.say(Invitation{});
  const auto first_step = mirror.hear<Sealed>();
  for (const std::string& secret : {token, world.name()}) {
    EXPECT_FALSE(says(bytes_of(opening) + bytes_of(first_step), secret));
  }
  mirror.say(first_step);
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

TEST_F(Guarded, AnOlderBuildIsToldSoAndCanReadTheOpening) {
  const World world = host();
  const auto refusal = WirePeer::knock(world.address(), Opening{1, 1}).hear<Refusal>();
  EXPECT_EQ(refusal.code, RefusalCode::wire_version);
  const std::string bytes = bytes_of(Opening{});
  EXPECT_EQ(bytes.substr(0, 9) + bytes.substr(13, 4), std::string("MNYWORLD\0\4\0\4\0", 13));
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
  TlsDialer member(world.address());
  Hello hello = hello_to(world, 1, 7);
  hello.encrypts = true;
  member.wire.say(member.seal(hello));
  member.hear<Welcome>();
  const WirePeer idle = WirePeer::knock(world.address(), TlsDialer::opening);
  idle.hear<Invitation>();
  WirePeer::knock(world.address(), TlsDialer::opening).hear<Invitation>();
  EXPECT_EQ(idle.hear<Refusal>().code, RefusalCode::busy);
  member.wire.say(member.seal(Confirm{{false}}));
  member.hear<Admit>();
}

TEST_F(Guarded, AMemberThatIsDisplacedInItsTlsHandshakeIsNotToldOfAWrongToken) {
  const World world = start({.token = token, .max_handshakes = 1}).join(options_for("w", 0, 2));
  const TlsDialer member(world.address());
  WirePeer::knock(world.address(), TlsDialer::opening).hear<Invitation>();
  EXPECT_EQ(member.wire.hear<Refusal>().code, RefusalCode::busy);
}

TEST_F(Guarded, AListenerDropsAHandshakeThatStopsAtAnyStepAndAdmitsOthersMeanwhile) {
  const World world = host();
  const TlsDialer before_hello(world.address());
  TlsDialer before_confirm(world.address());
  const std::string first_step = bytes_of(before_hello.first_step);
  std::vector<WirePeer> stalled;
  for (const std::size_t size : {std::size_t{0}, first_step.size() / 2, first_step.size()}) {
    const WirePeer& peer =
        stalled.emplace_back(WirePeer::knock(world.address(), TlsDialer::opening));
    peer.hear<Invitation>();
    peer.write(std::as_bytes(std::span(first_step)).first(size));
  }
  // This one has the token, and so the world's timeout to finish in. It holds no rank meanwhile.
  before_confirm.wire.say(before_confirm.seal(hello_to(world, 1, 7)));
  before_confirm.hear<Welcome>();

  const World member = guest(world, {.token = token});
  EXPECT_TRUE(delivers(member, world));
  before_hello.wire.await_hang_up();
  for (const WirePeer& peer : stalled) peer.await_hang_up();
  EXPECT_TRUE(delivers(world, member));
  EXPECT_EQ(world.status().peers[0].counters.sessions, 1U);
}

TEST_F(Guarded, AMemberDialsAgainIfTheHostFallsSilentInTheTlsHandshake) {
  const WireListener frozen;
  WorldOptions options = options_for("hidden", 1, 2, frozen.address());
  options.timeout = 1s;
  const World world = start().join(options);
  const WirePeer host = frozen.accept();
  host.hear<Opening>();
  host.say(Invitation{});
  host.hear<Sealed>();
  host.await_hang_up();
  frozen.accept().hear<Opening>();
  EXPECT_FALSE(world.status().closed);
}

TEST_F(Guarded, AFloodOfHandshakesCostsNoWorldItsHeartbeats) {
  constexpr Duration timeout = 1s;
  constexpr int connections_at_once = 200;
  WorldOptions options = options_for("busy", 0, 2);
  options.timeout = timeout;
  WorldManager& manager = start();
  const World world = manager.join(options);
  options.rank = 1;
  options.address = world.address();
  const World member = start().join(options);
  ASSERT_TRUE(delivers(member, world));

  // Anybody can replay this step, and each time the listener has to make a key.
  const Sealed first_step = TlsDialer(world.address()).first_step;
  std::future<void> flood = std::async(std::launch::async, [&] {
    for (const TimePoint end = deadline_after(2 * timeout); Clock::now() < end;) {
      std::vector<WirePeer> peers;
      peers.reserve(connections_at_once);
      for (int i = 0; i < connections_at_once; ++i) {
        peers.emplace_back(WirePeer::knock(world.address(), TlsDialer::opening)).say(first_step);
      }
      for (const WirePeer& peer : peers) {
        peer.hear<Invitation>();
        peer.hear<Sealed>();
      }
    }
  });
  const World late = manager.join(options_for("late", 0, 2, world.address()));
  EXPECT_TRUE(delivers(guest(late, {.token = token}), late));
  flood.get();
  EXPECT_TRUE(delivers(world, member));
  EXPECT_EQ(world.status().peers[0].counters.sessions, 1U);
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
