// Generations through the public API, from generators and from an engine's calls.
#include "fixture.hpp"

namespace manyworld::test {
namespace {

class Generating : public Serving {
 protected:
  /// Counts up to the request's tag, from where the caller is. The metadata is the replica's.
  Runner& add_counter(ReplicaOptions options = {}) {
    const GeneratorHandler handler = [this, name = options.name](const Request& request) {
      ++open;
      const std::shared_ptr<void> closes(nullptr, [this](void*) { --open; });
      int next = request.delivered.empty() ? 0 : request.delivered.back()["n"].values<int>()[0] + 1;
      return Generator([=, this, end = request.tag, kept = closes]() mutable {
        if (std::cmp_equal(next, end)) return std::optional<Message>();
        if (next == throws_at) throw std::runtime_error("no more");
        ++made;
        return std::optional(
            Message{.tensors = {Tensor::of({next++})}, .metadata = name, .names = {"n"}});
      });
    };
    return start([handler](Replica& self) { return self.run(handler); }, std::move(options));
  }

  /// Hands each call to the test.
  Runner& add_engine(std::size_t concurrency) {
    return start([this, concurrency](Replica& self) {
      return self.run_async(
          [this](Request request, const Call& call) {
            const std::lock_guard lock(mutex_);
            calls_.emplace_back(std::move(request), call);
          },
          {.concurrency = concurrency});
    });
  }

  std::pair<Request, Call> next_call() {
    until([&] { return waiting_calls() != 0; });
    const std::lock_guard lock(mutex_);
    std::pair<Request, Call> call = std::move(calls_.front());
    calls_.pop_front();
    return call;
  }

  std::size_t waiting_calls() {
    const std::lock_guard lock(mutex_);
    return calls_.size();
  }

  static Result<std::optional<Message>> next_of(Generation& generation) {
    finish(generation.wait_next());
    return generation.next();
  }

  /// Reads `first` up to `end`, and spoils each output afterwards.
  static void expect_numbers(Generation& generation, int first, int end) {
    for (int n = first; n < end; ++n) {
      const Message output = next_of(generation).value().value();
      EXPECT_EQ(std::exchange(output["n"].values<int>()[0], -1), n);
    }
  }

  void TearDown() override {
    Serving::TearDown();
    runners.clear();
  }

  std::atomic<int> open{0};
  std::atomic<int> made{0};
  std::atomic<int> throws_at{-1};

 private:
  std::mutex mutex_;
  std::list<std::pair<Request, Call>> calls_;
};

TEST_F(Generating, EachOutputComesOnceAndInOrderThroughAPipeline) {
  lead({.stages = 2});
  add(echo);
  add_counter({.stage = 1});
  Generation numbers = pool->generate({.tag = 100});
  expect_numbers(numbers, 0, 100);
  EXPECT_FALSE(next_of(numbers).value());
  EXPECT_FALSE(numbers.next().value());
  until([&] { return open == 0; });
}

TEST_F(Generating, AnErrorComesAfterTheOutputsBeforeIt) {
  lead();
  add_counter();
  throws_at = 3;
  Generation numbers = pool->generate({.tag = 9});
  until([&] { return pool->status().handler_failures == 1; });
  pool.reset();
  expect_numbers(numbers, 0, 3);
  EXPECT_EQ(numbers.next().error().cause, "no more");
}

TEST_F(Generating, ReadersThatDoNotReadHoldBackOnlyTheirOwnAndCostNoReplica) {
  lead({.max_in_flight = 2, .handler_timeout = short_timeout});
  add_counter();
  std::vector<Generation> unread;
  unread.reserve(10);
  for (int i = 0; i < 10; ++i) {
    unread.push_back(pool->generate({.tag = 1000}, {}, {.max_unread = 4}));
  }
  Generation read = pool->generate({.tag = 50});
  expect_numbers(read, 0, 50);
  until([&] { return made == 50 + 10 * 4; });
  EXPECT_FALSE(pool->drain().wait_for(short_timeout * 3 / 2));
  EXPECT_EQ(made, 50 + 10 * 4);
  expect_numbers(unread[0], 0, 20);
  unread.clear();
  until([&] { return open == 0; });
  EXPECT_EQ(pool->status().replicas_lost, 0);
}

TEST_F(Generating, OneThatIsNeverReadEndsWithItsCauseAndTheirNumberIsLimited) {
  lead({.idle_timeout = moment, .max_generations = 1});
  Generation unread = pool->generate({.tag = 1000}, {}, {.max_unread = 2});
  EXPECT_TRUE(contains(pool->generate({}).next().error().cause, "max_generations"));
  add_counter();
  until([&] { return made == 2 && open == 0; });
  expect_numbers(unread, 0, 2);
  EXPECT_TRUE(contains(unread.next().error().cause, "nobody read"));
}

TEST_F(Generating, ResumesAfterALossOnItsOwnVersionAlone) {
  lead({.stages = 2});
  add(echo, {.version = "1"});
  Runner& doomed = add_counter({.stage = 1, .version = "1", .resumable = true});
  Generation numbers = pool->generate({.tag = 60});
  expect_numbers(numbers, 0, 5);
  add(echo, {.version = "2"});
  add_counter({.stage = 1, .name = "other", .version = "2", .resumable = true});
  await_links(4, 1);
  doomed.replica.close();
  until([&] { return pool->status().queued == 1; });
  add_counter({.stage = 1, .name = "same", .version = "1", .resumable = true});
  expect_numbers(numbers, 5, 59);
  EXPECT_EQ(next_of(numbers).value().value().metadata, "same");
}

TEST_F(Generating, AReaderThatStallsDoesNotHoldUpADrain) {
  lead();
  Runner& leaving = add_counter({.resumable = true});
  Generation numbers = pool->generate({.tag = 60});
  expect_numbers(numbers, 0, 1);
  leaving.replica.drain();
  add_counter({.resumable = true});
  EXPECT_TRUE(leaving.result());
  expect_numbers(numbers, 1, 60);
}

TEST_F(Generating, FailsWhenItsVersionIsGoneForGood) {
  lead({.world = {.transfer_timeout = short_timeout}});
  Runner& doomed = add_counter({.version = "1", .resumable = true});
  Generation numbers = pool->generate({.tag = 60}, {}, {.max_unread = 1});
  finish(numbers.wait_next());
  doomed.replica.close();
  add_counter({.version = "2", .resumable = true});
  until([&] { return pool->status().retries == 1; });
  expect_numbers(numbers, 0, 1);
  EXPECT_TRUE(contains(next_of(numbers).error().cause, "its version"));
}

TEST_F(Generating, NeverStartsAgainAfterAnOutput) {
  lead();
  for (const bool resumable : {false, true}) {
    Runner& doomed = add_counter({.resumable = resumable});
    Generation numbers =
        pool->generate({.tag = 60}, {}, {.max_unread = 1, .max_delivered_bytes = 100});
    finish(numbers.wait_next());
    doomed.replica.close();
    await_replicas(0);
    expect_numbers(numbers, 0, 1);
    const Error error = next_of(numbers).error();
    EXPECT_TRUE(is(error, Errc::peer_lost));
    EXPECT_TRUE(contains(error.cause, resumable ? "max_delivered_bytes" : "not resumable"));
  }
}

TEST_F(Generating, OutlivesTheLossOfAStageThatItHasPassed) {
  lead({.stages = 2});
  Runner& first = add(echo);
  add_counter({.stage = 1});
  Generation numbers = pool->generate({.tag = 60});
  expect_numbers(numbers, 0, 1);
  first.replica.close();
  await_replicas(1);
  expect_numbers(numbers, 1, 60);
}

TEST_F(Generating, CallsAndHandlersThatDoNotFitAreToldSo) {
  lead();
  add_counter({.model = "yields"});
  add(echo, {.model = "returns"});
  EXPECT_TRUE(contains(failure(pool->submit({}, {.model = "yields"})).cause, "call generate"));
  until([&] { return open == 0; });
  Generation one = pool->generate(text("all"), {.model = "returns"});
  EXPECT_EQ(next_of(one).value().value().metadata, "all");
  EXPECT_FALSE(next_of(one).value());
  EXPECT_TRUE(
      contains(pool->generate({}, {}, {.max_unread = 0}).next().error().cause, "max_unread"));
}

TEST_F(Generating, AnEngineWorksOnSeveralCallsAndEndsThemInAnyOrder) {
  lead();
  add_engine(2);
  std::vector<Work<Message>> works;
  for (const char* word : {"a", "b", "c"}) works.push_back(pool->submit(text(word)));
  const auto [a, first] = next_call();
  const auto [b, second] = next_call();
  EXPECT_FALSE(works[2].wait_for(moment));
  EXPECT_EQ(waiting_calls(), 0);
  second.reply(b);
  EXPECT_EQ(finish(works[1]).metadata, "b");
  next_call();
  EXPECT_TRUE(contains(failure(works[2]).cause, "dropped its Call"));
  first.fail({.cause = "bad"});
  first.reply(a);
  EXPECT_EQ(failure(works[0]).cause, "bad");
}

TEST_F(Generating, AnEngineHearsOfItsReaderAndOfACancel) {
  lead();
  add_engine(1);
  Generation outputs = pool->generate({}, {}, {.max_unread = 1});
  const auto [request, call] = next_call();
  call.yield(text("a"));
  Work<void> room = call.wait_for_reader();

  Work<Message> other = pool->submit({});
  next_call().second.reply({});
  finish(other);
  EXPECT_FALSE(room.done());
  EXPECT_EQ(next_of(outputs).value().value().metadata, "a");
  finish(room);

  outputs.cancel();
  finish(call.wait_cancelled());
  EXPECT_TRUE(request.cancelled());
  EXPECT_TRUE(is(failure(call.wait_for_reader()), Errc::cancelled));
  EXPECT_TRUE(is(outputs.next().error(), Errc::cancelled));
  call.finish();
  until([&] { return pool->status().replicas.at(0).load == 0; });
}

TEST_F(Generating, ACallThatHangsAmongOthersTimesOutAloneAndCostsNoReplica) {
  lead({.handler_timeout = short_timeout});
  add_engine(8);
  Work<Message> hung = pool->submit({});
  const Call stuck = next_call().second;
  until([&] {
    Work<Message> other = pool->submit({});
    next_call().second.reply({});
    finish(other);
    return hung.done();
  });
  EXPECT_TRUE(contains(failure(hung).cause, "overran"));
  finish(stuck.wait_cancelled());
  EXPECT_EQ(pool->status().replicas_lost, 0);
}

}  // namespace
}  // namespace manyworld::test
