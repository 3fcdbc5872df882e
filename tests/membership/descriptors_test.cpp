// More members than descriptors: the program keeps its reserve, and nobody is locked out.
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <iomanip>

#include "support/driven_process.hpp"
#include "support/fixture.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

class DescriptorReserve : public WorldTest {
 protected:
  static constexpr std::size_t limit = 256;
  static constexpr std::size_t reserve = limit / 8;
  static constexpr std::size_t margin = 16;
  static constexpr int crowd_size = 150;

  [[nodiscard]] WorldOptions world(const std::string& name) const {
    WorldOptions named = shared;
    named.name = name;
    return named;
  }
  static std::size_t free_descriptors() { return limit - open_descriptors().size(); }
  static std::vector<Socket> open_some(std::size_t count) {
    std::vector<Socket> taken(count);
    for (Socket& each : taken) each = Socket(::fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0));
    return taken;
  }
  /// All of them must be in shared memory.
  int sessions() {
    int count = 0;
    for (const WorldStatus& each : local.manager().status().worlds) {
      const PeerStatus& peer = each.peers.at(0);
      EXPECT_TRUE(!peer.connected || peer.link == Route::shm) << peer.route_reason;
      count += peer.connected ? 1 : 0;
    }
    return count;
  }
  void await_full() {
    until([&] {
      const std::size_t left = free_descriptors();
      EXPECT_GE(left, reserve);
      return left <= reserve + margin + 4 && local.warnings("descriptor_reserve") != 0;
    });
  }
  /// Handshakes give descriptors back, so a host that has refused one newcomer may admit the next.
  /// Returns how many have joined by the time that one is refused.
  int join_until_refused() {
    for (int joined = 1; joined <= crowd_size; ++joined) {
      crowd.join(world("late/" + std::to_string(joined)), 1);
      if (crowd.run("is_refused", std::quoted("no descriptors to spare: its limit is 256")) != 0) {
        return joined;
      }
    }
    give_up("no newcomer was refused");
  }

  WorldOptions shared = options();
  // They start before the limit is lowered, and so do not inherit it.
  DrivenProcess crowd;
  DrivenProcess member;
  DrivenProcess restarted;
  DescriptorLimit lowered{limit};
  TestManager local;
  std::vector<Socket> programs_own = open_some(100);
};

TEST_F(DescriptorReserve, AHostRefusesNewcomersWithTheReasonUntilThereIsRoom) {
  local.manager().accept({"*", 2, shared.address, shared});
  for (int i = 0; i < crowd_size; ++i) crowd.join(world(std::to_string(i)), 1);
  await_full();
  EXPECT_LT(sessions(), crowd_size);
  const int late = join_until_refused();
  {
    // Even while the program uses most of its reserve.
    const std::vector<Socket> more = open_some(reserve - 4);
    EXPECT_TRUE(more.back());
    EXPECT_GT(member.run("fetch_status", shared.address), 0);
  }
  programs_own.clear();
  until([&] { return sessions() == crowd_size + late; });
  EXPECT_LE(local.warnings("descriptor_reserve"), 3U);
}

TEST_F(DescriptorReserve, ADialerWaitsWithTheReasonUntilThereIsRoom) {
  for (int i = 0; i < crowd_size; ++i) crowd.join(world(std::to_string(i)), 0);
  for (int i = 0; i < crowd_size; ++i) local.join(world(std::to_string(i)), 1);
  await_full();
  until([&] {
    return std::ranges::any_of(local.worlds(), [](const World& each) {
      return contains(each.status().reason, "this process has no descriptors to spare");
    });
  });
  programs_own.clear();
  until([&] { return sessions() == crowd_size; });
}

TEST_F(DescriptorReserve, MembersThatRestartGetTheirPlacesBack) {
  constexpr int count = 30;
  const auto join_all = [&](DrivenProcess& process) {
    for (int i = 0; i < count; ++i) {
      process.join(world("member/" + std::to_string(i)), 1);
      process.wait_ready();
    }
  };
  // Some are joined worlds, and the rest accepted ones that close when their member is lost.
  for (int i = 0; i < count / 2; ++i) local.join(world("member/" + std::to_string(i)), 0);
  local.manager().accept({"*", 2, shared.address, shared});
  join_all(member);
  for (int i = 0; i < crowd_size; ++i) crowd.join(world(std::to_string(i)), 1);
  await_full();

  member.kill();
  for (int i = 0; i < count; ++i) failure(local.manager().recv_any());
  local.await(EventKind::closed, count / 2);
  join_until_refused();
  join_all(restarted);
  EXPECT_GE(free_descriptors(), reserve);
}

TEST_F(DescriptorReserve, IdleConnectionsNeitherTakeItNorKeepMembersOut) {
  const World host = local.join(shared, 0);
  crowd.run("connect_idly", shared.address.substr(shared.address.find(':') + 1), crowd_size);
  member.join(shared, 1);
  until([&] {
    EXPECT_GE(free_descriptors(), reserve);
    return static_cast<bool>(host.peer(1));
  });
}

TEST_F(DescriptorReserve, CanBeChosenButMustLeaveSomething) {
  const Error error = thrown_by([] { const WorldManager manager({.descriptor_reserve = limit}); });
  EXPECT_TRUE(is(error, Errc::invalid_argument));
  EXPECT_TRUE(contains(error.cause, "descriptor_reserve"));

  WorldManager generous({.log_level = LogLevel::off, .descriptor_reserve = limit - 100});
  const World host = generous.join(shared);
  member.join(shared, 1);
  EXPECT_EQ(member.run("is_refused", std::quoted("156 are left to the program")), 1);
  programs_own.clear();
  finish(host.wait_ready());
}

}  // namespace
}  // namespace manyworld::test
