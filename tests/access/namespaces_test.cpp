// Who may join: each set-up with real processes, in network namespaces and as two users.
#include <fcntl.h>
#include <sched.h>

#include <filesystem>
#include <future>
#include <iomanip>

#include "chaos/network.hpp"
#include "support/driven_process.hpp"
#include "support/fixture.hpp"
#include "support/proxy.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

using tools::Network;

constexpr int host_port = 7000;
constexpr int another_user = 12345;

const Environment nothing;
const Environment token{{"MANYWORLD_TOKEN", "a secret"}};
const Environment wrong_token{{"MANYWORLD_TOKEN", "a guess"}};
const Environment plain_token{{"MANYWORLD_TOKEN", "a secret"}, {"MANYWORLD_ENCRYPT", "0"}};
const Environment plain_wrong_token{{"MANYWORLD_TOKEN", "a guess"}, {"MANYWORLD_ENCRYPT", "0"}};
const Environment strangers{{"MANYWORLD_ALLOW_STRANGERS", "1"}};

/// Where ranks 1 and 2 are, as seen from rank 0.
enum class Place {
  beside,
  /// Each in a network namespace of its own.
  apart,
  /// The same, with a `socket_directory` in common.
  apart_with_directory,
};

struct Setting {
  std::string name;
  Environment host;
  Environment members;
  Place place = Place::apart;
  bool other_user = false;
  Backend backend = Backend::automatic;

  /// For members that are admitted.
  Route link = Route::tcp;
  bool encrypted = false;
  /// For a member that is refused: a part of what it is told, and whether it still gets the status.
  std::string advice{};
  bool gets_status = false;
};

std::ostream& operator<<(std::ostream& out, const Setting& each) { return out << each.name; }

/// Calls `job` on a thread in that host's network namespace. Threads that it starts stay there.
void on_host(int host, const std::function<void()>& job) {
  std::async(std::launch::async, [&] {
    const std::string path = "/run/netns/" + Network::on(host).back();
    const tools::Descriptor space(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (::setns(space.get(), CLONE_NEWNET) != 0) give_up("cannot enter " + path);
    job();
  }).get();
}

class Namespaces : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const auto why_not = network_.create(3)) GTEST_SKIP() << *why_not;
    std::filesystem::permissions(directory_.path(), std::filesystem::perms::all);
  }

  [[nodiscard]] WorldOptions options_for(const Setting& setting, int size) const {
    WorldOptions options{.name = "test",
                         .size = size,
                         .address = Network::address(0) + ":" + std::to_string(host_port),
                         .backend = setting.backend};
    if (setting.place == Place::apart_with_directory) options.socket_directory = directory_.path();
    return options;
  }

  static DrivenProcess start(const Setting& setting, const WorldOptions& options, int rank) {
    DrivenProcess process(rank == 0 ? setting.host : setting.members,
                          Network::on(setting.place == Place::beside ? 0 : rank));
    if (rank != 0 && setting.other_user) process.run("become_user", another_user);
    process.join(options, rank);
    return process;
  }

  /// How many worlds the process finds in the host's status.
  static Result<int> fetch_status_in(DrivenProcess& process, const WorldOptions& options) {
    return process.ask("fetch_status", options.address, std::quoted(options.socket_directory));
  }

 private:
  Network network_;
  TemporaryDirectory directory_;
};

class Admitted : public Namespaces, public ::testing::WithParamInterface<Setting> {};

TEST_P(Admitted, MembersTalkGetTheStatusAndComeBackAfterARestart) {
  constexpr int size = 3;
  const Setting& setting = GetParam();
  const WorldOptions options = options_for(setting, size);
  std::vector<DrivenProcess> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) ranks.push_back(start(setting, options, rank));
  const auto talk_in_a_ring = [&] {
    for (DrivenProcess& rank : ranks) rank.wait_ready();
    for (int from = 0; from < size; ++from) {
      const int to = (from + 1) % size;
      ranks[from].post(to, from, large);
      EXPECT_EQ(ranks[to].receive(from), from);
      ranks[from].run("finish");
      for (const auto& [one, other] : {std::pair{from, to}, std::pair{to, from}}) {
        // Ranks 1 and 2 are one user's, whoever that is.
        const bool local = setting.place == Place::beside && one != 0 && other != 0;
        EXPECT_EQ(static_cast<Route>(ranks[one].run("link", other)), setting.link);
        EXPECT_EQ(ranks[one].run("link_encrypted", other) == 1, setting.encrypted && !local);
      }
    }
  };
  talk_in_a_ring();
  EXPECT_EQ(fetch_status_in(ranks[1], options).value(), 1);

  for (const int victim : {0, 1}) {
    SCOPED_TRACE("after a restart of rank " + std::to_string(victim));
    ranks[victim].kill();
    for (int rank = 0; rank < size; ++rank) {
      if (rank == victim) continue;
      EXPECT_TRUE(is(ranks[rank].ask("receive", victim).error(), Errc::peer_lost));
    }
    ranks[victim] = start(setting, options, victim);
    talk_in_a_ring();
  }
}

const std::vector<Setting> admitted{
    {.name = "same_user_shm",
     .host = nothing,
     .members = nothing,
     .place = Place::beside,
     .link = Route::shm},
    {.name = "same_user_tcp",
     .host = nothing,
     .members = nothing,
     .place = Place::beside,
     .backend = Backend::tcp},
    {.name = "directory_shm",
     .host = nothing,
     .members = nothing,
     .place = Place::apart_with_directory,
     .link = Route::shm},
    {.name = "directory_tcp",
     .host = nothing,
     .members = nothing,
     .place = Place::apart_with_directory,
     .backend = Backend::tcp,
     .encrypted = true},
    {.name = "token", .host = token, .members = token, .encrypted = true},
    {.name = "token_same_user_tcp",
     .host = token,
     .members = token,
     .place = Place::beside,
     .backend = Backend::tcp},
    {.name = "token_other_user_tcp",
     .host = token,
     .members = token,
     .place = Place::beside,
     .other_user = true,
     .backend = Backend::tcp,
     .encrypted = true},
    {.name = "token_other_user_shm",
     .host = token,
     .members = token,
     .place = Place::apart_with_directory,
     .other_user = true,
     .link = Route::shm},
    {.name = "encrypt_off", .host = plain_token, .members = plain_token},
    {.name = "strangers", .host = strangers, .members = strangers, .other_user = true}};

INSTANTIATE_TEST_SUITE_P(, Admitted, ::testing::ValuesIn(admitted),
                         ::testing::PrintToStringParamName());

class Refused : public Namespaces, public ::testing::WithParamInterface<Setting> {};

TEST_P(Refused, AMemberIsToldWhatToSetAndTheRankStaysFree) {
  const Setting& setting = GetParam();
  const WorldOptions options = options_for(setting, 2);
  DrivenProcess host = start(setting, options, 0);
  DrivenProcess member = start(setting, options, 1);
  const Error error = member.await_closed();
  EXPECT_TRUE(is(error, Errc::unauthorized));
  EXPECT_TRUE(contains(error.cause, setting.advice));
  EXPECT_TRUE(contains(error.cause, "MANYWORLD_"));
  const Result<int> status = fetch_status_in(member, options);
  ASSERT_EQ(static_cast<bool>(status), setting.gets_status);
  if (!status) {
    EXPECT_TRUE(is(status.error(), Errc::unauthorized));
  }

  DrivenProcess rightful(setting.host, Network::on(0));
  rightful.join(options, 1);
  rightful.send(0, 7);
  EXPECT_EQ(host.receive(1), 7);
}

const std::vector<Setting> refused{
    {.name = "other_namespace",
     .host = nothing,
     .members = nothing,
     .advice = "different network namespaces"},
    {.name = "other_namespace_tcp",
     .host = nothing,
     .members = nothing,
     .backend = Backend::tcp,
     .advice = "different network namespaces"},
    {.name = "other_user",
     .host = nothing,
     .members = nothing,
     .place = Place::beside,
     .other_user = true,
     .advice = "different users"},
    {.name = "other_user_with_directory",
     .host = nothing,
     .members = nothing,
     .place = Place::apart_with_directory,
     .other_user = true,
     .advice = "different users"},
    {.name = "wrong_token", .host = token, .members = wrong_token, .advice = "wrong token"},
    {.name = "wrong_token_encrypt_off",
     .host = plain_token,
     .members = plain_wrong_token,
     .advice = "wrong token"},
    {.name = "token_on_host", .host = token, .members = nothing, .advice = "requires a token"},
    {.name = "token_on_host_same_user",
     .host = token,
     .members = nothing,
     .place = Place::beside,
     .advice = "requires a token"},
    {.name = "token_on_member", .host = nothing, .members = token, .advice = "has no token"},
    {.name = "token_and_strangers",
     .host = token,
     .members = strangers,
     .advice = "requires a token"},
    {.name = "strangers_on_host",
     .host = strangers,
     .members = nothing,
     .advice = "MANYWORLD_ALLOW_STRANGERS=1 on both",
     .gets_status = true},
    {.name = "strangers_on_member",
     .host = nothing,
     .members = strangers,
     .advice = "MANYWORLD_ALLOW_STRANGERS=1 on both"},
    {.name = "encrypt_off_on_host",
     .host = plain_token,
     .members = token,
     .advice = "the same MANYWORLD_ENCRYPT",
     .gets_status = true},
    {.name = "encrypt_off_on_member",
     .host = token,
     .members = plain_token,
     .advice = "the same MANYWORLD_ENCRYPT",
     .gets_status = true}};

INSTANTIATE_TEST_SUITE_P(, Refused, ::testing::ValuesIn(refused),
                         ::testing::PrintToStringParamName());

TEST_F(Namespaces, ALocalProxyDoesNotMakeARemoteProcessLocal) {
  // As in a service mesh, each of the two sees a connection with 127.0.0.1.
  TestManager manager;
  WorldOptions options{.name = "test", .size = 2, .address = "127.0.0.1:7000"};
  World host;
  std::optional<Proxy> mesh;
  on_host(0, [&] {
    mesh.emplace(host_port);
    host = manager.join(options, 0);
  });
  on_host(1, [&] { mesh->listen_here(); });

  options.address = mesh->address();
  for (const Environment& environment : {nothing, strangers}) {
    DrivenProcess member(environment, Network::on(1));
    member.join(options, 1);
    EXPECT_TRUE(is(member.await_closed(), Errc::unauthorized));
    EXPECT_TRUE(is(fetch_status_in(member, options).error(), Errc::unauthorized));
  }
  until([&] { return manager.warnings("refused 127.0.0.1:") > 0; });
  EXPECT_GT(manager.warnings("set the same MANYWORLD_TOKEN on both sides"), 0U);
  EXPECT_EQ(status_of(host, 1).counters.sessions, 0U);
}

#if defined(MANYWORLD_TEST_GLOO)
TEST_F(Namespaces, GlooReachesARemotePeerOnTheNamedInterfaceThoughItsLinkComesFromLoopback) {
  const Variable secret("MANYWORLD_TOKEN", "a secret");
  WorldOptions options{.name = "test",
                       .size = 2,
                       .address = "127.0.0.1:7000",
                       .backend = Backend::gloo,
                       .timeout = long_timeout,
                       .listen_address = "127.0.0.1",
                       .network_interface = "eth0"};
  std::optional<Proxy> mesh;
  on_host(0, [&] { mesh.emplace(host_port); });
  on_host(1, [&] { mesh->listen_here(); });
  on_host(0, [&] {
    TestManager manager;
    const World host = manager.join(options, 0);
    options.address = mesh->address();
    DrivenProcess member(token, Network::on(1));
    member.join(options, 1);
    member.post(0, 7, large);
    EXPECT_EQ(number_in(host.recv(1)), 7);
    const PeerStatus peer = status_of(host, 1);
    EXPECT_EQ(peer.route, Route::gloo);
    EXPECT_TRUE(peer.link_encrypted && !peer.route_encrypted);
  });
}
#endif

TEST_F(Namespaces, ALocalLinkToAListenerOnEveryInterfaceIsNotEncrypted) {
  const Variable secret("MANYWORLD_TOKEN", "a secret");
  on_host(0, [] {
    TestManager first;
    TestManager second;
    WorldOptions options{
        .name = "test", .size = 2, .address = "127.0.0.1:7000", .backend = Backend::tcp};
    const World member = second.join(options, 1);
    options.listen_address = has_ipv6() ? "::" : "0.0.0.0";
    const World host = first.join(options, 0);
    talk(host, member);
    EXPECT_FALSE(status_of(host, 1).link_encrypted);
  });
}

TEST_F(Namespaces, OnlyAllowingStrangersBeyondLoopbackIsWarnedOf) {
  for (const bool allowed : {false, true}) {
    const Variable variable("MANYWORLD_ALLOW_STRANGERS", allowed ? "1" : "0");
    on_host(0, [&] {
      TestManager manager;
      manager.join({.name = "near", .size = 2, .address = "127.0.0.1:0"}, 0);
      manager.join({.name = "far", .size = 2, .address = Network::address(0) + ":0"}, 0);
      if (allowed) until([&] { return manager.warnings(Network::address(0)) > 0; });
      EXPECT_EQ(manager.warnings("with allow_strangers"), allowed ? 1U : 0U);
    });
  }
}

}  // namespace
}  // namespace manyworld::test
