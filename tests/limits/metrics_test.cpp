// The latencies that a manager records, and its metrics as Prometheus's own checker sees them.
#include "manyworld/metrics.hpp"

#include <numeric>

#include "support/fixture.hpp"
#include "support/prometheus.hpp"

namespace manyworld::test {
namespace {

using Metrics = WorldTest;

std::uint64_t count_of(const Histogram& histogram) {
  return std::reduce(histogram.buckets.begin(), histogram.buckets.end());
}

ManagerStatus status_with(const std::vector<std::string>& names) {
  ManagerStatus status;
  for (const std::string& name : names) status.worlds.push_back({.name = name, .size = 1});
  return status;
}

TEST_F(Metrics, GiveEachValueOfAStatus) {
  PeerStatus peer{.rank = 2, .connected = true, .pending_sends = 3, .pending_receives = 4};
  peer.queued_messages = 5;
  peer.queued_bytes = 6;
  peer.counters = {UINT64_MAX, 8, 9, 10, {{Route::gloo, {11, 12}}}, 13, 14};
  peer.latencies.recovery.buckets[1] = 1;
  peer.latencies.recovery.buckets.back() = 2;
  peer.latencies.recovery.sum = 100s + 2500ns;
  PeerStatus other = peer;
  other.rank = 0;
  const std::string page = to_prometheus(
      {.worlds = {{.name = "w", .rank = 1, .size = 3, .ready = true, .peers = {other, peer}}}});

  for (const std::string line : {
           "worlds 1",
           R"(world_info{world="w",rank="1",backend="auto"} 1)",
           R"(world_ranks{world="w"} 3)",
           R"(world_ready{world="w"} 1)",
           R"(peer_connected{world="w",peer="2"} 1)",
           R"(pending_sends{world="w",peer="2"} 3)",
           R"(pending_receives{world="w",peer="2"} 4)",
           R"(queued_messages{world="w",peer="2"} 5)",
           R"(queued_bytes{world="w",peer="2"} 6)",
           R"(messages_sent_total{world="w",peer="2"} 18446744073709551615)",
           R"(messages_received_total{world="w",peer="2"} 8)",
           R"(sessions_total{world="w",peer="2"} 9)",
           R"(losses_total{world="w",peer="2"} 10)",
           R"(sent_bytes_total{world="w",peer="2",route="gloo"} 11)",
           R"(received_bytes_total{world="w",peer="2",route="gloo"} 12)",
           R"(sends_refused_total{world="w",peer="2"} 13)",
           R"(sends_lost_total{world="w",peer="2"} 14)",
           R"(recovery_seconds_bucket{world="w",le="0.000001"} 0)",
           R"(recovery_seconds_bucket{world="w",le="0.000003"} 2)",
           R"(recovery_seconds_bucket{world="w",le="30"} 2)",
           R"(recovery_seconds_bucket{world="w",le="+Inf"} 6)",
           R"(recovery_seconds_sum{world="w"} 200.000005)",
           R"(recovery_seconds_count{world="w"} 6)",
           R"(delivery_seconds_count{world="w"} 0)",
       }) {
    EXPECT_TRUE(contains(page, "\nmanyworld_" + line + "\n"));
  }
}

TEST_F(Metrics, AreReadyOnlyIfEveryWorldIsAndNothingElseObjects) {
  const auto ready = [](const ManagerStatus& status) {
    return series_in(to_prometheus(status)).at("ready");
  };
  EXPECT_EQ(ready({.worlds = {{.name = "a", .ready = true}}}), 1);
  EXPECT_EQ(ready({.worlds = {{.name = "a", .ready = true}, {.name = "b"}}}), 0);
  EXPECT_EQ(ready({.worlds = {{.name = "a", .ready = true}}, .not_ready = "a stage is empty"}), 0);
}

TEST_F(Metrics, KeepNamesApartAndOnOneLine) {
  const auto lines_in = [](const std::string& page) { return std::ranges::count(page, '\n'); };
  const auto usual_lines = lines_in(to_prometheus(status_with({"plain"})));
  std::map<std::string, std::string> name_of_page;
  for (const std::string& name : awkward_names()) {
    const std::string page = to_prometheus(status_with({name}));
    EXPECT_EQ(lines_in(page), usual_lines);
    EXPECT_TRUE(name_of_page.emplace(page, name).second) << name;
  }
  EXPECT_TRUE(contains(to_prometheus(status_with({"w\xc3\xb6rld \"\\\xff"})),
                       "{world=\"w\xc3\xb6rld "
                       R"(\"\\\\\\xff"})"));
}

TEST_F(Metrics, SatisfyPromtool) {
  if (!has_promtool()) GTEST_SKIP() << "promtool is not on PATH";
  EXPECT_NE(complaints_about("# HELP a b\n# TYPE a gauge\na{b=\"\xff\"} 1\n"), "");
  const auto [host, member] = form_pair(options(2, awkward_names().front()));
  talk(host, member);
  EXPECT_EQ(complaints_about(to_prometheus(owner(host).manager().status())), "");
  EXPECT_EQ(complaints_about(to_prometheus(status_with(awkward_names()))), "");
  EXPECT_EQ(complaints_about(to_prometheus({})), "");
}

TEST_F(Metrics, SampleSmallSendsAndDeliveries) {
  const auto [host, member] = form_pair(options());
  constexpr int samples = 20;
  const auto start = std::chrono::steady_clock::now();
  for (const bool by_inbox : {false, true}) {
    for (unsigned i = 0; i < samples / 2 * Latencies::sampling; ++i) {
      finish(member.send(numbered(1), 0));
      finish(by_inbox ? owner(host).manager().recv_any() : host.recv(1));
    }
  }
  const Duration taken = std::chrono::steady_clock::now() - start;
  const Latencies sent = status_of(member, 0).latencies;
  for (const Histogram& each : {sent.small_send, status_of(host, 1).latencies.delivery}) {
    EXPECT_NEAR(static_cast<double>(count_of(each)), samples, 2);
    EXPECT_GT(each.sum, 0s);
    EXPECT_LT(each.sum, taken);
  }
  EXPECT_EQ(sent.large_send, Histogram());
}

TEST_F(Metrics, TimeEveryLargeSendThatSucceeds) {
  const auto [host, member] = form_pair(options());
  EXPECT_TRUE(is(failure(member.send(numbered(0, large), 0, {.timeout = 1ms})), Errc::timeout));
  Work<void> sent = member.send(numbered(1, large), 0);
  EXPECT_FALSE(sent.wait_for(moment));
  EXPECT_EQ(number_in(host.recv(1)), 1);
  finish(sent);

  const Histogram times = status_of(member, 0).latencies.large_send;
  EXPECT_EQ(count_of(times), 1U);
  EXPECT_GE(times.sum, moment);
  const auto bucket =
      static_cast<std::size_t>(std::ranges::find(times.buckets, 1U) - times.buckets.begin());
  EXPECT_GT(times.sum, std::chrono::microseconds(Histogram::bounds_us.at(bucket - 1)));
  EXPECT_LE(times.sum, std::chrono::microseconds(Histogram::bounds_us.at(bucket)));
}

TEST_F(Metrics, TimeARecoveryFromALossButNotFromAGoodbye) {
  const WorldOptions shared = options();
  const auto [host, member] = form_pair(shared);
  const Peer first = host.peer(1);
  finish(member.leave());
  join(shared, 1);
  const Peer second = await_peer(host, 1, first);
  EXPECT_EQ(status_of(host, 1).latencies.recovery, Histogram());

  ASSERT_TRUE(second.evict("a test"));
  EXPECT_FALSE(host.wait_ready().wait_for(moment));
  join(shared, 1);
  await_peer(host, 1, second);
  const Histogram times = status_of(host, 1).latencies.recovery;
  EXPECT_EQ(count_of(times), 1U);
  EXPECT_GE(times.sum, moment);
}

}  // namespace
}  // namespace manyworld::test
