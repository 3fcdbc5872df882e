// How the library behaves in its process: exits, forks, signals, descriptors, output and the
// environment.
#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <filesystem>

#include "chaos/suite.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

using Clock = std::chrono::steady_clock;

TEST_P(Chaos, AFinishedSendArrivesHoweverTheSenderThenExits) {
  const WorldOptions shared = options();
  const World host = join(shared, 0);
  for (const std::string way : {"", "exit", "_exit"}) {
    for (const std::size_t bytes : {small, large}) {
      SCOPED_TRACE(std::to_string(bytes) + " bytes, then " + (way.empty() ? "return" : way));
      DrivenProcess sender = start_process(shared, 1, host);
      Work<Message> receive = host.recv(1);
      // A socket that is closed with unread data resets the connection.
      Work<void> unread = host.send(numbered(-1, 32 * kib), 1);
      sender.send(0, 1, bytes);
      EXPECT_EQ(to_string(sender.exit(way)), to_string(tools::ExitStatus{.code = 0}));
      EXPECT_EQ(number_in(receive), 1);
      EXPECT_TRUE(is(failure(host.recv(1)), way.empty() ? Errc::peer_left : Errc::peer_lost));
      (void)outcome(unread);
    }
  }
}

TEST_P(Chaos, ReturningFromMainDeliversTheSendsThatWereDropped) {
  const WorldOptions shared = options();
  const World host = join(shared, 0);
  DrivenProcess sender = start_process(shared, 1, host);
  std::vector<Work<Message>> receives(6);
  for (Work<Message>& receive : receives) receive = host.recv(1);
  for (int i = 0; i < 6; ++i) sender.post(0, i, i % 2 == 0 ? small : 8 * mib);
  EXPECT_TRUE(sender.exit().success());
  int expected = 0;
  for (Work<Message>& receive : receives) EXPECT_EQ(number_in(receive), expected++);
}

using Exiting = WorldTest;

TEST_F(Exiting, WhileThePeerIsFrozenSucceedsAfterTheTransferTimeout) {
  // It takes the whole timeout, so all routes share the wait.
  DrivenProcess frozen;
  DrivenProcess leaver;
  for (const RouteCase& each : every_route()) {
    WorldOptions shared = options_on(each, 2, each.name);
    frozen.join(shared, 0);
    shared.transfer_timeout = short_timeout;
    leaver.join(shared, 1);
    leaver.post(0, 1, large);
    EXPECT_EQ(frozen.receive(1), 1);
    leaver.post(0, 2, large);
  }
  frozen.freeze();
  EXPECT_TRUE(leaver.exit().success());
}

/// Runs `body` in a forked child, which then calls `exit`. Returns whether all went well there.
bool succeeds_in_child(const std::function<void()>& body) {
  std::fflush(nullptr);
  const pid_t child = ::fork();
  if (child == 0) {
    ::alarm(static_cast<unsigned>(2 * patience / 1s));
    EXPECT_NO_THROW(body());
    std::exit(::testing::Test::HasFailure() ? 1 : 0);
  }
  int status = -1;
  return child > 0 && ::waitpid(child, &status, 0) == child && status == 0;
}

/// What a descriptor refers to, such as "socket:[1234]". Empty if it has been closed meanwhile.
std::string target_of(int descriptor) {
  std::error_code closed;
  return std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(descriptor), closed);
}

std::size_t descriptors_of(std::string_view kind) {
  return static_cast<std::size_t>(std::ranges::count_if(open_descriptors(), [&](int descriptor) {
    return static_cast<bool>(contains(target_of(descriptor), kind));
  }));
}

/// Gloo opens its own descriptors, which stay open in a forked child.
bool has_foreign_descriptors(const RouteCase& route) { return route.payload == Route::gloo; }

constexpr const char* no_fork = "sanitizers do not support a fork of a threaded process";

TEST_P(Chaos, AForkedChildGetsTypedErrorsAndItsExitDoesNotHarmTheParent) {
  if (sanitized) GTEST_SKIP() << no_fork;
  const WorldOptions shared = options();
  const std::size_t sockets = descriptors_of("socket:");
  auto manager = std::make_unique<WorldManager>();
  const World host = manager->join(shared);
  const World member = join(shared, 1);
  talk(host, member);
  const Peer peer = host.peer(1);
  Work<Message> pending = host.recv(1);
  Work<void> offered = host.send(numbered(2, large), 1);

  EXPECT_TRUE(succeeds_in_child([&] {
    if (!has_foreign_descriptors(route())) {
      EXPECT_EQ(descriptors_of("socket:"), sockets);
    }
    EXPECT_EQ(descriptors_of("memfd:"), 0U);
    EXPECT_TRUE(is(failure(host.send(numbered(-1), 1)), Errc::forked));
    EXPECT_TRUE(is(failure(host.recv(1)), Errc::forked));
    EXPECT_TRUE(is(failure(peer.send(numbered(-1))), Errc::forked));
    EXPECT_TRUE(is(failure(host.wait_ready()), Errc::forked));
    EXPECT_TRUE(is(failure(manager->recv_any()), Errc::forked));
    EXPECT_TRUE(is(failure(pending), Errc::forked));
    EXPECT_TRUE(is(host.evict(1).error(), Errc::forked));
    EXPECT_TRUE(is(failure(host.leave()), Errc::forked));
    EXPECT_TRUE(is(thrown_by([&] { manager->join({.name = "new", .size = 1}); }), Errc::forked));
    offered.cancel();
    offered = {};
    manager.reset();
  }));

  finish(member.send(numbered(1), 0));
  EXPECT_EQ(number_in(pending), 1);
  EXPECT_EQ(number_in(member.recv(0)), 2);
  finish(offered);
  EXPECT_TRUE(peer.connected());
}

TEST_P(Chaos, ANewManagerWorksInAForkedChild) {
  if (sanitized) GTEST_SKIP() << no_fork;
  const auto [host, member] = form_pair(options());
  talk(host, member);
  const WorldOptions with_child = options(2, "with the child");
  const World parent = owner(host).join(with_child, 0);
  Work<Message> receive = parent.recv(1);

  EXPECT_TRUE(succeeds_in_child([&] {
    TestManager fresh;
    finish(fresh.join(with_child, 1).send(numbered(1, large), 0));
  }));
  EXPECT_EQ(number_in(receive), 1);
  talk(host, member);
}

TEST_P(Chaos, AChildThatOutlivesItsKilledParentHoldsNeitherSessionNorPort) {
  if (sanitized) GTEST_SKIP() << no_fork;
  const WorldOptions shared = options();
  const World member = join(shared, 1);
  DrivenProcess parent = start_process(shared, 0, member);
  talk(member, parent, 0);
  const int child = parent.run("fork");
  talk(member, parent, 0);
  parent.kill();

  EXPECT_TRUE(is(failure(member.recv(0)), Errc::peer_lost, member, 0));
  const World successor = join(shared, 0);
  await_peer(member, 0);
  talk(successor, member);
  EXPECT_TRUE(std::filesystem::exists("/proc/" + std::to_string(child) + "/fd/0"));
}

std::vector<void (*)(int)> signal_handlers() {
  std::vector<void (*)(int)> handlers;
  for (int number = 1; number < 32; ++number) {
    struct sigaction action {};
    ::sigaction(number, nullptr, &action);
    handlers.push_back(action.sa_handler);
  }
  return handlers;
}

std::vector<int> blocked_signals() {
  sigset_t mask;
  ::pthread_sigmask(SIG_BLOCK, nullptr, &mask);
  std::vector<int> blocked;
  for (int number = 1; number < 32; ++number) {
    if (::sigismember(&mask, number) == 1) blocked.push_back(number);
  }
  return blocked;
}

std::vector<std::string> environment() {
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) variables.emplace_back(*entry);
  return variables;
}

TEST_P(Chaos, TheProcessKeepsItsSignalsEnvironmentAndStandardOutput) {
  const auto handlers = signal_handlers();
  const auto blocked = blocked_signals();
  const auto variables = environment();
  const WorldOptions shared = options();
  ::testing::internal::CaptureStdout();
  ::testing::internal::CaptureStderr();
  EXPECT_NO_THROW({
    WorldManager manager({.log_level = LogLevel::debug});
    const World host = manager.join(shared);
    DrivenProcess member = start_process(shared, 1, host);
    talk(host, member, 1);
    member.kill();
    // Writes to a connection that has just died are what raises SIGPIPE.
    until([&] { return !host.send(numbered(1, 32 * kib), 1).wait(); });
  });
  const std::string errors = ::testing::internal::GetCapturedStderr();
  EXPECT_EQ(::testing::internal::GetCapturedStdout(), "");
  EXPECT_TRUE(contains(errors, "rank 1 lost"));
  EXPECT_EQ(signal_handlers(), handlers);
  EXPECT_EQ(blocked_signals(), blocked);
  EXPECT_EQ(environment(), variables);
}

TEST_P(Chaos, DescriptorsAreCloseOnExecAndSharedMemoryHasNoName) {
  const std::vector<int> inherited = open_descriptors();
  const std::vector<World> ranks = form(options(3));
  talk(ranks[1], ranks[2]);
  for (const int descriptor : open_descriptors()) {
    if (std::ranges::count(inherited, descriptor) > 0) continue;
    EXPECT_NE(::fcntl(descriptor, F_GETFD) & FD_CLOEXEC, 0) << target_of(descriptor);
  }
  EXPECT_EQ(mapping_count("/dev/shm"), 0U);
}

using Environment = WorldTest;

TEST_F(Environment, GivesTheTimeoutUnlessTheOptionsDo) {
  const auto timeout_under = [](const std::optional<std::string>& text,
                                std::optional<Duration> option = {}) {
    const Variable variable("MANYWORLD_TIMEOUT", text);
    WorldManager manager;
    return manager.join({.name = "alone", .size = 1, .timeout = option}).status().timeout;
  };
  EXPECT_EQ(timeout_under(std::nullopt), 2s);
  EXPECT_EQ(timeout_under("7"), 7s);
  EXPECT_EQ(timeout_under("0.25"), 250ms);
  EXPECT_EQ(timeout_under("7", 3s), 3s);
  for (const char* bad : {"soon", "2 weeks", "-1", "0.001", "nan"}) {
    const Error error = thrown_by([&] { timeout_under(bad); });
    EXPECT_TRUE(is(error, Errc::invalid_argument)) << bad;
    EXPECT_TRUE(contains(error.message(), "MANYWORLD_TIMEOUT"));
  }
}

TEST_F(Environment, GivesTheLogLevelUnlessTheOptionsDo) {
  const auto logs_under = [](const std::optional<std::string>& text,
                             std::optional<LogLevel> option = {}) {
    const Variable variable("MANYWORLD_LOG", text);
    std::atomic<bool> logged = false;
    WorldManager manager(
        {.log = [&](LogLevel, std::string_view) { logged = true; }, .log_level = option});
    finish(manager.join({.name = "alone", .size = 1}).leave());
    (void)manager.close(patience);
    return logged.load();
  };
  EXPECT_FALSE(logs_under(std::nullopt));
  EXPECT_TRUE(logs_under("debug"));
  EXPECT_FALSE(logs_under("debug", LogLevel::off));
  EXPECT_TRUE(logs_under("off", LogLevel::debug));
}

/// Counts the lines of a process's memory map that mention Gloo.
std::size_t gloo_mappings(const DrivenProcess& process) {
  return mapping_count("libgloo", process.pid());
}

using Modules = WorldTest;

TEST_F(Modules, GlooIsLoadedOnlyWhenAWorldAsksForIt) {
  DrivenProcess process;
  for (const Backend backend : {Backend::automatic, Backend::tcp}) {
    WorldOptions shared = options(2, std::string(to_string(backend)));
    shared.backend = backend;
    process.join(shared, 1);
    talk(join(shared, 0), process, 1);
  }
  EXPECT_EQ(gloo_mappings(process), 0U);

  WorldOptions with_gloo = options();
  with_gloo.backend = Backend::gloo;
#if defined(MANYWORLD_TEST_GLOO)
  process.join(with_gloo, 1);
  talk(join(with_gloo, 0), process, 1);
  EXPECT_GT(gloo_mappings(process), 0U);
#else
  EXPECT_TRUE(is(thrown_by([&] { join(with_gloo, 0); }), Errc::unavailable));
#endif
}

}  // namespace
}  // namespace manyworld::test
