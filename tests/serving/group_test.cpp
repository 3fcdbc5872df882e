// Replicas of several ranks: with each rank on a thread, and as processes that die.
#include <csignal>

#include "fixture.hpp"
#include "group_model.hpp"
#include "manyworld/disconnect.hpp"
#include "process/child.hpp"

namespace manyworld::test {
namespace {

constexpr int size = 3;
/// What `sharded` multiplies by.
constexpr std::int64_t shares = 6;

Message count_to(std::int64_t end, std::string metadata = {}) {
  Message request = holding(end, std::move(metadata));
  request.tag = 1;
  return request;
}

Result<std::optional<Message>> next_of(Generation& generation) {
  finish(generation.wait_next());
  return generation.next();
}

class Group : public Serving {
 protected:
  using Run = std::function<Result<void>(Replica&, const World&)>;
  using Hook = std::function<void(const World&, const Request&, std::int64_t)>;

  struct Rank {
    Rank(ReplicaOptions options, const Run& run)
        : replica(options), ending(std::async(std::launch::async, [this, run, options] {
            return run(replica, options.group);
          })) {}
    ~Rank() { replica.close(); }

    Result<void> result() {
      if (ending.wait_for(patience) != std::future_status::ready) give_up("the rank runs on");
      return ending.get();
    }

    Replica replica;
    std::future<Result<void>> ending;
  };

  static Run running(const Hook& hook = {}) {
    return [hook](Replica& replica, const World& world) {
      return replica.run(GeneratorHandler([&](const Request& request) {
        return sharded_model(world, request, [=](std::int64_t output) {
          if (hook) hook(world, request, output);
        });
      }));
    };
  }

  static Run answering(const std::function<Message(const World&, Request)>& handler) {
    return [handler](Replica& replica, const World& world) {
      return replica.run(Handler([&](Request in) { return handler(world, std::move(in)); }));
    };
  }

  void join_worlds(WorldOptions options = {}, int count = size) {
    options.name = "shards";
    options.size = count;
    options.address = group_port.address();
    options.timeout = long_timeout;
    for (options.rank = 0; options.rank < count; ++options.rank) {
      worlds.push_back(
          managers.emplace_back(ManagerOptions{.log_level = LogLevel::off}).join(options));
    }
    for (const World& world : worlds) finish(world.wait_ready());
  }

  void start(int rank, const Run& run, ReplicaOptions options = {}) {
    options.address = port.address();
    options.world.timeout = long_timeout;
    options.manager.log_level = LogLevel::off;
    options.group = worlds.at(rank);
    ranks.at(rank).emplace(std::move(options), run);
  }

  void start_all(const Run& run, const ReplicaOptions& options = {}) {
    if (!pool) lead();
    if (worlds.empty()) join_worlds();
    for (int rank = 0; rank < size; ++rank) start(rank, run, options);
    await_replicas(1);
  }

  ReplicaActivity status(int rank) { return ranks.at(rank)->replica.status(); }
  std::int64_t ask(std::int64_t value) { return value_in(finish(pool->submit(holding(value)))); }

  Port group_port;
  std::list<WorldManager> managers;
  std::vector<World> worlds;
  std::array<std::optional<Rank>, size> ranks;
};

TEST_F(Group, EveryRankSeesTheSameRequestAndNoClock) {
  start_all(answering([&](const World& world, const Request& request) {
    EXPECT_EQ(request.params, R"({"top_k":5})");
    EXPECT_EQ(request.metadata, "hello");
    EXPECT_EQ(request.tag, 7U);
    EXPECT_EQ(number_in(Message{{request["ids"]}}), 3);
    EXPECT_FALSE(request.deadline);
    ++runs;
    return holding(sharded(world, static_cast<std::int64_t>(request.id % 1000)) -
                   shares * static_cast<std::int64_t>(request.id % 1000));
  }));
  const Message request{
      .tensors = {numbered(3, 1024 * kib)}, .tag = 7, .metadata = "hello", .names = {"ids"}};
  EXPECT_EQ(
      value_in(finish(pool->submit(request, {.timeout = patience, .params = R"({"top_k":5})"}))),
      0);
  EXPECT_EQ(runs, size);
}

TEST_F(Group, ACancelIsSeenByNoRankWhileItsHandlerRuns) {
  start_all(answering([&](const World& world, const Request& request) {
    latch.pass();
    runs += request.cancelled() ? 1 : 0;
    return holding(sharded(world, 1));
  }));
  Work<Message> first = pool->submit(holding(1));
  latch.await_arrival();
  first.cancel();
  // It comes after the cancel, over the same link.
  Work<Message> second = pool->submit(holding(1));
  until([&] { return status(0).queued == 1; });
  latch.open();
  EXPECT_EQ(value_in(finish(second)), shares);
  EXPECT_EQ(runs, 0);
}

TEST_F(Group, StatesAndGeneratorsAreFreedOnEveryRank) {
  const auto token = std::make_shared<int>();
  start_all([&](Replica& replica, const World& world) {
    return replica.run(GeneratorHandler([&](const Request& request) {
      return sharded_model(world, request, [held = token](std::int64_t) {});
    }));
  });
  Conversation chat = pool->conversation();
  Generation stream = pool->generate(count_to(1000), {}, {.max_unread = 1});
  for (std::int64_t step = 0; step < 5; ++step) {
    EXPECT_EQ(value_in(finish(chat.submit(holding(1)))), shares * (step + 1));
    EXPECT_EQ(value_in(next_of(stream).value().value()), shares * step);
  }
  EXPECT_EQ(status(2).conversations, 1U);
  EXPECT_GT(token.use_count(), size);
  chat.close();
  stream.cancel();
  until([&] { return token.use_count() == 1 && status(2).conversations == 0; });
}

TEST_F(Group, AnExceptionOnAnyRankFailsItsRequestAlone) {
  start_all(running([](const World& world, const Request& request, std::int64_t) {
    if (request.metadata == std::to_string(world.rank()) || request.metadata == "all") {
      throw std::runtime_error("bad shard");
    }
  }));
  Conversation chat = pool->conversation({.replay = false});
  for (std::int64_t step = 1; step <= 40; ++step) {
    const std::string thrower = step % 4 == size ? "all" : std::to_string(step % 4);
    const Error error = failure(pool->submit(holding(1, thrower)));
    EXPECT_TRUE(is(error, Errc::handler_failed));
    EXPECT_TRUE(contains(error.cause, (thrower == "all" ? "" : "rank " + thrower) + ": bad shard"));
    ASSERT_EQ(value_in(finish(chat.submit(holding(1)))), shares * step);
  }
  EXPECT_EQ(pool->status().replicas_lost, 0U);
}

TEST_F(Group, AnUnhealthyRankSendsTheRequestElsewhere) {
  start_all(running([&](const World& world, const Request&, std::int64_t) {
    latch.pass();
    if (world.rank() == 2) throw Unhealthy("the GPU fell off the bus");
  }));
  Work<Message> work = pool->submit(holding(1, "hello"));
  latch.await_arrival();
  add(echo);
  await_replicas(2);
  latch.open();
  EXPECT_EQ(finish(work).metadata, "hello");
}

TEST_F(Group, AGeneratorThatEndsOnOneRankFailsItsStream) {
  start_all([](Replica& replica, const World& world) {
    return replica.run(GeneratorHandler([&](Request request) {
      if (request.tag == 1 && request.metadata == std::to_string(world.rank())) {
        request.tensors = holding(2).tensors;
      }
      return sharded_model(world, request, [](std::int64_t) {});
    }));
  });
  for (int early = 0; early < size; ++early) {
    Generation stream = pool->generate(count_to(5, std::to_string(early)));
    EXPECT_EQ(value_in(next_of(stream).value().value()), 0);
    EXPECT_EQ(value_in(next_of(stream).value().value()), shares);
    const Error error = next_of(stream).error();
    EXPECT_TRUE(is(error, Errc::handler_failed));
    EXPECT_TRUE(contains(error.cause, "rank " + std::to_string(early) + " ended its generator"));
    EXPECT_EQ(ask(2), 2 * shares);
  }
  EXPECT_EQ(pool->status().replicas_lost, 0U);
}

TEST_F(Group, ABadRequestOfABatchFailsAlone) {
  start_all([](Replica& replica, const World& world) {
    const BatchHandler handler = [&](const std::vector<Request>& requests) {
      std::vector<Result<Message>> outputs;
      for (const Request& request : requests) {
        const std::string how = world.rank() == 1 ? request.metadata : "";
        if (how == "throws") throw std::runtime_error("bad item");
        const std::int64_t sum = how == "skips" ? 0 : sharded(world, value_in(request));
        outputs.push_back(how.empty() ? Result<Message>(holding(sum)) : Error{.cause = "bad item"});
      }
      return outputs;
    };
    return replica.run_batches(handler, {.max_batch = 3, .max_wait = 200ms});
  });
  for (const char* how : {"returns an error", "skips", "throws"}) {
    Work<Message> first = pool->submit(holding(1));
    Work<Message> bad = pool->submit(holding(2, how));
    Work<Message> last = pool->submit(holding(3));
    EXPECT_TRUE(contains(failure(bad).cause, "rank 1: bad item")) << how;
    EXPECT_EQ(value_in(finish(first)), shares) << how;
    EXPECT_EQ(value_in(finish(last)), 3 * shares) << how;
  }
}

/// Passes the input around the ranks by messages. The rank that the metadata names throws: before
/// its receive if the tag is 0, and otherwise between its receive and its send.
Message pass_around(const World& world, const Request& request) {
  const int rank = world.rank();
  const bool throws = request.metadata == std::to_string(rank);
  if (rank == 0) world.send(request.tensors, 1).wait().value();
  if (throws && request.tag == 0) throw std::runtime_error("bad shard");
  const Message passed = world.recv((rank + size - 1) % size).wait().value();
  if (throws) throw std::runtime_error("bad shard");
  if (rank != 0) world.send(passed.tensors, (rank + 1) % size).wait().value();
  return {passed.tensors};
}

TEST_F(Group, AMessageThatAFailedTurnLeftIsNotTakenAsNew) {
  start_all(answering(pass_around));
  EXPECT_TRUE(contains(failure(pool->submit(holding(1, "0"))).cause, "rank 0: bad shard"));
  EXPECT_EQ(ask(2), 2);
  EXPECT_EQ(pool->status().replicas_lost, 0U);
}

TEST_F(Group, RanksThatWaitForTheThrowersMessageAreFreed) {
  start_all(answering(pass_around));
  for (const int thrower : {1, 2}) {
    const Error error = failure(pool->submit(holding(1, std::to_string(thrower))));
    EXPECT_TRUE(is(error, Errc::handler_failed));
    EXPECT_TRUE(contains(error.cause, "rank " + std::to_string(thrower) + ": bad shard"));
    EXPECT_EQ(ask(5), 5);
  }
}

TEST_F(Group, ABrokenLinkBetweenAnyTwoRanksIsNotTheHandlersToHear) {
  start_all(answering(pass_around));
  for (int rank = 0; rank < size; ++rank) {
    await_replicas(1);
    disconnect(worlds[rank].peer((rank + 1) % size), "the test cut it");
    until([&] { return pool->status().replicas_lost == static_cast<std::uint64_t>(rank) + 1; });
    EXPECT_EQ(ask(rank), rank);
  }
}

TEST_F(Group, WhileARankIsAwayItsWorkGoesElsewhere) {
  start_all(running(), {.resumable = true});
  Conversation chat = pool->conversation();
  EXPECT_EQ(value_in(finish(chat.submit(holding(1)))), shares);
  EXPECT_EQ(status(1).not_ready, "");
  Runner& other = add(echo);
  await_replicas(2);

  ranks[2]->replica.close();
  EXPECT_TRUE(ranks[2]->result());
  await_replicas(1);
  EXPECT_EQ(value_in(finish(chat.submit(holding(1)))), 1);
  until([&] { return contains(status(1).not_ready, "not whole") && status(1).conversations == 0; });
  EXPECT_TRUE(contains(status(0).not_ready, "not whole"));

  start(2, running());
  await_replicas(2);
  other.replica.drain();
  EXPECT_TRUE(other.result());
  EXPECT_EQ(value_in(finish(chat.submit(holding(1)))), 3 * shares);
}

TEST_F(Group, RanksOfTwoVersionsDoNotServe) {
  lead();
  join_worlds();
  for (int rank = 0; rank < size; ++rank) {
    start(rank, running(), {.version = rank == 1 ? "new" : "old"});
  }
  until([&] { return contains(status(0).not_ready, "differ in model, version"); });
  EXPECT_TRUE(pool->status().replicas.empty());
  start(1, running(), {.version = "old"});
  EXPECT_EQ(ask(1), shares);
}

TEST_F(Group, DrainingAnyRankEndsAllAndLeavesTheWorldUsable) {
  for (int drained = 0; drained < size; ++drained) {
    const Latch held;
    start_all(running([&](const World&, const Request&, std::int64_t) { held.pass(); }));
    Work<Message> work = pool->submit(holding(1));
    held.await_arrival();
    ranks[drained]->replica.drain();
    until([&] { return contains(status(0).not_ready, "draining"); });
    held.open();
    EXPECT_EQ(value_in(finish(work)), shares);
    for (std::optional<Rank>& rank : ranks) EXPECT_TRUE(rank->result());
    std::vector<Work<void>> barriers;
    barriers.reserve(worlds.size());
    for (const World& world : worlds) barriers.push_back(world.barrier());
    finish(barriers);
    await_replicas(0);
  }
  EXPECT_EQ(pool->status().replicas_lost, 0U);
}

TEST_F(Group, ClosingRankZeroEndsTheOthersInMidCollective) {
  start_all(running([&](const World& world, const Request&, std::int64_t) {
    if (world.rank() == 0) latch.pass();
  }));
  const Work<Message> work = pool->submit(holding(1));
  latch.await_arrival();
  ranks[0]->replica.close();
  EXPECT_TRUE(ranks[1]->result());
  EXPECT_TRUE(ranks[2]->result());
  latch.open();
  EXPECT_TRUE(ranks[0]->result());
}

TEST_F(Group, DrainingAGroupThatNeverFormedEndsItsRanks) {
  join_worlds();
  start(0, running());
  start(1, running());
  ranks[1]->replica.drain();
  EXPECT_TRUE(ranks[0]->result());
  EXPECT_TRUE(ranks[1]->result());
}

TEST_F(Group, AHungRankIsToldOfTheEvictionAndTheGroupComesBack) {
  lead({.handler_timeout = short_timeout});
  start_all(running([&](const World& world, const Request& request, std::int64_t) {
              if (world.rank() == 1 && request.metadata == "hangs") latch.pass();
            }),
            {.on_evicted = [&](const Error&) { ++runs; }});
  EXPECT_TRUE(is(failure(pool->submit(holding(1, "hangs"))), Errc::timeout));
  until([&] { return runs == size; });
  latch.open();
  EXPECT_EQ(ask(1), shares);
}

TEST_F(Group, EveryRankCanRunInSlices) {
  lead();
  join_worlds();
  const Run sliced = [&](Replica& replica, const World& world) -> Result<void> {
    const Handler handler = [&](const Request& request) {
      const std::int64_t sum = sharded(world, value_in(request));
      if (world.rank() == 0) latch.pass();
      return holding(sum);
    };
    while (replica.run_for(handler, 1ms).value()) runs += world.rank() == 1 ? 1 : 0;
    return {};
  };
  const auto await_slices = [&] { until([&, before = runs.load()] { return runs > before + 2; }); };
  start(1, sliced);
  await_slices();
  start(0, sliced);
  start(2, sliced);
  Work<Message> work = pool->submit(holding(1));
  latch.await_arrival();
  await_slices();
  latch.open();
  EXPECT_EQ(value_in(finish(work)), shares);
  await_slices();
}

TEST_F(Group, ARequestThatItsWorldRefusesFailsAlone) {
  join_worlds({.max_message_bytes = kib});
  start_all(running());
  const Error error = failure(pool->submit({{numbered(1, 2 * kib)}}));
  EXPECT_TRUE(contains(error.cause, "max_message_bytes"));
  EXPECT_EQ(ask(1), shares);
  EXPECT_EQ(pool->status().replicas_lost, 0U);
}

TEST_F(Group, ARankWhoseWorldClosesEndsWithThat) {
  start_all(running());
  finish(worlds[1].leave());
  EXPECT_TRUE(is(ranks[1]->result().error(), Errc::closed));
  await_replicas(0);
}

TEST_F(Group, RunAsyncIsRefusedByName) {
  join_worlds();
  start(0, [](Replica& replica, const World&) {
    return replica.run_async([](const Request&, const Call&) {});
  });
  const Error error = ranks[0]->result().error();
  EXPECT_TRUE(is(error, Errc::invalid_argument));
  EXPECT_TRUE(contains(error.cause, "run_async does not work with a group"));
}

TEST_F(Group, OfOneIsAPlainReplica) {
  lead();
  join_worlds({}, 1);
  start(0, [](Replica& replica, const World& world) {
    return replica.run_async([&](const Request& request, const Call& call) {
      call.reply(holding(sharded(world, request.deadline ? 1 : 0)));
    });
  });
  EXPECT_EQ(value_in(finish(pool->submit({}, {.timeout = patience}))), 1);
}

TEST_F(Group, NoRequestFailsWhicheverRankIsKilledOrFrozen) {
  pool.emplace(PoolOptions{.address = port.address(),
                           .world = {.timeout = short_timeout},
                           .manager = {.log_level = LogLevel::off}});
  const auto spawn = [&](int rank) {
    return tools::Child(
        {.argv = {GROUP_RANK_PROGRAM, port.address(), group_port.address(), std::to_string(rank),
                  std::to_string(size), std::to_string(short_timeout / 1ms)},
         .capture = tools::Capture::nothing});
  };
  std::vector<tools::Child> processes;
  processes.reserve(size);
  for (int rank = 0; rank < size; ++rank) processes.push_back(spawn(rank));

  Conversation struck = pool->conversation();
  Conversation bystander = pool->conversation();
  Generation stream = pool->generate(count_to(1000), {}, {.max_unread = 2});
  std::int64_t steps = 0;
  std::int64_t outputs = 0;
  const auto take_steps = [&](const std::string& fault, const std::function<void()>& meanwhile) {
    ++steps;
    Work<Message> first = struck.submit(holding(1, fault));
    Work<Message> second = bystander.submit(holding(2));
    Work<Message> lone = pool->submit(holding(steps));
    meanwhile();
    EXPECT_EQ(value_in(finish(first)), shares * steps);
    EXPECT_EQ(value_in(finish(second)), 2 * shares * steps);
    EXPECT_EQ(value_in(finish(lone)), shares * steps);
    for (int i = 0; i < 4; ++i) {
      EXPECT_EQ(value_in(next_of(stream).value().value()), shares * outputs++);
    }
  };

  take_steps("", [] {});
  for (int victim = 0; victim < size; ++victim) {
    tools::Child& process = processes[victim];
    for (const int signal : {SIGKILL, SIGSTOP}) {
      SCOPED_TRACE("rank " + std::to_string(victim) + ", signal " + std::to_string(signal));
      take_steps(std::to_string(victim) + " " + std::to_string(signal), [&] {
        await_replicas(0);
        if (signal == SIGSTOP) return process.thaw();
        EXPECT_EQ(process.wait_for(patience).value().signal, SIGKILL);
        process = spawn(victim);
      });
    }
    // And once between two turns.
    process.kill();
    await_replicas(0);
    process = spawn(victim);
    take_steps("", [] {});
  }
  // One for each fault, or requests would use up their attempts sooner.
  EXPECT_EQ(pool->status().replicas_lost, 3U * size);
  EXPECT_EQ(pool->status().handler_failures, 0U);

  processes[0].kill();
  await_replicas(0);
  for (int rank = 1; rank < size; ++rank) EXPECT_FALSE(processes[rank].wait_for(0s));
}

}  // namespace
}  // namespace manyworld::test
