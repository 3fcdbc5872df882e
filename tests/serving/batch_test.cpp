// Batches through the public API: how they form, and who is blamed when one fails.
#include "fixture.hpp"

namespace manyworld::test {
namespace {

class Batching : public Serving {
 protected:
  /// Answers with the words that its state has seen, and the batch's size as the tag.
  void add_batcher(const BatchOptions& options) {
    const BatchHandler handler = [this](const std::vector<Request>& batch) {
      std::vector<Result<Message>> outputs;
      for (const Request& request : batch) {
        if (!request.state->has_value()) *request.state = std::string();
        const std::string& seen = std::any_cast<std::string&>(*request.state) += request.metadata;
        if (request.metadata == "hold") latch.pass();
        if (request.metadata == "throw") throw std::runtime_error("thrown");
        if (request.metadata == "error") {
          outputs.emplace_back(Error{.cause = "in place"});
        } else if (request.metadata != "skip") {
          outputs.emplace_back(Message{.tag = batch.size(), .metadata = seen});
        }
      }
      return outputs;
    };
    start([=](Replica& self) { return self.run_batches(handler, options); });
  }

  /// Makes what `submit_all` submits wait at the replica together.
  void while_busy(std::size_t count, const std::function<void()>& submit_all) {
    Work<Message> holding = pool->submit(text("hold"));
    latch.await_arrival();
    submit_all();
    until([&] { return runners.back().replica.status().queued == count; });
    latch.open();
    EXPECT_EQ(finish(holding).tag, 1);
  }

  std::vector<Work<Message>> works;
};

TEST_F(Batching, AFreeHandlerTakesAllThatWaitsUpToItsLimit) {
  lead();
  add_batcher({.max_batch = 8});
  while_busy(11, [&] {
    for (int i = 0; i < 11; ++i) works.push_back(pool->submit(text(std::to_string(i))));
  });
  for (int i = 0; i < 11; ++i) {
    const Message result = finish(works[i]);
    EXPECT_EQ(result.metadata, std::to_string(i));
    EXPECT_EQ(result.tag, i < 8 ? 8 : 3);
  }
  const Distribution sizes = pool->status().models.at(0).stages.at(0).handlers.batch_size;
  EXPECT_EQ(sizes.sum, 12);
  EXPECT_EQ(sizes.counts[3], 1);
}

TEST_F(Batching, MaxWaitHoldsABatchUntilItIsFull) {
  lead();
  add_batcher({.max_batch = 2, .max_wait = long_timeout});
  Work<Message> first = pool->submit({});
  EXPECT_FALSE(first.wait_for(moment));
  EXPECT_EQ(finish(pool->submit({})).tag, 2);
}

TEST_F(Batching, MaxWaitLetsALoneRequestGo) {
  lead();
  add_batcher({.max_wait = moment});
  EXPECT_EQ(finish(pool->submit({})).tag, 1);
}

TEST_F(Batching, MaxWaitLeavesTimeForTheHandlersTimeout) {
  lead({.handler_timeout = 4 * short_timeout});
  add_batcher({.max_wait = long_timeout});
  EXPECT_EQ(finish(pool->submit({})).tag, 1);
  EXPECT_EQ(pool->status().replicas_lost, 0);
}

TEST_F(Batching, MaxWaitLeavesTimeForTheRequestsOwnTimeout) {
  lead({.handler_timeout = long_timeout});
  add_batcher({.max_wait = long_timeout});
  finish(pool->wait_ready());
  EXPECT_EQ(finish(pool->submit({}, {.timeout = 4 * short_timeout})).tag, 1);
}

TEST_F(Batching, AnErrorInPlaceOfAnOutputFailsThatRequestAlone) {
  lead();
  add_batcher({});
  while_busy(2, [&] {
    for (const char* word : {"error", "good"}) works.push_back(pool->submit(text(word)));
  });
  EXPECT_EQ(failure(works[0]).cause, "in place");
  EXPECT_EQ(finish(works[1]).tag, 2);
}

TEST_F(Batching, ACallThatFailsAsAWholeFailsOnlyItsCulpritsAndSpoilsNoState) {
  lead();
  add_batcher({});
  Conversation chat = pool->conversation();
  finish(chat.submit(text("a")));
  while_busy(5, [&] {
    works.push_back(chat.submit(text("b")));
    for (const char* word : {"skip", "throw", "good"}) works.push_back(pool->submit(text(word)));
    works.push_back(pool->submit(text("once"), {.retry = false}));
  });
  EXPECT_EQ(finish(works[0]).metadata, "ab");
  EXPECT_TRUE(contains(failure(works[1]).cause, "returned 0 output(s) for 1 request(s)"));
  EXPECT_EQ(failure(works[2]).cause, "thrown");
  EXPECT_EQ(finish(works[3]).metadata, "good");
  EXPECT_TRUE(contains(failure(works[4]).cause, "not to be retried: its batch failed"));
  EXPECT_EQ(pool->status().handler_failures, 2);
}

TEST_F(Batching, BadOptionsAreNamed) {
  Replica replica({.address = port.address(), .manager = {.log_level = LogLevel::off}});
  EXPECT_TRUE(contains(replica.run_batches({}, {.max_batch = 0}).error().cause, "max_batch"));
  EXPECT_TRUE(contains(replica.run_batches({}, {.max_wait = -1s}).error().cause, "max_wait"));
  EXPECT_TRUE(contains(replica.run_async({}, {.concurrency = 0}).error().cause, "concurrency"));
}

}  // namespace
}  // namespace manyworld::test
