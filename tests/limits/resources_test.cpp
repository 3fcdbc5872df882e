// What all of a manager's worlds share: the spare buffers, and the threads for callbacks.
#include <atomic>

#include "manyworld/detail/wake_up.hpp"
#include "manyworld/metrics.hpp"
#include "support/fixture.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

constexpr std::size_t mebibyte = std::size_t{1} << 20U;

/// A host that accepts worlds, and one process with all their other ends.
class ManyWorlds : public ::testing::Test {
 protected:
  void start(ManagerOptions options, int count) {
    options.log_level = options.log_level.value_or(LogLevel::error);
    host.emplace(std::move(options));
    const Acceptor acceptor = host->accept(
        {.pattern = "w*", .size = 2, .address = "127.0.0.1:0", .world = {.timeout = long_timeout}});
    for (int i = 0; i < count; ++i) {
      const std::string name = "w" + std::to_string(i);
      theirs.push_back(members.join({.name = name,
                                     .rank = 1,
                                     .size = 2,
                                     .address = acceptor.address(),
                                     .timeout = long_timeout}));
      finish(theirs.back().wait_ready());
      until([&] { return static_cast<bool>(host->find(name)); });
      ours.push_back(host->find(name));
      finish(ours.back().wait_ready());
    }
  }
  void TearDown() override {
    latch.open();
    host.reset();
  }

  /// Returns where the host received it. It has been dropped.
  const void* pass(std::size_t world, std::size_t bytes) {
    Work<void> sent =
        theirs[world].send(Tensor::zeros({static_cast<std::int64_t>(bytes)}, uint8), 0);
    const Message message = finish(ours[world].recv(1));
    finish(sent);
    return message.tensors[0].data();
  }
  void await_spares(std::size_t bytes, Where where = Where::here()) {
    until([&] { return host->status().memory.spare_bytes == bytes; }, where);
  }

  /// Gives each of the first `count` worlds a callback that blocks.
  void block_callbacks(std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) {
      ours[i].wait_ready().on_done([this](const Result<void>&) {
        ++blocked;
        latch.pass();
      });
    }
  }

  Latch latch;
  std::atomic<int> blocked = 0;
  std::atomic<int> calls = 0;
  WorldManager members{{.log_level = LogLevel::error}};
  std::optional<WorldManager> host;
  std::vector<World> ours;
  std::vector<World> theirs;
};

TEST_F(ManyWorlds, ShareTheirSparesWithinTheMemoryLimit) {
  start({.memory_limit = 5 * mebibyte}, 3);
  const void* const first = pass(0, 2 * mebibyte);
  await_spares(2 * mebibyte);
  EXPECT_EQ(pass(1, 2 * mebibyte), first);
  await_spares(2 * mebibyte);
  pass(2, 4 * mebibyte);
  await_spares(4 * mebibyte);

  const std::string page = to_prometheus(fetch_status(theirs[0].address()).value());
  EXPECT_TRUE(contains(page, "\nmanyworld_memory_limit_bytes 5242880\n"));
  EXPECT_TRUE(contains(page, "\nmanyworld_memory_spare_bytes 4194304\n"));

  EXPECT_TRUE(host->close(Duration::zero()));
  EXPECT_EQ(host->status().memory.spare_bytes, 0U);
}

TEST_F(ManyWorlds, SparesAgeOutWithNoPeerLeft) {
  start({}, 0);
  const WorldOptions own{.name = "own", .rank = 0, .size = 2, .address = "127.0.0.1:0"};
  ours.push_back(host->join(own));
  theirs.push_back(
      members.join({.name = "own", .rank = 1, .size = 2, .address = ours[0].address()}));
  pass(0, mebibyte);
  await_spares(mebibyte);
  finish(theirs[0].leave());
  await_spares(0);
}

TEST_F(ManyWorlds, NoCallbackThreadsAtAllIsRefused) {
  const Error error = thrown_by([] { const WorldManager none({.max_callback_threads = 0}); });
  EXPECT_TRUE(is(error, Errc::invalid_argument));
  EXPECT_TRUE(contains(error.cause, "max_callback_threads"));
}

TEST_F(ManyWorlds, OnlyCallbacksWaitForBlockedCallbacks) {
  start({.max_callback_threads = 2}, 4);
  block_callbacks(3);
  until([&] { return blocked == 2; });

  for (const std::size_t world : {0, 3}) {
    pass(world, mebibyte);
    EXPECT_TRUE(is(failure(ours[world].recv(1, {.timeout = 1ms})), Errc::timeout));
    Work<void> reduced = theirs[world].all_reduce(Tensor::zeros({1 << 18}, float32));
    finish(ours[world].all_reduce(Tensor::zeros({1 << 18}, float32)));
    finish(reduced);

    const Latch woken;
    Work<Message> receive = ours[world].recv(1);
    receive.on_ready([this] { ++calls; });
    detail::wake_on_ready(receive, [woken] {
      woken.open();
      woken.pass();
    });
    finish(theirs[world].send(Tensor::zeros({1}, uint8), 0));
    woken.await_arrival();
  }
  EXPECT_EQ(blocked, 2);
  EXPECT_EQ(calls, 0);
  latch.open();
  until([&] { return blocked == 3 && calls == 2; });
}

TEST_F(ManyWorlds, TheLogSaysWhenCallbacksAreStuckBehindOthers) {
  const auto warned = std::make_shared<std::atomic<bool>>(false);
  const auto log = [warned](LogLevel, std::string_view line) {
    if (line.find("raise max_callback_threads") != std::string_view::npos) *warned = true;
  };
  start({.log = log, .log_level = LogLevel::warning, .max_callback_threads = 1}, 2);
  block_callbacks(2);
  until([&] { return warned->load(); });
}

TEST_F(ManyWorlds, TheLibrarysOwnStageOfAnEventWaitsForNoCallback) {
  const auto own = [this](const Event& event) { calls += event.kind == EventKind::peer_joined; };
  const auto programs = [this](const Event&) { latch.pass(); };
  start({.on_event = detail::EventStages{own, programs}, .max_callback_threads = 1}, 3);
  latch.await_arrival();
  until([&] { return calls == 3; });
}

TEST_F(ManyWorlds, ACallbackThatClosesTheManagerLetsTheOthersRun) {
  const auto count = [this](const Event& event) { calls += event.kind == EventKind::closed; };
  start({.on_event = count, .max_callback_threads = 1}, 4);
  std::atomic<int> seen = -1;
  ours[0].wait_ready().on_done([&](const Result<void>&) {
    EXPECT_TRUE(host->close(patience));
    seen = calls.load();
  });
  until([&] { return seen != -1 && calls == 4; });
  EXPECT_EQ(seen, 3);
}

TEST_F(ManyWorlds, LosingThemAllAtOnceStartsFewThreads) {
  constexpr int count = 200;
  const DescriptorLimit descriptors(4096);
  const auto block = [this](const Event& event) {
    if (event.kind != EventKind::closed) return;
    ++blocked;
    latch.pass();
  };
  start({.on_event = block, .max_callback_threads = 8}, count);
  for (std::size_t i = 0; i < count; ++i) pass(i, (i % 8 + 8) << 14U);
  // An accepted world closes once the program has been told of its member's going.
  std::vector<Work<Message>> receives;
  receives.reserve(count);
  for (const World& world : ours) receives.push_back(world.recv(1));
  const std::size_t before = thread_count();
  std::vector<Work<void>> leaves;
  leaves.reserve(count);
  for (const World& world : theirs) leaves.push_back(world.leave());
  std::size_t peak = 0;
  until([&] {
    peak = std::max(peak, thread_count());
    return blocked >= 8 && host->status().worlds.empty();
  });
  EXPECT_EQ(blocked, 8);
  EXPECT_LE(peak, before + 16);
  latch.open();
  until([&] { return blocked == count; });
}

}  // namespace
}  // namespace manyworld::test
