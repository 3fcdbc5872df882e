// Long runs, and the limit on descriptors.
#include <fcntl.h>
#include <unistd.h>

#include "chaos/suite.hpp"
#include "support/usage.hpp"

namespace manyworld::test {
namespace {

struct Usage {
  std::size_t descriptors = open_descriptors().size();
  std::size_t shared_mappings = mapping_count("memfd:");
  std::size_t mappings = mapping_count();
  std::size_t heap = heap_bytes();
  std::size_t resident = resident_bytes();
};

TEST_P(Chaos, RoundsOfJoinTransferAndKillOrLeaveLeakNothing) {
  const bool slow = sanitized || GetParam().payload != GetParam().link;
  const int rounds = slow ? 100 : 1000;
  const DescriptorLimit limit(256);
  const WorldOptions shared = options();
  // Not a TestManager, whose record of events would keep every session's handle.
  WorldManager manager({.log_level = LogLevel::error});
  const std::size_t idle_threads = thread_count();
  World host = manager.join(shared);
  DrivenProcess member;

  const auto play = [&](int round) {
    member.join(shared, 1);
    await_peer(host, 1);
    member.post(0, round, round % 3 == 0 ? small : 200 * kib);
    ASSERT_EQ(number_in(manager.recv_any()), round);
    if (round % 2 == 0) {
      member = DrivenProcess();
    } else {
      member.run("leave");
    }
    ASSERT_TRUE(
        is(failure(manager.recv_any()), round % 2 == 0 ? Errc::peer_lost : Errc::peer_left));
    // The host's world ends too, now and then, and always before the usage is compared.
    if (round % 10 == 9) {
      finish(host.leave());
      host = manager.join(shared);
    }
  };
  constexpr int warm_up = 20;
  for (int round = 0; round < warm_up; ++round) ASSERT_NO_FATAL_FAILURE(play(round));
  until([&] { return thread_count() <= idle_threads; });
  const Usage before;
  for (int round = warm_up; round < rounds; ++round) ASSERT_NO_FATAL_FAILURE(play(round));
  until([&] { return thread_count() <= idle_threads; });
  const Usage after;

  EXPECT_EQ(after.descriptors, before.descriptors);
  EXPECT_EQ(after.shared_mappings, before.shared_mappings);
  if (!sanitized) {  // Sanitizers hold on to freed memory, and find leaks themselves.
    // The C library caches a few stacks and arenas.
    EXPECT_LE(after.mappings, before.mappings + 32);
    EXPECT_LE(after.heap, before.heap + 64 * kib);
    EXPECT_LE(after.resident, before.resident + 16 * mib);
  }
}

TEST_P(Chaos, AWorldThatOutlivesManySessionsKeepsNothingOfThem) {
  const WorldOptions shared = options();
  WorldManager leader({.log_level = LogLevel::error});
  WorldManager worker({.log_level = LogLevel::error});
  const std::size_t idle_threads = thread_count();
  const World host = leader.join(shared);
  WorldOptions as_member = shared;
  as_member.rank = 1;

  // No operation reads the losses, so they must merge into one and not pile up.
  const auto usage_after = [&](int sessions) {
    for (int i = 0; i < sessions; ++i) {
      const World member = worker.join(as_member);
      const Peer peer = await_peer(host, 1);
      Work<void> send = member.send(numbered(i), 0);
      EXPECT_EQ(number_in(peer.recv()), i);
      finish(send);
      finish(member.leave());
      await_end(peer);
    }
    until([&] { return thread_count() <= idle_threads && mapping_count("memfd:") == 0; });
    return Usage();
  };
  // The first round fills malloc's caches, which count as memory in use.
  const int sessions = GetParam().payload == GetParam().link ? 300 : 30;
  const Usage before = usage_after(sessions);
  const Usage after = usage_after(sessions);
  EXPECT_LE(after.descriptors, before.descriptors);
  EXPECT_LE(after.heap, before.heap + 32 * kib);
}

/// Takes every free descriptor.
std::vector<Socket> hoard() {
  std::vector<Socket> taken;
  while (Socket copy{::fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0)}) taken.push_back(std::move(copy));
  return taken;
}

TEST_P(Chaos, AtTheLimitOfDescriptorsErrorsAreTypedAndNothingSpins) {
  TestManager& leader = start();
  const auto [healthy_host, healthy_member] = form_pair(leader, options(2, "healthy"));
  talk(healthy_host, healthy_member);
  const WorldOptions hosted = options(2, "hosted");
  const WorldOptions dialled = options(2, "dialled");
  const WorldOptions refused = options(2, "refused");
  const World host = leader.join(hosted, 0);
  DrivenProcess remote_host(dialled, 0);
  DrivenProcess newcomer;

  const DescriptorLimit limit(256);
  std::vector<Socket> taken = hoard();
  EXPECT_TRUE(is(thrown_by([&] { leader.join(refused, 0); }), Errc::resource_exhausted));
  EXPECT_TRUE(is(thrown_by([] { const WorldManager another; }), Errc::resource_exhausted));
  const World member = leader.join(dialled, 1);
  newcomer.join(hosted, 1);
  await_reason(member, "open files");
  EXPECT_LT(cpu_share_over(300ms), 0.5);
  talk(healthy_host, healthy_member);

  taken.clear();
  talk(host, newcomer, 1);
  talk(member, remote_host, 0);
  EXPECT_LE(leader.warnings(), 10U);
}

using DescriptorShortage = WorldTest;

TEST_F(DescriptorShortage, AtAnyStepOfAJoinIsSurvived) {
  const DescriptorLimit limit(256);
  for (const RouteCase& each : every_route()) {
    for (const int rank : {0, 1}) {
      TestManager local;
      DrivenProcess remote;
      for (std::size_t spare = 1; spare <= 7; ++spare) {
        SCOPED_TRACE(each.name + ", rank " + std::to_string(rank) + ", " + std::to_string(spare));
        const WorldOptions shared = options_on(each, 2, std::to_string(spare));
        const World world = local.join(shared, rank);
        std::vector<Socket> taken = hoard();
        taken.resize(taken.size() - spare);
        remote.join(shared, 1 - rank);
        (void)world.wait_ready().wait_for(moment);
        taken.clear();

        // A session that could not be completed is lost, and the pair tries again.
        remote.wait_ready();
        await_peer(world, 1 - rank);
        EXPECT_FALSE(world.status().closed);
        finish(world.leave());
        remote.run("leave");
      }
    }
  }
}

}  // namespace
}  // namespace manyworld::test
