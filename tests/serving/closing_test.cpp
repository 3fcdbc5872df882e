// Requests that nobody waits for: they run, their failures are told, and `close` finishes them.
#include <thread>

#include "fixture.hpp"

namespace manyworld::test {
namespace {

void submit_and_drop(Pool& pool, int count, const std::string& metadata = {}) {
  for (int i = 0; i < count; ++i) static_cast<void>(pool.submit(text(metadata)));
}

TEST_F(Serving, DroppedAndDetachedRequestsRunAndACancelledOneDoesNot) {
  submit_and_drop(lead(), 10);
  pool->submit({}).detach();
  pool->submit({}).cancel();
  latch.open();
  add(gated());
  until([&] { return runs >= 11; });
  finish(pool->submit({}));
  EXPECT_EQ(runs, 12);
  EXPECT_EQ(pool->status().unread_errors, 0);
}

TEST_F(Serving, ErrorsThatNobodyReadsAreCountedAndLogged) {
  submit_and_drop(lead({.max_queued = 1}), 2, "first");
  await_log("error: a dropped request failed with queue_full");
  add([](const Message& input) -> Message { throw std::runtime_error(input.metadata + "\nbad"); });
  until([&] { return pool->status().unread_errors == 2; });
  failure(pool->submit(text("read")));
  pool->close().value();
  await_log("failed with handler_failed: first bad\n");
  EXPECT_EQ(pool->status().unread_errors, 2);
}

TEST_F(Serving, ClosingFinishesWhatNobodyWaitsForAndFailsWhatSomebodyDoes) {
  submit_and_drop(lead(), 10);
  Work<Message> held = pool->submit({{numbered(1)}});
  Work<Message> awaited = pool->submit({});
  EXPECT_FALSE(awaited.wait_for(1ms));
  Work<void> finished = pool->begin_close();
  EXPECT_TRUE(is(failure(awaited), Errc::closed));
  EXPECT_TRUE(is(failure(pool->submit({})), Errc::closed));

  add(gated());
  latch.await_arrival();
  EXPECT_FALSE(finished.done());
  latch.open();
  EXPECT_TRUE(pool->close());
  finish(finished);
  EXPECT_EQ(runs, 11);
  EXPECT_EQ(number_in(held), 1);
}

TEST_F(Serving, ClosingGoesOnBeyondTransferTimeoutWhileHandlersFinish) {
  lead({.world = {.transfer_timeout = short_timeout}});
  add([&](const Message&) {
    std::this_thread::sleep_for(short_timeout / 20);
    ++runs;
    return Message();
  });
  finish(pool->wait_ready());
  submit_and_drop(*pool, 25);
  EXPECT_TRUE(pool->close());
  EXPECT_EQ(runs, 25);
}

TEST_F(Serving, ClosingGivesUpWithoutProgressAndSaysWhatItCutOff) {
  submit_and_drop(lead({.world = {.transfer_timeout = moment}}), 6);
  add(gated());
  latch.await_arrival();
  const Error error = pool->close().error();
  EXPECT_TRUE(is(error, Errc::timeout));
  EXPECT_TRUE(contains(error.cause, "cut off 6 dropped"));
  EXPECT_TRUE(contains(error.cause, "transfer_timeout"));
  EXPECT_EQ(pool->status().unread_errors, 6);
  EXPECT_TRUE(pool->close());
}

TEST_F(Serving, ClosingKeepsToItsTimeout) {
  submit_and_drop(lead(), 2);
  EXPECT_TRUE(contains(pool->close(1ms).error().cause, "its timeout passed: there is no replica"));
}

TEST_F(Serving, ClosingAtOnceBlamesNoTimeout) {
  submit_and_drop(lead(), 2);
  EXPECT_TRUE(contains(pool->close(0ms).error().cause, "it was told to stop at once"));
}

TEST_F(Serving, ADestructorGivesUpAtOnceIfTheReplicasHaveLeftAndLogsIt) {
  lead();
  Runner& leaving = add(echo);
  await_replicas(1);
  leaving.replica.close();
  submit_and_drop(*pool, 3);
  pool.reset();
  await_log("error: closing the pool cut off 3 dropped");
}

TEST_F(Serving, ClosingWaitsForNoReplicaOnBehalfOfAWorkThatIsHeld) {
  Work<Message> request = lead().submit({});
  Work<void> ready = pool->wait_ready();
  EXPECT_TRUE(pool->close());
  EXPECT_TRUE(is(failure(request), Errc::closed));
  EXPECT_TRUE(is(failure(ready), Errc::closed));
  await_log("warning: closing the pool failed 1 request");
}

TEST(Promise, MayOutliveItsWorkAndHearsOfAnErrorThatWasNotRead) {
  std::string heard;
  const auto make = [&] {
    return Promise<void>({.on_cancel = [&] { heard += "cancel "; },
                          .cancel_on_drop = false,
                          .on_unread_error = [&](const Error& error) { heard += error.cause; }});
  };
  Promise<void> dropped_first = make();
  static_cast<void>(dropped_first.work());
  EXPECT_TRUE(dropped_first.dropped());
  dropped_first.set(Error{.cause = "one "});

  Promise<void> failed_first = make();
  failed_first.set(Error{.cause = "two"});
  failed_first.work().detach();

  Promise<void> read = make();
  read.set(Error{.cause = "three"});
  failure(read.work());
  EXPECT_FALSE(read.dropped());
  EXPECT_EQ(heard, "one two");
}

}  // namespace
}  // namespace manyworld::test
