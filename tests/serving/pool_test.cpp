// Pools and pipelines through the public API, with each replica on a thread.
#include <algorithm>

#include "fixture.hpp"
#include "support/proxy.hpp"

namespace manyworld::test {
namespace {

TEST_F(Serving, RequestsWaitForAReplicaAndCarryTensorsTagAndMetadata) {
  Work<Message> early = lead().submit({{numbered(1), numbered(2, large)}, 7, "a"});
  const Error late = failure(pool->submit({}, {.timeout = moment}));
  EXPECT_TRUE(is(late, Errc::timeout));
  EXPECT_TRUE(contains(late.cause, "there is no replica"));
  EXPECT_TRUE(is(failure(pool->wait_ready({.timeout = moment})), Errc::timeout));

  add([](Message input) {
    return Message{{input.tensors[1]}, input.tag + 1, input.metadata + "!"};
  });
  const Message result = finish(early);
  EXPECT_EQ(number_in(result), 2);
  EXPECT_EQ(result.tag, 8);
  EXPECT_EQ(result.metadata, "a!");
}

TEST_F(Serving, WaitersPollersAndCallbacksOnManyThreadsEachGetTheirOwnResult) {
  lead();
  add(echo);
  add(echo);
  std::vector<std::future<void>> clients(4);
  for (int client = 0; client < 4; ++client) {
    clients[client] = std::async(std::launch::async, [this, client] {
      for (int i = 0; i < 100; ++i) {
        Work<Message> work = pool->submit({{numbered(client * 1000 + i)}});
        const Latch called;
        if (i % 10 == client) work.on_ready([called] { called.open(); });
        if (i % 10 == client) called.pass();
        if (i % 10 == 9) until([&] { return work.done(); });
        EXPECT_EQ(number_in(work), client * 1000 + i);
      }
    });
  }
  for (auto& client : clients) client.get();
}

TEST_F(Serving, AFullQueuePushesBack) {
  lead({.max_in_flight = 2, .max_queued = 1});
  add(gated());
  finish(pool->wait_ready());
  std::vector<Work<Message>> works(3);
  for (auto& work : works) work = pool->submit({});
  EXPECT_TRUE(is(failure(pool->submit({})), Errc::queue_full));
  Work<void> room = pool->wait_for_room();
  EXPECT_FALSE(room.wait_for(moment));
  latch.open();
  finish(room);
  for (auto& work : works) finish(work);
}

TEST_F(Serving, ErrorsOfOneRequestCostNoReplica) {
  lead();
  add([](Message input) {
    if (input.metadata == "throw") throw std::runtime_error("bad\x1b[2J\ninput");
    if (input.metadata == "undefined") input.tensors.emplace_back();
    return input;
  });
  const Error thrown = failure(pool->submit(text("throw")));
  EXPECT_TRUE(is(thrown, Errc::handler_failed));
  EXPECT_EQ(thrown.cause, "bad [2J input");
  EXPECT_TRUE(is(failure(pool->submit(text("undefined"))), Errc::invalid_argument));
  EXPECT_TRUE(is(failure(pool->submit({{Tensor()}})), Errc::invalid_argument));
  finish(pool->submit({}));
  EXPECT_EQ(pool->status().replicas_lost, 0);
}

TEST_F(Serving, CancelsAndDeadlinesEndRequestsWhileTheHandlerIsBusy) {
  lead({.max_in_flight = 8});
  add(gated());
  Work<Message> running = pool->submit({});
  latch.await_arrival();
  Work<Message> held = pool->submit({});
  auto waiter = std::async(std::launch::async, [&] { return failure(held); });
  EXPECT_FALSE(running.wait_for(moment));
  held.cancel();
  EXPECT_TRUE(is(waiter.get(), Errc::cancelled));
  EXPECT_TRUE(
      is(failure(pool->submit({{numbered(1, large)}}, {.timeout = moment})), Errc::timeout));
  EXPECT_EQ(pool->status().in_flight, 1);
  latch.open();
  finish(running);
  until([&] { return pool->status().replicas.at(0).load == 0; });
  EXPECT_EQ(pool->status().replicas_lost, 0);
}

TEST_F(Serving, ALossMovesRequestsToAnotherReplicaUnlessTheyOptOut) {
  lead();
  Runner& doomed = add(gated());
  Work<Message> retried = pool->submit({{numbered(1)}});
  Work<Message> once = pool->submit({}, {.retry = false});
  latch.await_arrival();
  doomed.replica.close();
  add(echo);
  EXPECT_EQ(number_in(retried), 1);
  EXPECT_TRUE(is(failure(once), Errc::peer_lost));
}

TEST_F(Serving, ARequestThatOverrunsCostsOneReplicaWhichThenComesBack) {
  lead({.handler_timeout = short_timeout / 2});
  const Latch told;
  add(gated(), {.on_evicted = [told](const Error&) { told.open(); }, .name = "pod/7"});
  Work<Message> slow = pool->submit({});
  Work<Message> behind = pool->submit({{numbered(1)}});
  latch.await_arrival();
  Runner& other = add(echo);
  const Error error = failure(slow);
  EXPECT_TRUE(is(error, Errc::timeout));
  EXPECT_TRUE(contains(error.cause, "handler_timeout"));
  EXPECT_EQ(number_in(behind), 1);
  told.pass();
  EXPECT_EQ(pool->status().replicas_lost, 1);

  other.replica.drain();
  EXPECT_TRUE(other.result());
  latch.open();
  EXPECT_EQ(number_in(pool->submit({{numbered(2)}}, {.timeout = patience})), 2);
  EXPECT_EQ(pool->status().replicas.at(0).name, "pod/7");
}

TEST_F(Serving, ALaterStageComesBackEachTimeAndIsLinkedAgain) {
  lead({.stages = 2, .max_attempts = 100, .handler_timeout = moment});
  const std::array<Latch, 2> latchs;
  add(echo);
  add(
      [latchs](Message input) {
        if (input.tag < latchs.size()) latchs[input.tag].pass();
        return input;
      },
      {.stage = 1});
  for (Tag round = 0; round < latchs.size(); ++round) {
    Work<Message> slow = pool->submit({.tag = round});
    EXPECT_TRUE(is(failure(slow), Errc::timeout));
    latchs[round].open();
    EXPECT_EQ(finish(pool->submit({.tag = 9}, {.timeout = patience})).tag, 9);
  }
}

TEST_F(Serving, OnEvictedCanEndTheReplica) {
  lead({.handler_timeout = 1ms});
  const std::vector<std::function<void()>> ways{[&] { runners.back().replica.close(); },
                                                [&] { runners.back().replica.drain(); },
                                                [] { throw std::runtime_error("no more"); }};
  for (const std::function<void()>& end_it : ways) {
    const Latch told;
    const auto on_evicted = [told, end_it](const Error&) {
      told.open();
      end_it();
    };
    Runner& stuck = add(
        [told](Message input) {
          told.pass();
          return input;
        },
        {.on_evicted = on_evicted});
    EXPECT_TRUE(is(failure(pool->submit({}, {.retry = false})), Errc::peer_lost));
    EXPECT_TRUE(is(stuck.result().error(), Errc::evicted));
  }
}

TEST_F(Serving, ARequestsOwnTimeoutExtendsTheHandlers) {
  lead({.handler_timeout = 1ms});
  add(gated());
  Work<Message> work = pool->submit({}, {.timeout = long_timeout});
  latch.await_arrival();
  EXPECT_FALSE(work.wait_for(moment));
  latch.open();
  finish(work);
  EXPECT_EQ(pool->status().replicas_lost, 0);
}

TEST_F(Serving, AReplicaThatKeepsFailingIsOutUntilAProbeSucceeds) {
  lead();
  add(echo);
  add(
      [&](Message input) {
        if (runs == 0) throw std::runtime_error("the device is in a bad state");
        return input;
      },
      {.name = "broken"});
  await_replicas(2);
  const auto ask_and_look = [&] {
    static_cast<void>(pool->submit({}).wait());
    const PoolStatus status = pool->status();
    return *std::ranges::find(status.replicas, "broken", &ReplicaStatus::name);
  };
  until([&] { return ask_and_look().out; });
  EXPECT_EQ(ask_and_look().served, 0);
  const std::uint64_t failed = ask_and_look().failed;
  EXPECT_GE(failed, 10);
  EXPECT_EQ(pool->status().handler_failures, failed);
  runs = 1;
  until([&] { return ask_and_look().served != 0; });
  EXPECT_FALSE(ask_and_look().out);
}

TEST_F(Serving, ARequestThatKillsReplicasFailsAndItsNeighboursDoNot) {
  lead({.stages = 2});
  add(echo);
  for (int i = 0; i < 5; ++i) {
    add_with(
        [](Replica& self, Message input) {
          if (input.metadata == "poison") self.close();
          return input;
        },
        {.stage = 1});
  }
  until([&] {
    const PoolStatus status = pool->status();
    return !status.replicas.empty() && status.replicas[0].links == 5;
  });
  Work<Message> poison = pool->submit(text("poison"));
  std::vector<Work<Message>> others(40);
  for (int i = 0; i < 40; ++i) others[i] = pool->submit({{numbered(i)}});
  EXPECT_TRUE(is(failure(poison), Errc::too_many_attempts));
  for (int i = 0; i < 40; ++i) EXPECT_EQ(number_in(others[i]), i);
  await_replicas(3);
}

TEST_F(Serving, ADrainingReplicaFinishesWhatItHasAndTakesNothingNew) {
  lead();
  Runner& leaving = add(gated());
  Work<Message> first = pool->submit({});
  Work<Message> second = pool->submit({});
  latch.await_arrival();
  leaving.replica.drain();
  until([&] { return pool->status().replicas.at(0).draining; });
  Work<Message> third = pool->submit({});
  latch.open();
  finish(first);
  finish(second);
  EXPECT_TRUE(leaving.result());
  EXPECT_EQ(runs, 2);
  EXPECT_EQ(pool->status().queued, 1);
  EXPECT_EQ(pool->status().replicas_lost, 0);
}

TEST_F(Serving, ReplicasStartBeforeTheLeaderAndOutliveIt) {
  Runner& first = add(echo);
  add(echo, {.stage = 1});
  for (int life = 0; life < 3; ++life) {
    EXPECT_EQ(number_in(lead({.stages = 2}).submit({{numbered(life)}})), life);
    pool->close().value();
    EXPECT_TRUE(is(failure(pool->submit({})), Errc::closed));
  }
  first.replica.drain();
  EXPECT_TRUE(first.result());
}

TEST_F(Serving, ActivationsDoNotPassThroughTheLeader) {
  lead({.stages = 2});
  add([](const Message&) { return Message{{numbered(5, large)}}; });
  add([](const Message& input) { return text(std::to_string(number_in(input))); }, {.stage = 1});
  EXPECT_EQ(finish(pool->submit({})).metadata, "5");
  const ManagerStatus status = pool->manager().status();
  ASSERT_EQ(status.worlds.size(), 2);
  for (const WorldStatus& world : status.worlds) EXPECT_TRUE(world.peers[0].counters.bytes.empty());
}

TEST_F(Serving, ALossBetweenTwoStagesIsRetriedThoughTheLeaderHasLostNobody) {
  const Port listening;
  Proxy proxy(listening.number());
  lead({.stages = 2});
  add(echo, {.world = {.shared_memory = false}});
  add(echo,
      {.stage = 1,
       .world = {.listen_address = listening.address(), .advertise_address = proxy.address()}});
  finish(pool->submit({}));

  proxy.set(Proxy::Mode::silent);
  Work<Message> work = pool->submit({{numbered(3)}});
  until([&] { return pool->status().replicas.at(0).served == 2; });
  proxy.set(Proxy::Mode::cut);
  until([&] { return pool->status().queued == 1; });
  EXPECT_TRUE(contains(failure(pool->wait_ready({.timeout = 0s})).cause, "cannot reach"));
  proxy.set(Proxy::Mode::open);
  EXPECT_EQ(number_in(work), 3);
  EXPECT_EQ(pool->status().replicas_lost, 0);
}

TEST_F(Serving, BadOptionsAndStrangersAreNamed) {
  EXPECT_TRUE(contains(thrown_by([&] { lead({.stages = 0}); }).cause, "stages"));
  EXPECT_TRUE(contains(thrown_by([&] { lead({.max_in_flight = 0}); }).cause, "max_in_flight"));
  const WorldOptions tight{.max_metadata_bytes = 1024};
  EXPECT_TRUE(contains(thrown_by([&] { lead({.world = tight}); }).cause, "max_metadata_bytes"));
  EXPECT_TRUE(contains(thrown_by([&] { add(echo, {.world = tight}); }).cause, "at least 8192"));
  EXPECT_TRUE(contains(thrown_by([] { Replica({}); }).cause, "address"));
  lead({.stages = 2});
  EXPECT_TRUE(contains(serve(port.address(), echo, 2).error().cause, "stages 0 to 1"));

  WorldManager manager({.log_level = LogLevel::off});
  const World world =
      manager.join({.name = "replica/odd", .rank = 1, .size = 2, .address = port.address()});
  world.send({}, 0, {.metadata = "hello"}).detach();
  EXPECT_TRUE(contains(await_closed(world).cause, "not a replica"));
}

TEST_F(Serving, OptionsThatWouldHaveNoEffectAreRefused) {
  WorldManager other;
  const std::map<std::string, WorldOptions> worlds{
      {"name", {.name = "mine"}},
      {"rank", {.rank = 1}},
      {"size", {.size = 2}},
      {"address", {.address = port.address()}},
      {"inbox", {.inbox = other.inbox()}},
      {"lookup", {.lookup = "file://lookup"}},
      {"job", {.job = "a"}},
      {"network_interface", {.network_interface = "lo"}}};
  for (const auto& each : worlds) {
    const std::string named = "option " + each.first + ":";
    EXPECT_TRUE(contains(thrown_by([&] { lead({.world = each.second}); }).cause, named));
    EXPECT_TRUE(contains(thrown_by([&] { add(echo, {.world = each.second}); }).cause, named));
  }
  EXPECT_TRUE(
      contains(thrown_by([&] { lead({.world = {.advertise_address = "localhost"}}); }).cause,
               "advertise_address"));
  EXPECT_TRUE(contains(thrown_by([&] { add(echo, {.name = std::string(201, 'x')}); }).cause,
                       "at most 200 bytes"));
}

TEST(Promise, EndsItsWorkOnceAndHearsOfCancels) {
  int cancels = 0;
  Promise<Message> promise({.on_cancel = [&] { ++cancels; }});
  Work<Message> work = promise.work();
  EXPECT_FALSE(promise.work().valid());
  work.cancel();
  EXPECT_FALSE(work.done());
  EXPECT_TRUE(promise.set(text("first")));
  EXPECT_FALSE(promise.set(text("second")));
  work.cancel();
  EXPECT_EQ(cancels, 1);
  EXPECT_EQ(finish(work).metadata, "first");
  Work<void> orphan = Promise<void>().work();
  EXPECT_TRUE(is(failure(orphan), Errc::closed));
}

}  // namespace
}  // namespace manyworld::test
