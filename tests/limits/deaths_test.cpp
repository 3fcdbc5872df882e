// A death on this machine is noticed although no socket closes and no watchdog fires.
#include <gtest/gtest.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <deque>
#include <filesystem>
#include <fstream>

#include "../unit/wire_peer.hpp"
#include "link/beacon.hpp"
#include "link/death_watcher.hpp"
#include "link/shared_memory.hpp"
#include "link/shm_link.hpp"
#include "link/tcp_link.hpp"
#include "process/child.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

struct Threads {
  std::size_t count = 0;
  /// How often they have gone to sleep.
  std::size_t sleeps = 0;
};

Threads threads_named(const std::string& name) {
  Threads found;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream status(task.path() / "status");
    std::string word;
    if (!(status >> word >> word) || word != name) continue;
    ++found.count;
    while (status >> word && word != "voluntary_ctxt_switches:") continue;
    if (status >> word) found.sleeps += std::stoul(word);
  }
  return found;
}

class Deaths : public testing::TestWithParam<Backend> {
 protected:
  /// Returns once every world watches the victim, whose sockets then outlive it.
  void start_victim(std::size_t count) {
    for (std::size_t i = worlds.size(); i < count; ++i) {
      WorldOptions options = options_for(std::to_string(i), 0, 2);
      options.backend = GetParam();
      if (i != 0) options.address = worlds[0].address();
      worlds.push_back(manager.join(options));
    }
    victim.emplace(
        tools::ChildOptions{.argv = {MANYWORLD_VICTIM, worlds[0].address(),
                                     std::string(to_string(GetParam())), std::to_string(count)}});
    for (const World& world : worlds) until([&] { return world.status().peers[0].death_watched; });
    tell("keep");
  }

  void tell(const std::string& command) {
    victim->write(command + "\n");
    ASSERT_EQ(victim->read_line(patience), "ok");
  }

  void expect_death(const World& world) {
    const Result<Message> result = outcome(world.recv(1));
    ASSERT_FALSE(result);
    EXPECT_EQ(result.error().code, Errc::peer_lost);
    EXPECT_NE(result.error().cause.find(death_reason), std::string::npos) << result.error().cause;
    EXPECT_FALSE(world.status().peers[0].death_watched);
  }

  WorldManager manager{{.log_level = LogLevel::off}};
  std::vector<World> worlds;
  std::optional<tools::Child> victim;
};

INSTANTIATE_TEST_SUITE_P(Links, Deaths, testing::Values(Backend::automatic, Backend::tcp),
                         [](const auto& each) { return std::string(to_string(each.param)); });

TEST_P(Deaths, AreSeenInEveryWorldByOneThreadThatThenEnds) {
  start_victim(40);
  until([] { return threads_named("mw-death-watch").count == 1; });
  victim->signal(SIGKILL);
  for (const World& world : worlds) expect_death(world);
  until(
      [] { return threads_named("mw-death-watch").count + threads_named("mw-beacon").count == 0; });
}

TEST_P(Deaths, FollowTheLastMessageAlsoForAReplacement) {
  constexpr int count = 1000;
  for (int round = 0; round < 3; ++round) {
    start_victim(1);
    victim->write("send " + std::to_string(count) + " die\n");
    for (int i = 0; i < count; ++i) {
      ASSERT_EQ(outcome(worlds[0].recv(1)).value().tensors[0].values<int>()[0], i);
    }
    expect_death(worlds[0]);
  }
}

TEST_P(Deaths, AreNotSeenInAFreezeOrWhenAnotherWorldIsLeft) {
  start_victim(2);
  tell("leave");
  EXPECT_EQ(outcome(worlds[0].recv(1)).error().code, Errc::peer_left);
  victim->freeze();
  EXPECT_EQ(outcome(worlds[1].recv(1, {.timeout = 30ms})).error().code, Errc::timeout);
  victim->signal(SIGKILL);
  expect_death(worlds[1]);
}

TEST_P(Deaths, EndALinkOnlyOnceItHasBeenReadDry) {
  ControlLoop loop([](const std::string& what) { ADD_FAILURE() << what; });
  std::array<int, 2> ends{};
  ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, ends.data()), 0);
  const Fd memory = make_shared_memory("test", shm_segment_bytes());
  const auto link_on = [&](std::size_t end) {
    Fd socket = Fd::open([&] { return ends.at(end); });
    return GetParam() == Backend::tcp ? make_tcp_link(std::move(socket))
                                      : make_shm_link(memory, std::move(socket), end == 0);
  };
  const std::unique_ptr<Link> dead = link_on(0);
  const std::unique_ptr<Link> link = link_on(1);
  link->start(loop, [] {});
  std::vector<std::byte> buffer(5000);
  std::size_t unread = 0;
  while (const std::size_t count = dead->write(std::array{ConstBytes(buffer)})) unread += count;

  link->on_peer_died();
  std::this_thread::sleep_for(20ms);  // A slow reader loses nothing.
  while (unread != 0) {
    ASSERT_EQ(link->end_reason(), std::nullopt);
    unread -= link->read(buffer);
  }
  until([&] { return link->end_reason() == death_reason; });
}

/// A beacon whose words the test writes, in place of the kernel.
class PlayedBeacon {
 public:
  PlayedBeacon() {
    seal(memory, size_seals | F_SEAL_FUTURE_WRITE);
    show(FUTEX_WAITERS | 1);
  }

  void show(std::uint32_t word) {
    for (BeaconPage::Futex& futex : page_->futexes) {
      futex.word = word;
      syscall(SYS_futex, &futex.word, FUTEX_WAKE, 1);
    }
  }
  void die() { show(FUTEX_WAITERS | FUTEX_OWNER_DIED); }

  const Fd memory = make_shared_memory("test", BeaconPage::bytes);

 private:
  std::unique_ptr<BeaconPage, UnmapBeacon> page_{
      static_cast<BeaconPage*>(map_shared(memory, BeaconPage::bytes, PROT_READ | PROT_WRITE))};
};

bool has_futex_waitv() { return syscall(449, nullptr, 0, 0, nullptr, 0) < 0 && errno == EINVAL; }

TEST(DeathWatchers, ShareFewThreadsThatSleepAndTellOnlyOfTheDead) {
  std::vector<PlayedBeacon> beacons(250);
  std::vector<std::atomic<int>> told(beacons.size());
  std::deque<DeathWatcher> watchers;
  for (std::size_t i = 0; i < 4 * beacons.size(); ++i) {
    watchers.emplace_back(beacons[i % 250].memory, [&count = told[i % 250]] { ++count; });
  }
  until([] { return threads_named("mw-death-watch").count == 2; });
  until([] {
    const std::size_t before = threads_named("mw-death-watch").sleeps;
    std::this_thread::sleep_for(100ms);
    return threads_named("mw-death-watch").sleeps == before || !has_futex_waitv();
  });

  watchers.pop_front();
  for (const std::size_t dead : {0, 126, 127, 249}) {
    beacons[dead].die();
    until([&] { return told[dead] == (dead == 0 ? 3 : 4); });
  }
  watchers.emplace_back(beacons[0].memory, [&] { ++told[0]; });
  until([&] { return told[0] == 4; });
  watchers.clear();
  EXPECT_EQ(std::count(told.begin(), told.end(), 0), 250 - 4);
  until([] { return threads_named("mw-death-watch").count == 0; });
}

TEST(DeathWatchers, AreNotKeptBusyByAPeerThatKeepsWakingThem) {
  PlayedBeacon restless;
  std::atomic<bool> told = false;
  const DeathWatcher watcher(restless.memory, [&] { told = true; });
  const TimePoint start = Clock::now();
  for (std::uint32_t i = 1; i <= 2000; ++i) restless.show(FUTEX_WAITERS | i);
  const std::size_t sleeps = threads_named("mw-death-watch").sleeps;
  EXPECT_LE(sleeps, 10 + 2 * static_cast<std::size_t>((Clock::now() - start) / 5ms));
  EXPECT_FALSE(told);
  restless.die();
  until([&] { return told.load(); });
}

TEST(DeathWatchers, WorkWithoutFutexWaitv) {
  PlayedBeacon beacon;
  std::atomic<bool> told = false;
  std::optional<DeathWatcher> watcher;
  // The filter holds for this thread and the one that it starts.
  std::thread([&] {
    std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
                                      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, 449, 0, 1),
                                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
                                      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
    const sock_fprog filter{rules.size(), rules.data()};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
    EXPECT_FALSE(has_futex_waitv());
    watcher.emplace(beacon.memory, [&] { told = true; });
  }).join();
  until([] { return threads_named("mw-death-watch").sleeps > 3; });
  beacon.die();
  until([&] { return told.load(); });
}

TEST(DeathWatchers, RefuseMemoryThatCouldBeTakenAway) {
  const Fd unsealed = make_shared_memory("test", BeaconPage::bytes);
  const Fd empty = make_shared_memory("test", 0);
  seal(empty, size_seals | F_SEAL_FUTURE_WRITE);
  EXPECT_THROW(DeathWatcher(unsealed, [] {}), Exception);
  EXPECT_THROW(DeathWatcher(empty, [] {}), Exception);
}

TEST(Beacons, CannotBeWrittenByAPeerAndAnnounceNothingWhenPutOut) {
  std::shared_ptr<const Beacon> beacon = Beacon::share();
  EXPECT_EQ(Beacon::share(), beacon);
  const Fd& memory = beacon->memory();
  EXPECT_THROW(map_shared(memory, BeaconPage::bytes, PROT_READ | PROT_WRITE), Exception);
  EXPECT_EQ(pwrite(memory.get(), "x", 1, 0), -1);
  EXPECT_EQ(ftruncate(memory.get(), 0), -1);

  std::atomic<bool> told = false;
  const DeathWatcher watcher(memory, [&] { told = true; });
  until([&] { return watcher.armed(); });
  beacon.reset();
  EXPECT_FALSE(watcher.armed());
  EXPECT_FALSE(told);
}

}  // namespace
}  // namespace manyworld::detail
