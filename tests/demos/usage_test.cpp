// The demos as a user meets them: flags, lines, bad input, and the ways to end them.
#include <algorithm>
#include <csignal>
#include <set>

#include "demo.hpp"

namespace manyworld::test {
namespace {

using Clock = std::chrono::steady_clock;

bool has(const std::string& line, std::string_view text) {
  return line.find(text) != std::string::npos;
}

bool has_gloo() { return std::ranges::count(backends(), "gloo") == 1; }

class DemoTest : public ::testing::Test {
 protected:
  /// Three quick processes whose watchdog will not fire. Later flags override these.
  [[nodiscard]] Words command(const Program& program, const Words& flags) const {
    return program.on(port_) + Words{"--backend",  "auto", "--worldsize", "3",
                                     "--interval", "0.01", "--timeout",   seconds(long_timeout)} +
           flags;
  }
  [[nodiscard]] const Port& port() const { return port_; }

  /// The program must end by itself, with `status` and a line that contains `text`.
  static void expect_refusal(const Words& command, int status, const std::string& text) {
    SCOPED_TRACE(::testing::PrintToString(command));
    Demo demo(command);
    EXPECT_EQ(demo.await_exit().code, status);
    EXPECT_GE(demo.count_text(text), 1U) << text;
  }

 private:
  Port port_;
};

class EitherDemo : public DemoTest, public ::testing::WithParamInterface<const Program*> {
 protected:
  [[nodiscard]] static const Program& program() { return *GetParam(); }
  [[nodiscard]] Words with(const Words& flags) const { return command(program(), flags); }

  /// Waits until a self-launched demo is streaming, and returns its ranks' process ids.
  static std::vector<pid_t> await_streams(Demo& demo) {
    demo.await(program().received(1));
    demo.await(program().received(2));
    return {demo.pid_of(0), demo.pid_of(1), demo.pid_of(2)};
  }

  static void freeze(pid_t pid) {
    ::kill(pid, SIGSTOP);
    until([pid] { return state_of(pid) == 'T'; });
  }
};

TEST_P(EitherDemo, RunsWithItsDefaults) {
  if (!program().names_worlds && !has_gloo()) GTEST_SKIP() << "this build has no Gloo";
  const int size = program().names_worlds ? 3 : 2;
  Demo demo(program().on(port()));
  for (int sender = 1; sender < size; ++sender) {
    demo.await(program().received(sender), demo.await(program().sending(sender)));
    demo.await(program().sent(sender));
  }
  demo.pid_of(size - 1);
  EXPECT_EQ(demo.count_text("PID for rank"), static_cast<std::size_t>(size));
}

TEST_P(EitherDemo, FlatOutPrintsOnlyWholeLinesAndServesEverySender) {
  Demo demo(with({"--interval", "0", "--bytes", "4KiB"}), tools::Capture::output);
  std::set<std::string> allowed;
  for (const int sender : {1, 2}) {
    demo.await(program().received(sender), 0, 500);
    allowed.insert({program().sending(sender), program().sent(sender), program().received(sender)});
  }
  for (const std::string& line : demo.lines()) {
    ASSERT_TRUE(allowed.contains(line) || line.starts_with("PID for rank ")) << line;
  }
}

TEST_P(EitherDemo, DurationEndsEveryRankInOrderAndIntervalPacesThem) {
  const Clock::time_point start = Clock::now();
  Demo demo(with({"--duration", "0.5", "--interval", "0.2", "--no-multihost",
                  "--nccl_async_error_handle_cleanup", "--no-nccl_async_error_handle_cleanup"}));
  EXPECT_EQ(demo.await_exit().code, 0);
  const Clock::duration elapsed = Clock::now() - start;
  EXPECT_GE(elapsed, 500ms);
  EXPECT_LE(demo.count(program().sending(1)), static_cast<std::size_t>(elapsed / 200ms) + 1);
  EXPECT_EQ(demo.count_text("PID for rank"), 3U);
  EXPECT_EQ(demo.count_text("aborted"), 0U);
}

TEST_P(EitherDemo, ASenderThatLeavesIsNoLoss) {
  Demo leader(with(as_rank(0)));
  Demo staying(with(as_rank(2)));
  leader.await(program().received(2));
  Demo leaving(with(as_rank(1) + Words{"--duration", seconds(short_timeout / 2)}));
  EXPECT_EQ(leaving.await_exit().code, 0);
  leader.await(program().received(2), leader.await(program().left(1, 1)));
  EXPECT_EQ(leader.count(program().received(1)), leaving.count(program().sent(1)));
  EXPECT_EQ(leader.count_text("aborted"), 0U);
}

TEST_P(EitherDemo, AKilledRankLeavesTheOthersRunningAndCanBeRestartedByHand) {
  Demo demo(with({}));
  const std::vector<pid_t> pids = await_streams(demo);

  ::kill(pids[1], SIGTERM);
  EXPECT_TRUE(has(demo.await_text("Rank 1 was killed"), "--multihost --rank 1"));
  const Demo::Mark lost = demo.await(program().aborted(1, 1));
  Demo sender(with(as_rank(1)));
  demo.await(program().received(1), demo.await(program().reconnected(1, 1), lost));
  EXPECT_EQ(demo.count(program().aborted(1, 1)), 1U);

  ::kill(pids[0], SIGKILL);
  demo.await_text("Rank 0 was killed");
  Demo leader(with(as_rank(0)));
  leader.await(program().received(1));
  leader.await(program().received(2));
}

TEST_P(EitherDemo, AbsentSendersNeitherStarveTheOtherNorMakeTheLeaderSpin) {
  const Words flags{"--worldsize", "4", "--interval", "0.05"};
  Demo leader(with(as_rank(0) + flags));
  Demo killed(with(as_rank(2) + flags));
  Demo healthy(with(as_rank(3) + flags));  // Rank 1 never comes.
  leader.await(program().received(2));
  killed.process().kill();
  const Demo::Mark lost =
      leader.await(program().received(3), leader.await(program().aborted(2, 2)));

  const Clock::time_point start = Clock::now();
  const Duration leader_before = cpu_time_of(leader.process().pid());
  const Duration sender_before = cpu_time_of(healthy.process().pid());
  leader.await(program().received(3), std::max(lost, leader.mark()), 12);
  const Duration allowed = (Clock::now() - start) / 5;
  EXPECT_LT(cpu_time_of(leader.process().pid()) - leader_before, allowed);
  EXPECT_LT(cpu_time_of(healthy.process().pid()) - sender_before, allowed);
  leader.await_text("Rank 0 is waiting");
  EXPECT_EQ(leader.count_text("aborted"), 1U);
}

TEST_P(EitherDemo, InterruptsLeaveNoProcessBehindEvenAFrozenOne) {
  for (const int signal : {SIGINT, SIGTERM, SIGKILL}) {
    SCOPED_TRACE(signal);
    Demo demo(with({}));
    const std::vector<pid_t> pids = await_streams(demo);
    freeze(pids[1]);
    if (signal == SIGINT) {
      demo.process().signal_group(signal);  // As a terminal does for Ctrl-C.
    } else {
      demo.process().signal(signal);
    }
    EXPECT_EQ(demo.await_exit().signal, signal);
    for (const pid_t pid : pids) {
      // A launcher that is killed outright cannot reap its ranks.
      until([&] { return state_of(pid) == 0 || (signal == SIGKILL && state_of(pid) == 'Z'); });
    }
  }
}

TEST_P(EitherDemo, DurationAlsoEndsAFrozenRank) {
  Demo demo(with({"--duration", "0.5"}));
  ::kill(demo.pid_of(1), SIGSTOP);
  EXPECT_EQ(demo.await_exit().code, 0);
}

TEST_P(EitherDemo, EndsWhenItsOutputIsClosed) {
  tools::Child demo({.argv = with({})});
  std::vector<pid_t> pids;
  while (pids.size() < 3) {
    const std::string line = demo.read_line(patience).value_or("");
    ASSERT_FALSE(line.empty());
    if (line.starts_with("PID")) pids.push_back(std::stoi(line.substr(line.rfind(' '))));
  }
  demo.close_output();
  EXPECT_EQ(demo.wait_for(patience), tools::ExitStatus{.signal = SIGPIPE});
  for (const pid_t pid : pids) EXPECT_EQ(state_of(pid), 0);
}

TEST_P(EitherDemo, TakesHostNamesAndIpv6Addresses) {
  Words hosts{"localhost"};
  if (has_ipv6()) hosts = hosts + Words{"::1", "[::1]"};
  for (const std::string& host : hosts) {
    Demo demo(with({"--addr", host}));
    await_streams(demo);
    demo.process().signal(SIGTERM);
    EXPECT_EQ(demo.await_exit().signal, SIGTERM);
  }
}

TEST_P(EitherDemo, RefusesFlagsThatMakeNoSense) {
  const std::vector<std::pair<Words, std::string>> cases{
      {{"--rank", "1"}, "needs --multihost"},
      {{"--multihost"}, "needs --rank"},
      {as_rank(3), "out of range"},
      {as_rank(-1), "out of range"},
      {{"--worldsize", "1"}, "--worldsize"},
      {{"--worldsize", "two"}, "--worldsize"},
      {{"--port", "65536"}, "--port"},
      {{"--addr", ""}, "--addr"},
      {{"--addr", "127.0.0.1:80"}, "--port"},
      {{"--backend", "mpi"}, "gloo"},
      {{"--interval", "-1"}, "--interval"},
      {{"--interval", "nan"}, "--interval"},
      {{"--duration", "1e300"}, "--duration"},
      {{"--timeout", "0"}, "--timeout"},
      {{"--bytes", "0"}, "--bytes"},
      {{"--bytes", "-4"}, "--bytes"},
      {{"--bytes", "99999999999999999999"}, "--bytes"},
      {{"--colour"}, "--colour"}};
  for (const auto& [flags, text] : cases) expect_refusal(with(flags), 2, text);
}

TEST_P(EitherDemo, RefusesAMalformedAddress) {
  expect_refusal(with({"--addr", "[::1"}), 1, "[::1");
  expect_refusal(with(as_rank(1) + Words{"--addr", "[::1"}), 1, "[::1");
}

TEST_P(EitherDemo, EveryRankAsksForATokenIfOthersMayBeOnOtherMachines) {
  // It reaches the loopback interface, but the demo cannot tell that from its text.
  const Words far{"--addr", "::ffff:127.0.0.1"};
  for (const int rank : {0, 1}) expect_refusal(with(as_rank(rank) + far), 1, "MANYWORLD_TOKEN");

  Demo all_here(with(far));
  await_streams(all_here);
}

TEST_P(EitherDemo, MisfitsAreRefusedWithoutHarmToTheRunningDemo) {
  Demo demo(with({}));
  await_streams(demo);

  expect_refusal(with({}), 1, "in use");
  expect_refusal(with(as_rank(0)), 1, "in use");
  expect_refusal(with(as_rank(1) + Words{"--backend", "tcp"}), 1, "backend");
  if (!program().names_worlds) {
    expect_refusal(with(as_rank(1) + Words{"--worldsize", "4"}), 1, "size");
  }
  for (const int sender : {1, 2}) demo.await(program().received(sender), demo.mark(), 3);
  EXPECT_EQ(demo.count_text("aborted"), 0U);
}

TEST_P(EitherDemo, WaitsWithAReasonForTheLeaderAndForATakenRank) {
  Demo first(with(as_rank(1)));
  EXPECT_TRUE(has(first.await_text("Rank 1 is waiting"), "refused"));
  Demo leader(with(as_rank(0)));
  first.await(program().sent(1));

  Demo second(with(as_rank(1)));
  second.await_text("taken");
  EXPECT_EQ(second.count(program().sending(1)), 0U);
  first.process().kill();
  second.await(program().sent(1));
}

INSTANTIATE_TEST_SUITE_P(Each, EitherDemo, ::testing::Values(&single_world(), &multi_world()),
                         [](const auto& each) { return each.param->name; });

TEST_F(DemoTest, WorldinfoRunsAProcessInJustThoseWorlds) {
  const Program& program = multi_world();
  Demo leader(command(program, {"--worldinfo", "2,0", "--worldinfo", "7,0"}));
  Demo sender(command(program, {"--worldinfo", "7,1", "--worldinfo", "2,1", "--multihost"}));
  Demo stranger(command(program, {"--worldinfo", "1,1"}));
  leader.await(program.received(2));
  leader.await(program.received(7));
  stranger.await_text("Rank 1 is waiting in world1");
  EXPECT_EQ(leader.count_text("PID") + leader.count(program.received(1)), 0U);

  sender.process().kill();
  leader.await(program.aborted(2, 2));
  leader.await(program.aborted(7, 7));
}

TEST_F(DemoTest, RefusesWorldinfoAndChaosThatMakeNoSense) {
  const std::vector<std::pair<Words, std::string>> cases{
      {{"--worldinfo", "1"}, "INDEX,RANK"},
      {{"--worldinfo", "a,b"}, "INDEX,RANK"},
      {{"--worldinfo", "1,2"}, "out of range"},
      {{"--worldinfo", "1,0", "--worldinfo", "1,1"}, "twice"},
      {Words{"--worldinfo", "1,0"} + as_rank(0), "--rank"},
      {Words{"--chaos"} + as_rank(0), "--chaos"},
      {{"--faults", "3"}, "needs --chaos"},
      {{"--chaos", "--faults", "0"}, "--faults"},
      {{"--chaos", "--seed", "1"}, "needs --faults"},
      {{"--chaos", "--worldsize", "2"}, "--worldsize"}};
  for (const auto& [flags, text] : cases) expect_refusal(command(multi_world(), flags), 2, text);
}

TEST_F(DemoTest, BytesAndBackendReachTheWire) {
  for (const std::string& name : backends()) {
    SCOPED_TRACE(name);
    const Backend backend = parse_backend(name);
    WorldManager manager({.log_level = LogLevel::error});
    const World world = manager.join({.name = "world2",
                                      .size = 2,
                                      .address = port().address(),
                                      .backend = backend,
                                      .timeout = long_timeout});
    Demo sender(command(multi_world(), as_rank(2) + Words{"--backend", name, "--bytes", "10"}));

    const Message message = finish(world.recv(1));
    ASSERT_EQ(message.tensors.size(), 1U);
    EXPECT_EQ(to_string(message.tensors[0]), "tensor([2., 2., 2.])");
    sender.await_text("rounded up to 12");
    const std::map<Backend, Route> routes{
        {Backend::automatic, Route::shm}, {Backend::tcp, Route::tcp}, {Backend::gloo, Route::gloo}};
    const std::map<Route, RouteBytes> bytes = world.status().peers.at(0).counters.bytes;
    ASSERT_EQ(bytes.size(), 1U);
    EXPECT_EQ(bytes.begin()->first, routes.at(backend));
  }
}

}  // namespace
}  // namespace manyworld::test
