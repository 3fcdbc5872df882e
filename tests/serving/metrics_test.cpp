// How a pool's status and a replica's become metrics.
#include "metrics.hpp"

#include <fstream>
#include <sstream>

#include "support/fixture.hpp"
#include "support/prometheus.hpp"

namespace manyworld::test {
namespace {

using serving::metrics_page;
using Series = std::map<std::string, double>;

void expect_among(const Series& series, const Series& expected) {
  for (const auto& [name, value] : expected) {
    ASSERT_TRUE(series.contains(name)) << name;
    EXPECT_EQ(series.at(name), value) << name;
  }
}

HandlerTotals some_handlers() {
  HandlerTotals totals{.served = 11, .failed = 12};
  totals.batch_size = {{1, 0, 2}, 8};
  totals.handler_microseconds.counts[0] = 1;
  totals.handler_microseconds.counts[10] = 2;
  totals.handler_microseconds.counts.back() = 4;
  totals.handler_microseconds.sum = 2'500'001;
  return totals;
}

PoolStatus pool_with(const std::vector<std::string>& models) {
  PoolStatus pool;
  for (const std::string& name : models) pool.models.push_back({.name = name, .stages = {{}}});
  return pool;
}

TEST(ServingMetrics, GiveEachValueOfAPool) {
  const PoolStatus pool{
      .replicas = {{.stage = 1, .model = "m", .conversations = 20},
                   {.stage = 1, .draining = true, .out = true, .model = "m", .conversations = 1},
                   {.stage = 0, .out = true, .model = "m"}},
      .unread_errors = 2,
      .conversations = 3,
      .not_ready = "why",
      .models = {{.name = "m",
                  .not_ready = "why",
                  .queued = 4,
                  .in_flight = 5,
                  .requests = {{"ok", 6}, {"too_large", 7}},
                  .retries = 8,
                  .replays = 9,
                  .queue_microseconds = {{13}, 13},
                  .first_output_microseconds = {{14}, 14},
                  .stages = {{}, {1, 10, some_handlers()}}}}};
  expect_among(series_in(metrics_page(pool, {})),
               {{"pool_ready", 0},
                {"pool_unread_errors_total", 2},
                {"pool_conversations", 3},
                {R"(pool_model_ready{model="m"})", 0},
                {R"(pool_queued_requests{model="m"})", 4},
                {R"(pool_in_flight_requests{model="m"})", 5},
                {R"(pool_requests_total{model="m",outcome="ok"})", 6},
                {R"(pool_requests_total{model="m",outcome="too_large"})", 7},
                {R"(pool_requests_total{model="m",outcome="timeout"})", 0},
                {R"(pool_retries_total{model="m"})", 8},
                {R"(pool_replays_total{model="m"})", 9},
                {R"(pool_queue_seconds_count{model="m"})", 13},
                {R"(pool_first_output_seconds_count{model="m"})", 14},
                {R"(pool_replicas{model="m",stage="0",state="ready"})", 0},
                {R"(pool_replicas{model="m",stage="0",state="out"})", 1},
                {R"(pool_replicas{model="m",stage="1",state="ready"})", 1},
                {R"(pool_replicas{model="m",stage="1",state="draining"})", 1},
                {R"(pool_replicas{model="m",stage="1",state="out"})", 0},
                {R"(pool_pinned_conversations{model="m",stage="1"})", 21},
                {R"(pool_replicas_lost_total{model="m",stage="1"})", 10},
                {R"(pool_handled_total{model="m",stage="1",outcome="ok"})", 11},
                {R"(pool_handled_total{model="m",stage="1",outcome="failed"})", 12},
                {R"(pool_batch_size_bucket{model="m",stage="1",le="2"})", 1},
                {R"(pool_batch_size_bucket{model="m",stage="1",le="4"})", 3},
                {R"(pool_batch_size_sum{model="m",stage="1"})", 8},
                {R"(pool_handler_seconds_bucket{model="m",stage="1",le="0.000512"})", 1},
                {R"(pool_handler_seconds_bucket{model="m",stage="1",le="0.001024"})", 3},
                {R"(pool_handler_seconds_bucket{model="m",stage="1",le="268.435456"})", 3},
                {R"(pool_handler_seconds_bucket{model="m",stage="1",le="+Inf"})", 7},
                {R"(pool_handler_seconds_sum{model="m",stage="1"})", 2.500001}});
}

TEST(ServingMetrics, GiveEachValueOfAReplica) {
  const ReplicaActivity replica{"m", "v", 2, "", 3, 4, 5, 6, some_handlers(), {{7}, 7}};
  expect_among(series_in(metrics_page(replica, {})),
               {{R"(replica_info{model="m",stage="2",version="v"})", 1},
                {R"(replica_ready{model="m",stage="2"})", 1},
                {R"(replica_leaders{model="m",stage="2"})", 3},
                {R"(replica_queued_requests{model="m",stage="2"})", 4},
                {R"(replica_running_requests{model="m",stage="2"})", 5},
                {R"(replica_conversations{model="m",stage="2"})", 6},
                {R"(replica_queue_seconds_count{model="m",stage="2"})", 7},
                {R"(replica_handled_total{model="m",stage="2",outcome="ok"})", 11},
                {R"(replica_batch_size_count{model="m",stage="2"})", 3},
                {R"(replica_handler_seconds_count{model="m",stage="2"})", 7}});
}

TEST(ServingMetrics, SumServingsWorldsAndKeepTheProgramsOwn) {
  const PeerStatus peer{
      .connected = true, .link = Route::shm, .pending_sends = 2, .queued_bytes = 5};
  ManagerStatus manager;
  for (const char* name : {"replica/a/987", "link/987/986", "link/mine"}) {
    manager.worlds.push_back({.name = name, .ready = true, .peers = {peer}});
  }
  for (const std::string& page :
       {metrics_page(PoolStatus{}, manager), metrics_page(ReplicaActivity{}, manager)}) {
    EXPECT_FALSE(contains(page, "987"));
    expect_among(series_in(page), {{R"(serving_connections{link="shm"})", 2},
                                   {R"(serving_connections{link="tcp"})", 0},
                                   {"serving_pending_sends", 4},
                                   {"serving_unread_bytes", 10},
                                   {R"(world_ready{world="link/mine"})", 1}});
  }
}

TEST(ServingMetrics, KeepAwkwardNamesApartAndValid) {
  const auto count_for = [](const std::vector<std::string>& models) {
    return series_in(metrics_page(pool_with(models), {})).size();
  };
  const std::vector<std::string> names = awkward_names();
  EXPECT_EQ(count_for(names) - count_for({}), names.size() * (count_for({"m"}) - count_for({})));

  if (!has_promtool()) GTEST_SKIP() << "promtool is not on PATH";
  EXPECT_EQ(complaints_about(metrics_page(pool_with(names), {})), "");
  EXPECT_EQ(complaints_about(metrics_page(PoolStatus{}, {})), "");
  EXPECT_EQ(complaints_about(metrics_page(ReplicaActivity{names[0], names[7]}, {})), "");
}

TEST(ServingMetrics, AreAllInTheManual) {
  std::ostringstream manual;
  manual << std::ifstream(MANYWORLD_METRICS_MANUAL).rdbuf();
  std::istringstream lines(metrics_page(PoolStatus{}, {}) + metrics_page(ReplicaActivity{}, {}));
  constexpr std::string_view start = "# TYPE manyworld_";
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with(start)) continue;
    const std::string name = line.substr(start.size(), line.rfind(' ') - start.size());
    EXPECT_NE(manual.str().find("`" + name + "`"), std::string::npos) << name;
  }
}

}  // namespace
}  // namespace manyworld::test
