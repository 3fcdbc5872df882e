// What a request carries and where it goes, through the public API: models, versions, recalls,
// unhealthy replicas and several leaders.
#include "fixture.hpp"

namespace manyworld::test {
namespace {

using Routing = Serving;

Handler signing(const std::string& mark) {
  return [mark](const Request& request) { return text(request.metadata + mark); };
}

TEST_F(Routing, NamesParamsAndTheDeadlineReachEveryStage) {
  lead({.stages = 2});
  const Handler handler = [](Request request) {
    EXPECT_EQ(request.params, R"({"top_k": 5})");
    EXPECT_EQ(request.attempt, 1);
    EXPECT_GT(request.deadline.value(), std::chrono::steady_clock::now());
    EXPECT_LT(request.deadline.value(), std::chrono::steady_clock::now() + patience + 1s);
    EXPECT_TRUE(request.tag == 0 || request.tag == request.id);
    return Message{{request["b"], request["a"]}, request.id, {}, {}, {"a", "b"}};
  };
  add(handler);
  add(handler, {.stage = 1});
  const Message result =
      finish(pool->submit({.tensors = {Tensor::of({1}), Tensor::of({2})}, .names = {"b", "a"}},
                          {.timeout = patience, .params = R"({"top_k": 5})"}));
  EXPECT_EQ(result["a"].values<int>()[0], 2);
  EXPECT_TRUE(contains(thrown_by([&] { result["c"]; }).cause, R"(it has "a", "b")"));
}

TEST_F(Routing, BadNamesAndParamsAreRefused) {
  lead();
  add([](const Request&) { return Message{.names = {"none"}}; });
  const Tensor one = Tensor::of({1});
  EXPECT_TRUE(contains(failure(pool->submit({}, {.params = "{'a': 1}"})).cause, "not JSON"));
  EXPECT_TRUE(contains(failure(pool->submit({.names = {"a"}})).cause, "1 names for 0 tensors"));
  EXPECT_TRUE(contains(failure(pool->submit({.tensors = {one, one}, .names = {"a", "a"}})).cause,
                       "two tensors"));
  EXPECT_TRUE(contains(failure(pool->submit({})).cause, "the handler's output was refused"));
}

TEST_F(Routing, ARunningHandlerSeesACancel) {
  lead();
  add([&](const Request& request) {
    ++runs;
    until([&] { return request.cancelled(); });
    return Message();
  });
  const Work<Message> work = pool->submit({});
  until([&] { return runs == 1; });
  work.cancel();
  until([&] { return pool->status().replicas.at(0).load == 0; });
}

TEST_F(Routing, NoRouteMixesModelsOrVersions) {
  lead({.stages = 2});
  add(signing("1"), {.model = "a", .version = "1"});
  add(signing("2"), {.stage = 1, .model = "a", .version = "2"});
  add(signing("b"), {.stage = 1, .model = "b", .version = "1"});
  await_replicas(3);
  EXPECT_TRUE(contains(failure(pool->wait_ready("a", {.timeout = 0s})).cause, "no version of"));
  add(signing("1"), {.stage = 1, .model = "a", .version = "1"});
  add(signing("2"), {.model = "a", .version = "2"});
  add(signing("b"), {.model = "b", .version = "1"});
  await_links(6, 1);
  std::set<std::string> answers;
  until([&] {
    answers.insert(finish(pool->submit({}, {.model = "a"})).metadata);
    EXPECT_EQ(finish(pool->submit({}, {.model = "b"})).metadata, "bb");
    return answers.size() == 2;
  });
  EXPECT_EQ(answers, (std::set<std::string>{"11", "22"}));
}

TEST_F(Routing, UnknownModelsAreNamedBoundedAndHarmNoOther) {
  lead({.max_queued = 2});
  add(echo, {.model = "known"});
  finish(pool->wait_ready());
  const Error error = failure(pool->submit({}, {.timeout = moment, .model = "typo"}));
  EXPECT_TRUE(contains(error.cause, R"(the model "typo"; the replicas have the model "known")"));
  const Work<Message> first = pool->submit({}, {.model = "x"});
  const Work<Message> second = pool->submit({}, {.model = "y"});
  EXPECT_TRUE(is(failure(pool->submit({}, {.model = "z"})), Errc::queue_full));
  finish(pool->wait_for_room());
  finish(pool->submit({}, {.model = "known"}));
  const PoolStatus status = pool->status();
  ASSERT_EQ(status.models.size(), 2);
  EXPECT_EQ(status.models[0].name, "(unknown)");
  EXPECT_EQ(status.models[0].queued, 2);
  EXPECT_EQ(status.models[1].requests.at("ok"), 1);
}

TEST_F(Routing, RequestsBehindALongOneMoveToAnIdleReplicaAndRunOnce) {
  for (const int stage : {0, 1}) {
    const Latch held;
    std::atomic<int> first_stage_runs{0};
    const Handler counting = [&](Message input) {
      ++first_stage_runs;
      return input;
    };
    lead({.stages = stage + 1});
    if (stage == 1) add(counting);
    add(
        [held](Message input) {
          held.pass();
          return input;
        },
        {.stage = stage});
    Work<Message> slow = pool->submit({});
    held.await_arrival();
    std::vector<Work<Message>> behind(3);
    for (int i = 0; i < 3; ++i) behind[i] = pool->submit({{numbered(i, large)}}, {.retry = false});
    until([&] { return runners.back().replica.status().queued == 3; });
    add(stage == 0 ? counting : echo, {.stage = stage});
    for (int i = 0; i < 3; ++i) EXPECT_EQ(number_in(behind[i]), i);
    EXPECT_EQ(first_stage_runs, 3 + stage);
    held.open();
    finish(slow);
    EXPECT_EQ(pool->status().retries, 0);
    runners.clear();
    pool.reset();
  }
}

TEST_F(Routing, AnUnhealthyReplicaStepsOutAndItsRequestGoesElsewhere) {
  lead({.max_attempts = 2});
  std::atomic<bool> sick{true};
  add([&](const Request&) { return sick ? throw Unhealthy("ECC error") : text("cured"); },
      {.name = "sick"});
  Work<Message> work = pool->submit({});
  until([&] { return contains(pool->status().not_ready, "unhealthy"); });
  EXPECT_TRUE(pool->status().replicas.at(0).out);
  EXPECT_TRUE(contains(runners.front().replica.status().not_ready, "ECC error"));
  EXPECT_TRUE(contains(failure(work).cause, "was unhealthy: ECC error"));

  add(signing("sound"));
  await_replicas(2);
  until([&] {
    EXPECT_EQ(finish(pool->submit({})).metadata, "sound");
    return pool->status().handler_failures == 3;
  });
  sick = false;
  until([&] { return finish(pool->submit({})).metadata == "cured"; });
  EXPECT_EQ(runners.front().replica.status().not_ready, "");
  runners.clear();
}

class TwoLeaders : public Serving {
 protected:
  Pool other{{.address = "127.0.0.1:0",
              .max_in_flight = 16,
              .handler_timeout = short_timeout,
              .world = {.timeout = long_timeout},
              .manager = {.log_level = LogLevel::off}}};
};

TEST_F(TwoLeaders, TakeTurnsAndNeitherTimesTheOthersRequest) {
  lead({.max_in_flight = 16});
  std::string order;
  Runner& runner = add(
      [&](const Request& request) {
        latch.pass();
        order += request.metadata;
        return Message();
      },
      {.more_addresses = {other.address()}});
  std::vector<Work<Message>> works;
  works.reserve(7);
  for (int i = 0; i < 4; ++i) works.push_back(pool->submit(text("a")));
  latch.await_arrival();
  for (int i = 0; i < 3; ++i) works.push_back(other.submit(text("b")));
  until([&] { return runner.replica.status().queued == 6; });
  EXPECT_FALSE(works.back().wait_for(short_timeout * 3 / 2));
  latch.open();
  for (Work<Message>& work : works) finish(work);
  EXPECT_EQ(other.status().replicas_lost, 0);
  runner.replica.drain();
  EXPECT_TRUE(runner.result());
  EXPECT_EQ(order, "abababa");
}

TEST_F(TwoLeaders, OneThatRefusesTheReplicaDoesNotTakeItFromTheOther) {
  lead({.manager = {.token = "the next token"}});
  add(echo, {.more_addresses = {other.address()}});
  await_log("requires a token");
  finish(other.submit({}));
  pool.reset();
  finish(lead().submit({}));
}

TEST_F(TwoLeaders, AnEvictionByOneTakesTheReplicaFromBothUntilItsHandlerReturns) {
  lead();
  add(gated(), {.more_addresses = {other.address()}});
  await_replicas(1);
  Work<Message> hung = other.submit({});
  latch.await_arrival();
  Work<Message> innocent = pool->submit({});
  EXPECT_TRUE(is(failure(hung), Errc::timeout));
  await_replicas(0);
  latch.open();
  finish(innocent);
  finish(other.submit({}));
}

TEST_F(TwoLeaders, OneEvictsAHandlerThatHangsOnTheRequestOfOneThatHasGone) {
  lead();
  add(gated(), {.more_addresses = {other.address()}});
  const Work<Message> hung = pool->submit({});
  latch.await_arrival();
  pool->close(0s).value();
  // Its timeout keeps it from being blamed before the replica has said what it is doing.
  Work<Message> innocent = other.submit({}, {.timeout = patience});
  until([&] { return other.status().replicas_lost != 0; });
  latch.open();
  finish(innocent);
}

}  // namespace
}  // namespace manyworld::test
