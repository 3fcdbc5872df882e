// The encrypted link in mid-session: under load, and through a relay that reads and meddles.
#include <algorithm>
#include <array>
#include <atomic>
#include <future>
#include <memory>

#include "support/fixture.hpp"
#include "support/proxy.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

class EncryptedLink : public WorldTest {
 protected:
  [[nodiscard]] RouteCase route() const override { return encrypted_route(); }

  std::pair<World, World> form_through_proxy(WorldOptions options) {
    options.address = port_.address();
    const World host = join(options, 0);
    options.address = proxy.address();
    const World member = join(options, 1);
    talk(host, member);
    return {host, member};
  }

 private:
  const Port& port_ = reserve_port();

 protected:
  Proxy proxy{port_.number()};
};

TEST_F(EncryptedLink, CarriesBothDirectionsAtOnceFromSeveralThreads) {
  constexpr int threads = 3;
  constexpr int messages = 40;
  const tools::TranslatedPorts translated;
  const auto [host, member] = form_pair(options());
  ASSERT_TRUE(status_of(host, 1).link_encrypted);
  // Around the sizes of a record, of one write to the socket, and of the socket's buffer.
  const auto size_of = [](int number) {
    constexpr std::array sizes{small, 16 * kib, 128 * kib, large, 4 * kib};
    return sizes.at(number % sizes.size()) - 20 + static_cast<std::size_t>(number);
  };
  const auto send_all = [&](const World& world, Tag tag) {
    std::vector<Work<void>> sends;
    sends.reserve(messages);
    for (int i = 0; i < messages; ++i) {
      sends.push_back(world.send(numbered(i, size_of(i)), 1 - world.rank(), {.tag = tag}));
    }
    finish(sends);
  };
  const auto receive_all = [&](const World& world, Tag tag) {
    for (int i = 0; i < messages; ++i) {
      const Message message = finish(world.recv(1 - world.rank(), {.tag = tag}));
      EXPECT_EQ(number_in(message), i);
      EXPECT_EQ(message.tensors.at(0).nbytes(), size_of(i));
    }
  };
  std::vector<std::future<void>> runs;
  for (const World& world : {host, member}) {
    for (Tag tag = 0; tag < threads; ++tag) {
      runs.push_back(std::async(std::launch::async, send_all, world, tag));
      runs.push_back(std::async(std::launch::async, receive_all, world, tag));
    }
  }
  for (std::future<void>& run : runs) run.get();
  EXPECT_EQ(status_of(host, 1).counters.sessions, 1U);
}

TEST_F(EncryptedLink, MoreWorldsThanCanShakeHandsWithinTheTimeoutAllForm) {
  constexpr int worlds = 150;
  const tools::TranslatedPorts translated;
  WorldOptions each = options();
  each.timeout = short_timeout / 10;
  TestManager& host = start();
  TestManager& members = start();
  for (const auto& [manager, rank] : {std::pair{&host, 0}, std::pair{&members, 1}}) {
    for (int i = 0; i < worlds; ++i) {
      each.name = std::to_string(i);
      manager->join(each, rank);
    }
  }
  // A session may be lost again, with so short a timeout.
  for (const World& world : members.worlds()) finish(world.wait_ready());
}

struct Secrecy {
  std::string name;
  std::optional<std::string> token;
  bool encrypt = true;
};

std::ostream& operator<<(std::ostream& out, const Secrecy& each) { return out << each.name; }

/// A base class, so that the variables outlive the managers.
struct SecrecyVariables : ::testing::WithParamInterface<Secrecy> {
  Variable token{"MANYWORLD_TOKEN", GetParam().token};
  Variable encrypt{"MANYWORLD_ENCRYPT", GetParam().encrypt ? "1" : "0"};
};

class Eavesdropper : public SecrecyVariables, public EncryptedLink {};

TEST_P(Eavesdropper, ReadsMessagesOnlyWithEncryptionOffAndNeverTheTokenOrAName) {
  const auto seen = std::make_shared<std::array<std::string, 2>>();
  for (const Proxy::From from : {Proxy::From::dialler, Proxy::From::target}) {
    proxy.set_filter(from, [seen, from](std::string& bytes) {
      seen->at(from == Proxy::From::dialler ? 0 : 1) += bytes;
    });
  }
  const auto [host, member] = form_through_proxy(options(2, "WORLD-MARK"));
  const std::string mark = "PAYLOAD-MARK";
  for (const std::size_t size : {small, large}) {
    const Tensor tensor = numbered(1, size);
    std::ranges::copy(std::as_bytes(std::span(mark)), tensor.bytes().begin());
    for (const auto& [from, to] : {std::pair{host, member}, std::pair{member, host}}) {
      Work<void> send = from.send(tensor, to.rank(), {.metadata = "METADATA-MARK"});
      EXPECT_EQ(finish(to.recv(from.rank())).metadata, "METADATA-MARK");
      finish(send);
    }
  }
  EXPECT_EQ(fetch_status(proxy.address(), {.timeout = patience})->worlds.at(0).name, host.name());
  for (const PeerStatus& peer : {status_of(host, 1), status_of(member, 0)}) {
    EXPECT_EQ(peer.link_encrypted, GetParam().encrypt);
    EXPECT_EQ(peer.route_encrypted, GetParam().encrypt);
  }

  proxy.set(Proxy::Mode::silent);
  for (const std::string& bytes : *seen) {
    const auto shows = [&](const std::string& text) { return bytes.find(text) != bytes.npos; };
    EXPECT_EQ(shows(mark), !GetParam().encrypt);
    EXPECT_EQ(shows("METADATA-MARK"), !GetParam().encrypt);
    EXPECT_FALSE(shows("WORLD-MARK"));
    EXPECT_FALSE(shows("TOKEN-MARK"));
  }
  proxy.set(Proxy::Mode::cut);
}

INSTANTIATE_TEST_SUITE_P(, Eavesdropper,
                         ::testing::Values(Secrecy{"token", "TOKEN-MARK"},
                                           Secrecy{"no_token", std::nullopt},
                                           Secrecy{"encrypt_off", "TOKEN-MARK", false}),
                         ::testing::PrintToStringParamName());

class Trickle : public SecrecyVariables, public EncryptedLink {};

TEST_P(Trickle, ATransferHasNotStalledWhileARecordOrAFrameAheadOfItIsArriving) {
  WorldOptions watched = options();
  watched.timeout = 2s;
  watched.transfer_timeout = 2s;
  watched.prefetch_limit = 0;
  const auto [host, member] = form_through_proxy(watched);
  Work<void> transfer = member.send(numbered(1, 4 * mib), 0, {.tag = 1});
  await_queued(host, 1, 1);

  // One whole record, which takes over 4 s.
  proxy.set(Proxy::Mode::trickle);
  const std::string metadata(16 * kib, 'm');
  Work<void> ahead = member.send(numbered(2), 0, {.tag = 2, .metadata = metadata});
  Work<Message> transferred = host.recv(1, {.tag = 1});
  EXPECT_EQ(finish(host.recv(1, {.tag = 2})).metadata, metadata);

  proxy.set(Proxy::Mode::open);
  EXPECT_EQ(number_in(transferred), 1);
  finish(transfer);
  finish(ahead);
}

INSTANTIATE_TEST_SUITE_P(, Trickle,
                         ::testing::Values(Secrecy{"encrypted", "a secret"},
                                           Secrecy{"plain", "a secret", false}),
                         ::testing::PrintToStringParamName());

struct Meddling {
  std::string name;
  /// Is given whole records, one of which holds a message.
  void (*apply)(std::string& records);
  /// Whether that message still arrives.
  bool spares_message = false;
};

std::ostream& operator<<(std::ostream& out, const Meddling& each) { return out << each.name; }

class Meddler : public EncryptedLink, public ::testing::WithParamInterface<Meddling> {
 protected:
  /// Larger than anything that the library sends by itself.
  static constexpr std::size_t message_bytes = 2000;

  /// Returns once the proxy has changed the records of the message with this number.
  void send_and_meddle(const World& sender, int number, void (*apply)(std::string&)) {
    const auto done = std::make_shared<std::atomic<bool>>(false);
    proxy.set_filter(sender.rank() == 0 ? Proxy::From::target : Proxy::From::dialler,
                     [done, apply](std::string& records) {
                       if (records.size() >= message_bytes && !done->exchange(true)) apply(records);
                     });
    finish(sender.send(numbered(number, message_bytes), 1 - sender.rank()));
    until([&] { return done->load(); });
  }
};

TEST_P(Meddler, EndsThatSessionAloneWithNothingWrongDeliveredAndItHeals) {
  const auto [host, member] = form_through_proxy(options());
  const tools::TranslatedPorts translated;
  const WorldOptions other = options(2, "other");
  const World other_host = owner(host).join(other, 0);
  const World other_member = owner(member).join(other, 1);
  talk(other_host, other_member);

  for (const auto& [from, to] : {std::pair{host, member}, std::pair{member, host}}) {
    const Peer receiver = from.peer(to.rank());
    const Peer sender = to.peer(from.rank());
    finish(receiver.send(numbered(1)));
    EXPECT_EQ(number_in(sender.recv()), 1);
    Work<Message> reply = receiver.recv();
    send_and_meddle(from, 2, GetParam().apply);
    // A gap shows only when more comes. By now the session may have ended.
    Work<void> next = receiver.send(numbered(3, message_bytes));

    if (GetParam().spares_message) {
      EXPECT_EQ(number_in(sender.recv()), 2);
    }
    const Error loss = failure(sender.recv());
    EXPECT_TRUE(is(loss, Errc::peer_lost, to, from.rank()));
    EXPECT_TRUE(contains(loss.cause, "the encrypted stream broke"));
    EXPECT_TRUE(is(failure(reply), Errc::peer_lost));
    (void)outcome(next);

    await_peer(from, to.rank(), receiver);
    await_peer(to, from.rank(), sender);
    talk(host, member);
    EXPECT_TRUE(status_of(to, from.rank()).link_encrypted);
  }
  talk(other_host, other_member);
  EXPECT_EQ(status_of(other_host, 1).counters.sessions, 1U);
}

INSTANTIATE_TEST_SUITE_P(
    , Meddler,
    ::testing::Values(
        Meddling{"changed", [](std::string& records) { records[records.size() / 2] ^= 1; }},
        Meddling{"replayed", [](std::string& records) { records += records; }, true},
        Meddling{"dropped", [](std::string& records) { records.clear(); }},
        Meddling{"truncated", [](std::string& records) { records.resize(records.size() / 2); }},
        Meddling{"too_long", [](std::string& records) { records.replace(3, 2, "\xff\xff"); }},
        Meddling{"plain_text", [](std::string& records) { records.insert(0, "GET / HTTP/1.1\n"); }},
        Meddling{"plain_close_alert",
                 [](std::string& records) { records.insert(0, "\x15\3\3\0\2\1\0", 7); }}),
    ::testing::PrintToStringParamName());

TEST_F(Meddler, AConnectionThatEndsInsideARecordIsALoss) {
  const auto [host, member] = form_through_proxy(options());
  Work<Message> receive = host.recv(1);
  send_and_meddle(member, 1, [](std::string& records) { records.resize(records.size() / 2); });
  proxy.set(Proxy::Mode::cut);
  EXPECT_TRUE(is(failure(receive), Errc::peer_lost, host, 1));
}

}  // namespace
}  // namespace manyworld::test
