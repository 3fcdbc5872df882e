// Nothing that holds up one world, or any of the program's own code, holds up another world.
#include <atomic>
#include <future>
#include <thread>

#include "conformance/suite.hpp"

namespace manyworld::test {
namespace {

/// Needs the control thread, workers and callbacks of `leader`: forms a world, uses it and leaves.
void live_a_full_life(TestManager& leader, TestManager& other, const WorldOptions& options,
                      Where where = Where::here()) {
  const World host = leader.join(options, 0);
  const World member = other.join(options, 1);
  talk(host, member, where);

  const Latch called;
  called.open();
  host.recv(1, {.timeout = 1ms}).on_done([called](const Result<Message>&) { called.pass(); });
  called.await_arrival(where);
  finish(member.leave(), where);
  finish(host.leave(), where);
}

TEST_P(Conformance, AFullWindowOrAnUnformedWorldHoldsUpNoOther) {
  TestManager& leader = start();
  TestManager& other = start();
  WorldOptions clogged = options(2, "clogged");
  const World sender = leader.join(clogged, 0);
  other.join(clogged, 1);
  finish(sender.wait_ready());
  std::vector<Work<void>> sends(100);
  for (Work<void>& send : sends) send = sender.send(numbered(1, 60 * kib), 1);
  Work<void> leaving = sender.leave({.timeout = long_timeout});
  Work<void> no_host = leader.join(options(2, "no host"), 1).wait_ready();
  Work<void> no_member = leader.join(options(2, "no member"), 0).wait_ready();

  clogged.name = "on the same port";
  live_a_full_life(leader, other, clogged);
  EXPECT_FALSE(sends.back().done() || leaving.done() || no_host.done() || no_member.done());
}

TEST_P(Conformance, ABlockedCallbackHoldsUpOnlyItsWorldsLaterCallbacks) {
  TestManager& leader = start();
  const auto [host, member] = form_pair(leader, options(2, "slow"));
  const Latch latch;
  const auto later_ran = std::make_shared<std::atomic<bool>>();
  host.recv(1).on_done([latch](const Result<Message>&) { latch.pass(); });
  host.recv(1).on_done([later_ran](const Result<Message>&) { *later_ran = true; });
  for (const int number : {1, 2}) finish(member.send(numbered(number), 0));
  latch.await_arrival();

  talk(host, member);
  live_a_full_life(leader, start(), options());
  EXPECT_FALSE(*later_ran);
  latch.open();
  until([&] { return later_ran->load(); });
}

TEST_P(Conformance, ManyBlockedEventHandlersHoldUpNoOtherWorld) {
  const Latch latch;
  std::atomic<int> blocked = 0;
  TestManager leader([&](const Event& event) {
    if (event.kind != EventKind::formed || !event.world.name().starts_with("slow")) return;
    ++blocked;
    latch.pass();
  });
  constexpr int count = 40;
  for (int i = 0; i < count; ++i) leader.join(options(1, "slow" + std::to_string(i)), 0);
  until([&] { return blocked == count; });

  live_a_full_life(leader, start(), options());
  EXPECT_EQ(leader.await(EventKind::closed).world.name(), "test");
  latch.open();
}

TEST_P(Conformance, ABlockedAllocatorHoldsUpNoOtherWorld) {
  TestManager& leader = start();
  const Latch latch;
  WorldOptions hooked = options(2, "slow");
  hooked.allocator = [latch](const TensorSpec& spec) {
    latch.pass();
    return Tensor::empty(spec.shape, spec.dtype, spec.device);
  };
  const auto [host, member] = form_pair(leader, hooked);
  const World healthy = form_pair(leader, options(2, "healthy")).second;
  Work<Message> any = leader.manager().recv_any();
  member.send(numbered(1, large), 0).detach();
  latch.await_arrival();

  finish(healthy.send(numbered(2, large), 0));
  EXPECT_EQ(number_in(any), 2);
  latch.open();
  EXPECT_EQ(number_in(leader.manager().recv_any()), 1);
}

/// A tensor over `memory` that calls `deleter` when it goes.
Tensor with_deleter(const Tensor& memory, const std::function<void()>& deleter) {
  std::shared_ptr<void> owner(memory.data(), [memory, deleter](void*) { deleter(); });
  return Tensor::adopt(memory.data(), std::move(owner), {memory.numel()}, uint8, {},
                       memory.device());
}

/// Sends it so that the library, and not the caller, drops the last reference.
void send_and_let_go(const World& from, const World& to, Tensor tensor) {
  from.send(tensor, to.rank(), {.borrow = true}).detach();
  tensor = {};
  finish(to.recv(from.rank()));
}

TEST_P(Conformance, ABlockedDeleterHoldsUpOnlyItsWorldsLaterDeleters) {
  TestManager& leader = start();
  // A send that went early would end inside the call, and leave the last reference to the test.
  WorldOptions offering = options(2, "slow");
  offering.prefetch_limit = 0;
  const auto [host, member] = form_pair(leader, offering);
  const auto [other_host, other_member] = form_pair(leader, options(2, "healthy"));
  const Latch latch;
  const auto later_ran = std::make_shared<std::atomic<bool>>();
  const auto other_ran = std::make_shared<std::atomic<bool>>();
  const Tensor memory = numbered(1, large);
  send_and_let_go(host, member, with_deleter(memory, [latch] { latch.pass(); }));
  latch.await_arrival();
  send_and_let_go(host, member, with_deleter(memory, [later_ran] { *later_ran = true; }));

  send_and_let_go(other_host, other_member,
                  with_deleter(memory, [other_ran] { *other_ran = true; }));
  until([&] { return other_ran->load(); });
  talk(host, member);
  live_a_full_life(leader, start(), options());
  EXPECT_FALSE(*later_ran);
  latch.open();
  until([&] { return later_ran->load(); });
}

using Deleters = WorldTest;

TEST_F(Deleters, AWorldTakesNoMoreOfThemWhileTooManyWaitBehindABlockedOne) {
  TestManager& leader = start();
  WorldOptions offering = options(2, "slow");
  offering.inline_limit = 0;
  const auto [host, member] = form_pair(leader, offering);
  offering = options(2, "healthy");
  offering.inline_limit = 0;
  const auto [other_host, other_member] = form_pair(leader, offering);
  const Latch latch;
  const auto deleted = std::make_shared<std::atomic<int>>();
  const Tensor memory = Tensor::zeros({64}, uint8);
  const auto counted = [&] { return with_deleter(memory, [deleted] { ++*deleted; }); };
  send_and_let_go(host, member, with_deleter(memory, [latch] { latch.pass(); }));
  latch.await_arrival();
  constexpr int backlog = 1023;
  for (int i = 0; i < backlog; ++i) send_and_let_go(host, member, counted());

  // The test keeps these tensors, so a receive that is accepted adds nothing to the backlog.
  std::vector<Tensor> kept;
  const auto code_of_receive = [&, &world = host] {
    kept.push_back(counted());
    return world.recv_into(kept.back(), 1, {.timeout = 10ms}).wait().error().code;
  };
  until([&] { return code_of_receive() == Errc::resource_exhausted; });
  kept.push_back(counted());
  EXPECT_EQ(host.send(kept.back(), 1).wait().error().code, Errc::resource_exhausted);
  Work<void> other_rank = member.broadcast(Tensor::zeros({64}, uint8), 0);
  EXPECT_EQ(host.broadcast(kept.back(), 0).wait().error().code, Errc::resource_exhausted);
  until([&] { return other_rank.done(); });
  EXPECT_FALSE(other_rank.wait());
  EXPECT_EQ(*deleted, 0);

  talk(host, member);
  send_and_let_go(other_host, other_member, counted());
  until([&] { return *deleted == 1; });
  latch.open();
  until([&] { return *deleted == backlog + 1; });
  EXPECT_EQ(code_of_receive(), Errc::timeout);
}

TEST_P(Conformance, ACallbackMayCallTheApiAndWait) {
  const WorldOptions shared = options();
  std::promise<Result<Message>> answer;
  TestManager leader([&answer](const Event& event) {
    if (event.kind != EventKind::formed) return;
    const Result<void> asked = event.world.send(numbered(1, large), 1).wait();
    answer.set_value(asked ? event.world.recv(1).wait() : asked.error());
    (void)event.world.leave().wait();
  });
  leader.join(shared, 0);
  const World member = join(shared, 1);
  EXPECT_EQ(number_in(member.recv(0)), 1);
  finish(member.send(numbered(2, large), 0));
  leader.await(EventKind::closed);
  EXPECT_EQ(number_in(answer.get_future().get().value()), 2);
}

TEST_P(Conformance, ACallbackMayDestroyTheManager) {
  const WorldOptions shared = options();
  auto manager = std::make_unique<WorldManager>();
  const World host = manager->join(shared);
  const World member = join(shared, 1);
  const Latch destroyed;
  destroyed.open();
  host.recv(1).on_done([owned = std::move(manager), destroyed](const Result<Message>&) mutable {
    owned.reset();
    destroyed.pass();
  });
  finish(member.send(numbered(1), 0));
  destroyed.await_arrival();
  EXPECT_TRUE(is(failure(member.recv(0)), Errc::peer_left));
  EXPECT_TRUE(is(failure(host.recv(1)), Errc::closed));
}

using Callbacks = WorldTest;

TEST_F(Callbacks, OfOneWorldRunOneAtATimeAndInOrder) {
  const auto [host, member] = form_pair(options());
  constexpr int count = 300;
  struct Progress {
    std::atomic<int> running{0};
    std::atomic<int> finished{0};
    std::atomic<int> out_of_turn{0};
  };
  const auto progress = std::make_shared<Progress>();
  for (int i = 0; i < count; ++i) {
    host.recv(1).on_done([progress, i](const Result<Message>& result) {
      if (++progress->running > 1 || progress->finished != i || !result) ++progress->out_of_turn;
      std::this_thread::yield();
      --progress->running;
      ++progress->finished;
    });
  }
  for (int i = 0; i < count; ++i) member.send(numbered(i, i % 50 ? small : large), 0).detach();
  until([&] { return progress->finished == count; });
  EXPECT_EQ(progress->out_of_turn, 0);
}

TEST_F(Callbacks, ThatThrowAreLoggedAndTheNextOneRuns) {
  TestManager leader([](const Event&) { throw std::runtime_error("a careless handler"); });
  const auto [host, member] = form_pair(leader, options());
  leader.await(EventKind::formed);
  until([&] { return leader.warnings("a careless handler") > 0; });
  talk(host, member);
}

TEST_F(Callbacks, ThatAreStuckAreLeftBehindByClose) {
  const Latch latch;
  const auto returned = std::make_shared<std::atomic<bool>>();
  auto manager = std::make_unique<WorldManager>();
  const WorldOptions shared = options();
  const World host = manager->join(shared);
  const World member = join(shared, 1);
  host.recv(1).on_done([latch, returned, host](const Result<Message>&) {
    latch.pass();
    *returned = !host.recv(1).wait();
  });
  finish(member.send(numbered(1), 0));
  latch.await_arrival();

  const auto started = std::chrono::steady_clock::now();
  (void)manager->close(10ms);
  manager.reset();
  EXPECT_LT(std::chrono::steady_clock::now() - started, 5s);
  latch.open();
  until([&] { return returned->load(); });
}

TEST_F(Callbacks, ThatFinishInTimeAreAwaitedByClose) {
  std::atomic<bool> finished = false;
  WorldManager manager({.on_event = [&finished](const Event& event) {
    std::this_thread::sleep_for(moment);
    finished = event.kind == EventKind::closed;
  }});
  manager.join(options(1));
  manager.close(patience).value();
  EXPECT_TRUE(finished);
}

using LogSinks = WorldTest;

TEST_F(LogSinks, MayBlockAndLinesBeyondTheQueueAreCountedAndDropped) {
  const Latch latch;
  std::atomic<int> lines = 0;
  std::atomic<bool> told_of_drops = false;
  WorldManager manager({.log =
                            [&](LogLevel, std::string_view line) {
                              latch.pass();
                              ++lines;
                              if (contains(line, "dropped")) told_of_drops = true;
                            },
                        .log_level = LogLevel::debug});
  const WorldOptions shared = options();
  const World host = manager.join(shared);
  talk(host, join(shared, 1));
  latch.await_arrival();

  constexpr int worlds = 5000;
  for (int i = 0; i < worlds; ++i) finish(manager.join({.name = "brief", .size = 1}).leave());
  latch.open();
  manager.close(patience).value();
  EXPECT_TRUE(told_of_drops);
  EXPECT_LT(lines, worlds);
}

TEST_F(LogSinks, GetNoControlCharactersFromNamesOrReasons) {
  std::atomic<int> mentions = 0;
  std::atomic<int> unclean = 0;
  WorldManager manager({.log =
                            [&](LogLevel, std::string_view line) {
                              if (contains(line, "forged")) ++mentions;
                              if (line.find_first_of("\n\r\x1b") != line.npos) ++unclean;
                            },
                        .log_level = LogLevel::debug});
  const WorldOptions shared = options(2, "one\nforged line");
  const World host = manager.join(shared);
  join(shared, 1);
  await_peer(host, 1).evict("\x1b[2J\rforged reason").value();
  manager.close(patience).value();
  EXPECT_GT(mentions, 0);
  EXPECT_EQ(unclean, 0);
}

}  // namespace
}  // namespace manyworld::test
