// Pools and pipelines through the public API, with each replica on a thread.
#include <algorithm>
#include <atomic>
#include <future>

#include "manyworld/serving.hpp"
#include "support/fixture.hpp"
#include "support/proxy.hpp"

namespace manyworld::test {
namespace {

Message echo(Message message) { return message; }
Message text(std::string metadata) { return {.metadata = std::move(metadata)}; }

class Serving : public ::testing::Test {
 protected:
  struct Runner {
    Runner(ReplicaOptions options, const std::function<Message(Replica&, Message)>& handler)
        : replica(std::move(options)), ending(std::async(std::launch::async, [this, handler] {
            return replica.run([&](Message input) { return handler(replica, std::move(input)); });
          })) {}
    ~Runner() { replica.close(); }

    Result<void> result() {
      if (ending.wait_for(patience) != std::future_status::ready) give_up("the replica runs on");
      return ending.get();
    }

    Replica replica;
    std::future<Result<void>> ending;
  };

  void TearDown() override { gate.open(); }

  Pool& lead(PoolOptions options = {}) {
    options.address = port.address();
    options.world.timeout = long_timeout;
    options.manager.log_level = LogLevel::off;
    return pool.emplace(std::move(options));
  }

  Runner& add_with(const std::function<Message(Replica&, Message)>& handler,
                   ReplicaOptions options = {}) {
    options.address = port.address();
    options.world.timeout = long_timeout;
    options.manager.log_level = LogLevel::off;
    return runners.emplace_back(std::move(options), handler);
  }

  Runner& add(const Handler& handler, ReplicaOptions options = {}) {
    return add_with([handler](Replica&, Message input) { return handler(std::move(input)); },
                    std::move(options));
  }

  /// Counts its runs, and holds each at the gate.
  Handler gated() {
    return [this](Message message) {
      ++runs;
      gate.pass();
      return message;
    };
  }

  void await_replicas(std::size_t count) {
    until([&] { return pool->status().replicas.size() == count; });
  }

  Port port;
  Gate gate;
  std::atomic<int> runs{0};
  std::optional<Pool> pool;
  std::list<Runner> runners;
};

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
        const Gate called;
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
  gate.open();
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
  gate.await_arrival();
  Work<Message> held = pool->submit({});
  auto waiter = std::async(std::launch::async, [&] { return failure(held); });
  EXPECT_FALSE(running.wait_for(moment));
  held.cancel();
  EXPECT_TRUE(is(waiter.get(), Errc::cancelled));
  EXPECT_TRUE(
      is(failure(pool->submit({{numbered(1, large)}}, {.timeout = moment})), Errc::timeout));
  static_cast<void>(pool->submit({}));
  EXPECT_EQ(pool->status().in_flight, 1);
  gate.open();
  finish(running);
  until([&] { return pool->status().replicas.at(0).load == 0; });
  EXPECT_EQ(pool->status().replicas_lost, 0);
}

TEST_F(Serving, ALossMovesRequestsToAnotherReplicaUnlessTheyOptOut) {
  lead();
  Runner& doomed = add(gated());
  Work<Message> retried = pool->submit({{numbered(1)}});
  Work<Message> once = pool->submit({}, {.retry = false});
  gate.await_arrival();
  add(echo);
  doomed.replica.close();
  EXPECT_EQ(number_in(retried), 1);
  EXPECT_TRUE(is(failure(once), Errc::peer_lost));
}

TEST_F(Serving, AStuckReplicaIsEvicted) {
  lead({.handler_timeout = short_timeout});
  const Gate told;
  Runner& stuck = add(gated(), {.on_evicted = [told](const Error&) { told.open(); }});
  Work<Message> work = pool->submit({{numbered(1)}});
  gate.await_arrival();
  add(echo);
  EXPECT_EQ(number_in(work), 1);
  told.pass();
  gate.open();
  const Error error = stuck.result().error();
  EXPECT_TRUE(is(error, Errc::evicted));
  EXPECT_TRUE(contains(error.cause, "handler_timeout"));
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
  gate.await_arrival();
  leaving.replica.drain();
  until([&] { return pool->status().replicas.at(0).draining; });
  Work<Message> third = pool->submit({});
  gate.open();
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
    pool->close();
    EXPECT_TRUE(is(failure(pool->submit({})), Errc::closed));
  }
  first.replica.drain();
  EXPECT_TRUE(first.result());
}

TEST_F(Serving, ClosingEndsWhatIsPending) {
  Work<Message> request = lead().submit({});
  Work<void> ready = pool->wait_ready();
  pool.reset();
  EXPECT_TRUE(is(failure(request), Errc::closed));
  EXPECT_TRUE(is(failure(ready), Errc::closed));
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
  const Port door;
  Proxy proxy(door.number());
  lead({.stages = 2});
  add(echo, {.world = {.shared_memory = false}});
  add(echo, {.stage = 1,
             .world = {.listen_address = door.address(), .advertise_address = proxy.address()}});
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
