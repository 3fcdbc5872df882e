// Conversations through the public API: pinning, replay, limits and draining.
#include "fixture.hpp"

namespace manyworld::test {
namespace {

class Chat : public Serving {
 protected:
  /// Its state is all the metadata that it has seen, and it answers with that.
  Handler remembering() {
    return [this](const Request& request) {
      if (!request.state->has_value()) *request.state = std::string();
      auto& seen = std::any_cast<std::string&>(*request.state);
      seen += request.metadata;
      replays += request.replaying ? 1 : 0;
      if (request.metadata == "!") throw std::runtime_error("half done");
      if (request.metadata == "?") latch.pass();
      return text(seen);
    };
  }

  static std::string say(Conversation& chat, const char* word) {
    return finish(chat.submit(text(word))).metadata;
  }

  static void await_states(const Runner& runner, std::size_t count) {
    until([&] { return runner.replica.status().conversations == count; });
  }

  std::atomic<int> replays{0};
};

TEST_F(Chat, StepsMeetTheirOwnStateInOrderAndSpreadOverTheReplicas) {
  lead();
  const Runner& one = add(remembering());
  const Runner& other = add(remembering());
  await_replicas(2);
  Conversation left = pool->conversation();
  Conversation right = pool->conversation();
  std::vector<Work<Message>> steps;
  for (const char* word : {"a", "b", "c"}) {
    steps.push_back(left.submit(text(word)));
    steps.push_back(right.submit(text("x")));
  }
  EXPECT_EQ(finish(steps[4]).metadata, "abc");
  EXPECT_EQ(finish(steps[5]).metadata, "xxx");
  await_states(one, 1);
  await_states(other, 1);
  EXPECT_EQ(replays, 0);

  Work<Message> last = left.submit(text("d"));
  left.close();
  right.close();
  EXPECT_TRUE(contains(failure(left.submit({})).cause, "the conversation is closed"));
  EXPECT_EQ(finish(last).metadata, "abcd");
  await_states(one, 0);
  await_states(other, 0);
  EXPECT_EQ(pool->status().conversations, 0);
}

TEST_F(Chat, ALossAtOneStageRebuildsEveryStage) {
  lead({.stages = 2});
  const Runner& first = add(remembering());
  Runner& doomed = add(remembering(), {.stage = 1});
  Conversation chat = pool->conversation();
  say(chat, "a");
  EXPECT_EQ(say(chat, "b"), "aab");
  doomed.replica.close();
  add(remembering(), {.stage = 1});
  EXPECT_EQ(say(chat, "c"), "aababc");
  EXPECT_EQ(replays, 4);
  EXPECT_EQ(pool->status().replays, 1);
  await_states(first, 1);
}

TEST_F(Chat, AFailedStepLeavesNoTraceAndFailsThoseBehindIt) {
  lead();
  add(remembering());
  Conversation chat = pool->conversation();
  Work<Message> held = chat.submit(text("?"));
  Work<Message> bad = chat.submit(text("!"));
  Work<Message> behind = chat.submit(text("b"));
  latch.open();
  EXPECT_TRUE(is(failure(bad), Errc::handler_failed));
  EXPECT_TRUE(contains(failure(behind).cause, "an earlier step"));
  EXPECT_EQ(say(chat, "c"), "?c");
}

TEST_F(Chat, ACancelledStepLeavesNoTrace) {
  lead();
  add(remembering());
  Conversation chat = pool->conversation();
  say(chat, "a");
  Work<Message> cancelled = chat.submit(text("?"));
  latch.await_arrival();
  cancelled.cancel();
  Work<Message> next = chat.submit(text("b"));
  latch.open();
  EXPECT_EQ(finish(next).metadata, "ab");
}

TEST_F(Chat, NoStepFollowsOneThatTheQueueRefused) {
  lead({.max_queued = 1});
  add(remembering());
  Conversation chat = pool->conversation();
  Work<Message> running = chat.submit(text("?"));
  latch.await_arrival();
  Work<Message> queued = chat.submit(text("a"));
  EXPECT_TRUE(is(failure(chat.submit(text("b"))), Errc::queue_full));
  queued.cancel();
  EXPECT_TRUE(is(failure(chat.submit(text("c"))), Errc::cancelled));
}

TEST_F(Chat, CompactMergesTheInputsAndOneThatThrowsCostsOnlyTime) {
  lead();
  add(remembering());
  std::atomic<bool> broken{true};
  Conversation chat = pool->conversation({.compact = [&](const std::vector<Request>& steps) {
    if (broken) throw std::runtime_error("no merge");
    Message merged;
    for (const Request& step : steps) merged.metadata += step.metadata;
    return merged;
  }});
  for (const char* word : {"a", "b", "c"}) say(chat, word);
  failure(chat.submit(text("!")));
  EXPECT_EQ(say(chat, "d"), "abcd");
  EXPECT_EQ(replays.exchange(0), 3);
  await_log("compact failed, so the steps are replayed one by one: no merge");

  broken = false;
  failure(chat.submit(text("!")));
  EXPECT_EQ(say(chat, "e"), "abcde");
  EXPECT_EQ(replays, 1);
}

TEST_F(Chat, AMergedInputThatAHandlerCannotTakeIsReplayedUnmerged) {
  lead();
  add(remembering());
  Conversation chat =
      pool->conversation({.compact = [](const std::vector<Request>&) { return text("!"); }});
  for (const char* word : {"a", "b"}) say(chat, word);
  failure(chat.submit(text("!")));
  EXPECT_EQ(say(chat, "c"), "abc");
  await_log("a handler failed on what compact returned");
}

TEST_F(Chat, AReplayThatThrowsSaysSoAndOneThatKeepsKillingEndsIt) {
  lead({.max_attempts = 1});
  std::atomic<bool> kills{false};
  for (int i = 0; i < 3; ++i) {
    add_with([&](Replica& self, const Request& request) {
      if (kills) self.close();
      return request.replaying || request.tag != 0 ? throw std::runtime_error("no") : Message();
    });
  }
  Conversation chat = pool->conversation();
  say(chat, "a");
  failure(chat.submit({.tag = 1}));
  for (int i = 0; i < 3; ++i) {
    EXPECT_EQ(failure(chat.submit({})).cause, "while replaying the conversation: no");
  }
  kills = true;
  for (int i = 0; i < 2; ++i) EXPECT_TRUE(is(failure(chat.submit({})), Errc::too_many_attempts));
  EXPECT_TRUE(is(failure(chat.submit({})), Errc::conversation_lost));
  runners.clear();
}

TEST_F(Chat, AStepThatTimesOutInAReplayLeavesItsProgressToTheNext) {
  lead();
  Runner& doomed = add(echo);
  Conversation chat = pool->conversation();
  for (const char* word : {"a", "?", "b"}) say(chat, word);
  doomed.replica.close();
  add(remembering());
  Work<Message> impatient = chat.submit(text("x"));
  latch.await_arrival();
  impatient.cancel();
  EXPECT_TRUE(contains(failure(chat.submit(text("y"), {.timeout = moment})).cause, "replayed"));
  Work<Message> patient = chat.submit(text("c"));
  latch.open();
  EXPECT_EQ(finish(patient).metadata, "a?bc");
  EXPECT_EQ(replays, 3);
}

TEST_F(Chat, ReplaysTheTensorsAsTheyWereSubmitted) {
  lead();
  const Handler summing = [](const Request& request) {
    if (!request.state->has_value()) *request.state = 0;
    int& sum = std::any_cast<int&>(*request.state);
    sum += std::exchange(request["x"].values<int>()[0], -1);
    return text(std::to_string(sum));
  };
  Runner& doomed = add(summing);
  Conversation chat = pool->conversation();
  const Message step{.tensors = {Tensor::of({1})}, .names = {"x"}};
  finish(chat.submit(step));
  step["x"].values<int>()[0] = 20;
  doomed.replica.close();
  add(summing);
  EXPECT_EQ(finish(chat.submit(step)).metadata, "21");
  EXPECT_TRUE(is(failure(chat.submit(step, {.borrow = true})), Errc::invalid_argument));
}

TEST_F(Chat, WithoutReplayALossEndsItAndSaysWhy) {
  lead();
  Runner& doomed = add(remembering());
  Conversation off = pool->conversation({.replay = false});
  Conversation big = pool->conversation({.max_replay_bytes = 300});
  for (Conversation* chat : {&off, &big, &big}) say(*chat, "a");
  doomed.replica.close();
  add(remembering());
  for (int i = 0; i < 2; ++i) {
    const Error error = failure(off.submit({}));
    EXPECT_TRUE(is(error, Errc::conversation_lost));
    EXPECT_TRUE(contains(error.cause, "replay is off"));
    EXPECT_TRUE(contains(failure(big.submit({})).cause, "max_replay_bytes (300)"));
  }
}

TEST_F(Chat, ADrainMovesThoseThatCanAndWaitsForTheOthers) {
  lead();
  Runner& leaving = add(remembering(), {.version = "old"});
  Conversation moves = pool->conversation();
  Conversation stays = pool->conversation({.replay = false});
  say(moves, "a");
  say(stays, "x");
  leaving.replica.drain();
  await_states(leaving, 1);
  const Runner& next = add(remembering(), {.version = "new"});
  EXPECT_EQ(say(moves, "b"), "ab");
  EXPECT_EQ(say(stays, "y"), "xy");
  await_states(next, 1);
  stays.close();
  EXPECT_TRUE(leaving.result());
}

TEST_F(Chat, AnIdleOneIsFreedAndComesBackByReplay) {
  lead({.idle_timeout = moment});
  const Runner& runner = add(remembering());
  Conversation chat = pool->conversation();
  say(chat, "a");
  await_states(runner, 0);
  EXPECT_EQ(say(chat, "b"), "ab");
  EXPECT_EQ(replays, 1);
}

TEST_F(Chat, OneTooManyIsRefusedAndHarmsNoOther) {
  lead();
  add(remembering(), {.max_conversations = 1});
  Conversation first = pool->conversation();
  Conversation second = pool->conversation();
  say(first, "a");
  const Error error = failure(second.submit({}));
  EXPECT_TRUE(is(error, Errc::queue_full));
  EXPECT_TRUE(contains(error.cause, "max_conversations"));
  EXPECT_EQ(finish(pool->submit(text("plain"))).metadata, "plain");
  EXPECT_EQ(say(first, "b"), "ab");
  first.close();
  EXPECT_EQ(say(second, "x"), "x");
}

TEST_F(Chat, ABusyReplicaHoldsUpOnlyItsOwnConversations) {
  lead({.max_in_flight = 1});
  add(remembering());
  Conversation stuck = pool->conversation();
  Conversation behind = pool->conversation();
  say(stuck, "a");
  say(behind, "b");
  add(remembering());
  await_replicas(2);
  Work<Message> running = stuck.submit(text("?"));
  Work<Message> waiting = behind.submit(text("c"));
  Conversation later = pool->conversation();
  EXPECT_EQ(say(later, "x"), "x");
  EXPECT_FALSE(waiting.done());
  latch.open();
  EXPECT_EQ(finish(waiting).metadata, "bc");
}

TEST_F(Chat, ADrainingPoolServesOpenConversationsAndNothingNew) {
  lead();
  add(remembering());
  Conversation chat = pool->conversation();
  say(chat, "a");
  Work<void> drained = pool->drain();
  EXPECT_TRUE(contains(pool->status().not_ready, "draining"));
  EXPECT_TRUE(is(failure(pool->submit({})), Errc::closed));
  EXPECT_TRUE(is(failure(pool->wait_ready()), Errc::closed));
  EXPECT_TRUE(is(pool->generate({}).next().error(), Errc::closed));
  EXPECT_TRUE(is(thrown_by([&] { pool->conversation(); }), Errc::closed));
  EXPECT_EQ(say(chat, "b"), "ab");
  EXPECT_TRUE(contains(failure(pool->drain({.timeout = moment})).cause, "still in use"));
  EXPECT_FALSE(drained.done());
  chat.close();
  finish(drained);
}

TEST_F(Chat, ReplicasFreeTheStatesOfALostLeader) {
  const Runner& runner = add(remembering());
  Conversation chat = lead().conversation();
  say(chat, "a");
  pool.reset();
  await_states(runner, 0);
  EXPECT_TRUE(is(failure(chat.submit({})), Errc::closed));
}

}  // namespace
}  // namespace manyworld::test
