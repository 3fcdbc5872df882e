// The probes and the metrics of live pools and replicas.
#include <set>

#include "fixture.hpp"
#include "http_client.hpp"
#include "support/prometheus.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

const std::string any_port = "127.0.0.1:0";

std::size_t listening_sockets() {
  return std::ranges::count_if(open_descriptors(), [](int descriptor) {
    int listens = 0;
    int family = 0;
    socklen_t size = sizeof(int);
    getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
    getsockopt(descriptor, SOL_SOCKET, SO_DOMAIN, &family, &size);
    return listens != 0 && family != AF_UNIX;
  });
}

std::map<std::string, double> scrape(const std::string& address) {
  return series_in(http_get(address, "/metrics").body);
}

/// Waits until /readyz gives that status, with `reason` in its text. The reason can change: the
/// leader may hear that a link broke before it hears that the replica at its end is gone.
void await_readiness(const std::string& address, int status, std::string_view reason = {},
                     Where where = Where::here()) {
  until(
      [&] {
        const HttpReply reply = http_get(address, "/readyz");
        return reply.status == status && contains(reply.body, reason);
      },
      where);
  EXPECT_EQ(http_get(address, "/livez").status, 200);
}

using ServingHttp = Serving;

TEST_F(ServingHttp, OpensAPortOnlyIfAskedAndOnlyUntilItCloses) {
  const std::size_t before = listening_sockets();
  EXPECT_EQ(lead().http_address(), "");
  EXPECT_EQ(add(echo).replica.http_address(), "");
  finish(pool->wait_ready());
  const std::size_t without_http = listening_sockets();
  runners.clear();
  pool.reset();
  until([&] { return listening_sockets() == before; });

  lead({.http = any_port});
  Runner& runner = add(echo, {.http = any_port});
  finish(pool->wait_ready());
  EXPECT_EQ(listening_sockets(), without_http + 2);
  runner.replica.close();
  EXPECT_TRUE(pool->close());
  until([&] { return listening_sockets() == before; });
}

TEST_F(ServingHttp, ABadOrBusyAddressLeavesNothingBehind) {
  const Pool holder({.address = any_port, .http = any_port});
  const std::size_t before = listening_sockets();
  for (const auto& [address, code] : {std::pair(holder.http_address(), Errc::address_in_use),
                                      std::pair(std::string("9090"), Errc::invalid_argument)}) {
    const std::string& http = address;
    EXPECT_EQ(thrown_by([&] { lead({.http = http}); }).code, code);
    EXPECT_EQ(thrown_by([&] { add(echo, {.http = http}); }).code, code);
    EXPECT_EQ(listening_sockets(), before);
  }
}

TEST_F(ServingHttp, APoolIsReadyOnlyWithEveryStageAndUntilItDrains) {
  const std::string http = lead({.stages = 2, .http = any_port}).http_address();
  EXPECT_EQ(http_get(http, "/readyz").status, 503);
  add(echo);
  await_replicas(1);
  await_readiness(http, 503, "stage 1");
  Runner& last = add(echo, {.stage = 1});
  await_readiness(http, 200);
  EXPECT_EQ(scrape(http).at("pool_ready"), 1);

  last.replica.close();
  await_readiness(http, 503, "stage 1");
  std::vector<Work<Message>> stuck(5);
  for (Work<Message>& work : stuck) work = pool->submit(text("stuck"));
  auto series = scrape(http);
  EXPECT_EQ(series.at("pool_ready"), 0);
  EXPECT_EQ(series.at("ready"), 0);
  EXPECT_EQ(series.at(R"(pool_queued_requests{model=""})"), 5);
  EXPECT_EQ(series.at(R"(pool_replicas{model="",stage="1",state="ready"})"), 0);
  EXPECT_EQ(series.at(R"(pool_replicas_lost_total{model="",stage="1"})"), 1);

  add(echo, {.stage = 1});
  await_readiness(http, 200);
  for (Work<Message>& work : stuck) finish(work);
  series = scrape(http);
  EXPECT_EQ(series.at(R"(pool_requests_total{model="",outcome="ok"})"), 5);
  EXPECT_EQ(series.at(R"(pool_queue_seconds_count{model=""})"), 5);
  EXPECT_EQ(series.at(R"(pool_first_output_seconds_count{model=""})"), 5);
  for (const std::string stage : {"0", "1"}) {
    until([&] {
      return scrape(http).at(R"(pool_handler_seconds_count{model="",stage=")" + stage + "\"}") == 5;
    });
  }

  finish(pool->drain());
  await_readiness(http, 503, "drain");
  EXPECT_TRUE(contains(pool->manager().status().not_ready, "drain"));
}

TEST_F(ServingHttp, AReplicaIsReadyWhileItHasALeaderAndDoesNotDrain) {
  Runner& runner = add(gated(), {.model = "m", .http = any_port});
  const std::string http = runner.replica.http_address();
  EXPECT_EQ(http_get(http, "/readyz").status, 503);
  lead();
  await_readiness(http, 200);
  pool.reset();
  await_readiness(http, 503);
  lead();
  await_readiness(http, 200);

  Work<Message> work = pool->submit(text("slow"), {.model = "m"});
  latch.await_arrival();
  EXPECT_EQ(scrape(http).at(R"(replica_running_requests{model="m",stage="0"})"), 1);
  runner.replica.drain();
  await_readiness(http, 503, "drain");
  latch.open();
  finish(work);
  until([&] {
    return series_in(runner.replica.metrics())
               .at(R"(replica_handled_total{model="m",stage="0",outcome="ok"})") == 1;
  });
}

TEST_F(ServingHttp, NeitherRestartsNorCallersAddSeries) {
  const std::string leader = lead({.stages = 2, .http = any_port}).http_address();
  const std::string first = add(echo, {.model = "m", .http = any_port}).replica.http_address();
  std::set<std::string> seen;
  std::size_t after_one_life = 0;
  for (int life = 0; life < 6; ++life) {
    const std::string number = std::to_string(life);
    add(echo, {.stage = 1, .name = "pod-" + number, .model = "m"});
    finish(pool->submit(text("a"), {.model = "m"}));
    EXPECT_EQ(failure(pool->submit(text("b"), {.timeout = 1ms, .model = number})).code,
              Errc::timeout);
    for (const std::string& http : {leader, first}) {
      for (const auto& [name, value] : scrape(http)) seen.insert(name);
    }
    if (life == 0) after_one_life = seen.size();
    runners.pop_back();
    await_replicas(1);
  }
  EXPECT_EQ(seen.size(), after_one_life);
  EXPECT_EQ(scrape(leader).at(R"(pool_replicas_lost_total{model="m",stage="1"})"), 6);
}

TEST_F(ServingHttp, OddNamesGiveValidPages) {
  const std::string leader = lead({.http = any_port}).http_address();
  std::string replica;
  for (const std::string name : {"a\"} 1\nmanyworld_pool_ready 9\n#", "\xff\\"}) {
    replica = add(echo, {.model = name, .version = name, .http = any_port}).replica.http_address();
    finish(pool->submit(text("a"), {.model = name}));
    EXPECT_FALSE(scrape(replica).empty());
  }
  EXPECT_EQ(failure(pool->submit(text("b"), {.timeout = 1ms, .model = "x"})).code, Errc::timeout);
  EXPECT_EQ(scrape(leader).at("pool_ready"), 1);
  EXPECT_TRUE(is(thrown_by([&] { add(echo, {.model = "(unknown)"}); }), Errc::invalid_argument));

  if (!has_promtool()) GTEST_SKIP() << "promtool is not on PATH";
  EXPECT_EQ(complaints_about(http_get(leader, "/metrics").body), "");
  for (const Runner& runner : runners) EXPECT_EQ(complaints_about(runner.replica.metrics()), "");
}

}  // namespace
}  // namespace manyworld::test
