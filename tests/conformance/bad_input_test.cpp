// Wrong options, members who disagree, and strangers on the port. None may harm other traffic.
#include <random>
#include <tuple>

#include "support/fixture.hpp"
#include "support/names.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

/// Each test runs beside a healthy world in the same manager, which must not notice.
class BadInput : public WorldTest {
 protected:
  void SetUp() override {
    healthy = options(2, "healthy");
    healthy.address = port.address();
    std::tie(host_, member_) = form_pair(leader, healthy);
  }

  void TearDown() override {
    talk(host_, member_);
    EXPECT_EQ(status_of(host_, 1).counters.sessions, 1U);
  }

  /// Joins with options that `spoil` has changed, which must be refused with `word` in the cause.
  void expect_invalid(std::string_view word, const std::function<void(WorldOptions&)>& spoil,
                      Where where = Where::here()) {
    WorldOptions spoiled = healthy;
    spoiled.name = "spoiled";
    spoil(spoiled);
    const Error error = thrown_by([&] { leader.manager().join(spoiled); }, where);
    EXPECT_TRUE(is(error, Errc::invalid_argument)) << "from line " << where.line;
    EXPECT_TRUE(contains(error.message(), word)) << "from line " << where.line;
    EXPECT_EQ(leader.manager().status().worlds.size(), 1U);
  }

  /// A second world on the healthy one's port.
  [[nodiscard]] WorldOptions neighbour() const {
    WorldOptions result = healthy;
    result.name = "neighbour";
    return result;
  }

  const Names no_dns;
  const Port& port = reserve_port();
  TestManager& leader = start();
  WorldOptions healthy;

 private:
  World host_;
  World member_;
};

TEST_F(BadInput, OptionsOutOfRangeAreNamed) {
  expect_invalid("name", [](WorldOptions& o) { o.name = ""; });
  expect_invalid("name", [](WorldOptions& o) { o.name.assign(256, 'n'); });
  expect_invalid("rank", [](WorldOptions& o) { o.rank = -1; });
  expect_invalid("rank", [](WorldOptions& o) { o.rank = 2; });
  expect_invalid("size", [](WorldOptions& o) { o.size = 0; });
  expect_invalid("size", [](WorldOptions& o) { o.size = 4097; });
  expect_invalid("timeout", [](WorldOptions& o) { o.timeout = 9ms; });
  expect_invalid("timeout", [](WorldOptions& o) { o.timeout = -1s; });
  expect_invalid("transfer_timeout", [](WorldOptions& o) { o.transfer_timeout = 0s; });
  expect_invalid("inline_limit", [](WorldOptions& o) { o.inline_limit = 16 * mib + 1; });
  expect_invalid("window", [](WorldOptions& o) { o.window = 4 * kib - 1; });
  expect_invalid("max_pending_sends", [](WorldOptions& o) { o.max_pending_sends = 0; });
  expect_invalid("max_pending_receives", [](WorldOptions& o) { o.max_pending_receives = 0; });
  expect_invalid("backend", [](WorldOptions& o) { o.backend = static_cast<Backend>(99); });
  expect_invalid("inbox", [&](WorldOptions& o) { o.inbox = start().manager().make_inbox(); });
}

TEST_F(BadInput, OptionsAtTheEdgeOfTheirRangeWork) {
  WorldOptions edge = neighbour();
  edge.name.assign(255, 'n');
  edge.size = 4096;
  edge.timeout = Duration::max();
  talk(leader.join(edge, 0), join(edge, 4095));
}

TEST_F(BadInput, MalformedAddressesAreQuoted) {
  expect_invalid("address", [](WorldOptions& o) { o.address = ""; });
  for (const char* bad : {"127.0.0.1:", "127.0.0.1:port", "127.0.0.1:65536", "127.0.0.1:-1", "[::1",
                          "[::1]80", "local host:80", "tcp://127.0.0.1:80"}) {
    expect_invalid(bad, [bad](WorldOptions& o) { o.address = bad; });
    expect_invalid(bad, [bad](WorldOptions& o) { o.listen_address = bad; });
    expect_invalid(bad, [bad](WorldOptions& o) { o.advertise_address = bad; });
  }
  expect_invalid("port", [](WorldOptions& o) {
    o.rank = 1;
    o.address = "127.0.0.1:0";
  });
}

TEST_F(BadInput, ALookupGivenAsTheAddressNamesTheRightOption) {
  for (const char* lookup : {"file:///tmp/shared", " STORE://127.0.0.1:80/job"}) {
    expect_invalid("option lookup", [lookup](WorldOptions& o) { o.address = lookup; });
  }
}

TEST_F(BadInput, AcceptChecksItsOptionsToo) {
  const AcceptOptions good{.pattern = "*", .size = 2, .address = port.address()};
  std::vector<AcceptOptions> bad(4, good);
  bad[0].pattern = "";
  bad[1].size = 1;
  bad[2].address = "127.0.0.1:port";
  bad[3].world.window = 1;
  for (const AcceptOptions& each : bad) {
    EXPECT_TRUE(is(thrown_by([&] { leader.manager().accept(each); }), Errc::invalid_argument));
  }
}

TEST_F(BadInput, ANameIsJoinedOnceInAManager) {
  for (const int rank : {0, 1}) {
    const Error error = thrown_by([&] { leader.join(healthy, rank); });
    EXPECT_TRUE(is(error, Errc::name_in_use));
    EXPECT_EQ(error.world, healthy.name);
  }
}

TEST_F(BadInput, ABusyPortIsNamed) {
  // If the listener used SO_REUSEPORT, a second host would get in and take half of the dials.
  TestManager& rival = start();
  const Error error = thrown_by([&] { rival.join(healthy, 0); });
  EXPECT_TRUE(is(error, Errc::address_in_use));
  EXPECT_TRUE(contains(error.message(), port.address()));
  const AcceptOptions same_port{.pattern = "*", .size = 2, .address = port.address()};
  EXPECT_TRUE(is(thrown_by([&] { rival.manager().accept(same_port); }), Errc::address_in_use));

  const Port& other_port = reserve_port();
  WorldOptions blocked = neighbour();
  blocked.address = other_port.address();
  {
    const Socket stranger = Socket::listen(other_port.number());
    EXPECT_TRUE(is(thrown_by([&] { leader.join(blocked, 0); }), Errc::address_in_use));
  }
  talk(leader.join(blocked, 0), rival.join(blocked, 1));
}

TEST_F(BadInput, AMemberThatDisagreesClosesAndTheHostIsUnharmed) {
  const WorldOptions agreed = neighbour();
  const World host = leader.join(agreed, 0);
  WorldOptions other_size = agreed;
  other_size.size = 7;
  WorldOptions other_backend = agreed;
  other_backend.backend = Backend::tcp;

  for (const auto& [wrong, rank, word] : {std::tuple{other_size, 1, "size"},
                                          {other_size, 6, "size"},
                                          {other_backend, 1, "backend"}}) {
    const World member = join(wrong, rank);
    const Error error = failure(member.send(numbered(1), 0));
    EXPECT_TRUE(is(error, Errc::incompatible));
    EXPECT_TRUE(contains(error.cause, word));
    EXPECT_TRUE(is(failure(member.wait_ready()), Errc::incompatible));
    EXPECT_TRUE(is(failure(owner(member).manager().recv_any()), Errc::incompatible));
    EXPECT_TRUE(is(owner(member).await(EventKind::closed).error.value(), Errc::incompatible));
  }
  talk(host, join(agreed, 1));
  EXPECT_EQ(status_of(host, 1).counters.sessions, 1U);
}

TEST_F(BadInput, AMemberThatDisagreesWithAnAcceptorCreatesNoWorld) {
  leader.manager().accept({.pattern = "*", .size = 3, .address = port.address()});
  EXPECT_TRUE(is(await_closed(join(neighbour(), 1)), Errc::incompatible));
  EXPECT_EQ(leader.manager().status().worlds.size(), 1U);
}

TEST_F(BadInput, ANewcomerToATakenRankWaitsAndSaysWhy) {
  const World newcomer = join(healthy, 1);
  await_reason(newcomer, "rank_taken");
  const Error error = failure(newcomer.wait_ready({.timeout = moment}));
  EXPECT_TRUE(is(error, Errc::timeout));
  EXPECT_TRUE(contains(error.cause, "rank_taken"));
  EXPECT_FALSE(newcomer.status().closed);
}

/// What scanners, health checks and confused clients do. Returns the ones that stay connected.
std::vector<Socket> pester(int port) {
  std::mt19937 random(1);
  std::string noise(4096, '\0');
  std::vector<Socket> lingering;
  for (int i = 0; i < 25; ++i) {
    Socket::dial(port);
    Socket::dial(port).reset();
    Socket::dial(port).write_some("GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n");
    for (char& byte : noise) byte = static_cast<char>(random());
    lingering.emplace_back(Socket::dial(port)).write_some(noise);
    lingering.emplace_back(Socket::dial(port)).write_some(std::string(64, '\xff'));
    lingering.emplace_back(Socket::dial(port)).write_some("M");
    lingering.push_back(Socket::dial(port));
  }
  return lingering;
}

using Strangers = WorldTest;

TEST_F(Strangers, HaveNoEffectWhileFormingOrInTraffic) {
  for (const RouteCase& each : every_route()) {
    SCOPED_TRACE(each.name);
    const Port& host_port = reserve_port();
    const Port& member_port = reserve_port();
    WorldOptions shared = options_on(each, 3);
    shared.address = host_port.address();
    WorldOptions listening = shared;
    listening.listen_address = member_port.address();

    const World host = join(shared, 0);
    const std::size_t heap = heap_bytes();
    const std::vector<Socket> before_forming = pester(host_port.number());
    const World first = join(listening, 1);
    await_peer(first, 0);
    const std::vector<Socket> at_a_member = pester(member_port.number());
    const World second = join(shared, 2);
    finish(second.wait_ready());
    EXPECT_LT(heap_bytes(), heap + 16 * mib);

    Work<Message> receive = host.recv(1);
    Work<void> send = first.send(numbered(1, 16 * mib), 0);
    const std::vector<Socket> in_traffic = pester(host_port.number());
    EXPECT_EQ(number_in(receive), 1);
    finish(send);
    talk(first, second);
    for (const World& world : {host, first}) {
      EXPECT_LE(owner(world).warnings(), 10U);
      EXPECT_EQ(owner(world).count(EventKind::peer_lost), 0U);
      EXPECT_EQ(status_of(world, 2).counters.sessions, 1U);
    }
  }
}

TEST_F(Strangers, ThatStaySilentAreHungUpOn) {
  const Port& port = reserve_port();
  WorldOptions watched = options();
  watched.address = port.address();
  watched.timeout = 100ms;
  join(watched, 0);
  const Socket silent = Socket::dial(port.number());
  until([&] { return silent.hung_up(); });
}

TEST_F(Strangers, ThatAnswerADialAreRetriedUntilTheHostComes) {
  const Port& port = reserve_port();
  WorldOptions shared = options();
  shared.address = port.address();
  shared.timeout = short_timeout;
  Socket listener = Socket::listen(port.number());
  const World member = join(shared, 1);

  std::vector<Socket> answered;
  for (const char* answer : {"HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n", "", "?"}) {
    Socket& dial = answered.emplace_back();
    until([&] { return static_cast<bool>(dial = listener.accept()); });
    dial.write_some(answer);
    if (*answer == '?') dial.reset();
  }
  listener = {};
  EXPECT_FALSE(member.status().closed);
  talk(join(shared, 0), member);
}

}  // namespace
}  // namespace manyworld::test
