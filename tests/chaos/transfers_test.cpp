// Kills and freezes in the middle of a large transfer.
#include <sys/mman.h>

#include <thread>

#include "chaos/suite.hpp"

namespace manyworld::test {
namespace {

constexpr std::size_t huge = 256 * mib;

/// Zeroes a `mapped` buffer with fresh pages. TSan cannot see how Gloo's last write is ordered
/// before a memset, and would spend hours on suppressing one race for each word.
void wipe(const Tensor& buffer) {
  ASSERT_NE(::mmap(buffer.data(), buffer.nbytes(), PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
            MAP_FAILED);
  ::madvise(buffer.data(), buffer.nbytes(), MADV_HUGEPAGE);
}

/// Runs a frozen sender in short steps until some of its payload has arrived, and leaves it frozen.
/// Fails if more than half has, since then the rest might be in the kernel's buffers already.
bool step_part_way(DrivenProcess& sender, const std::function<int()>& arrived_per_mille) {
  int arrived = 0;
  until([&] {
    sender.thaw();
    std::this_thread::sleep_for(500us);
    sender.freeze();
    arrived = arrived_per_mille();
    return arrived > 0;
  });
  return arrived < 500;
}

/// If the test is descheduled, a transfer can slip through whole. Then it tries another.
constexpr int attempts = 10;

/// Returns a receive into `buffer` whose sender, rank 1, is frozen part-way through.
Work<Message> stall_receive(const World& host, DrivenProcess& sender, const Tensor& buffer) {
  for (int attempt = 0; attempt < attempts; ++attempt) {
    sender.post(0, 1, buffer.nbytes());
    await_queued(host, 1, 1);
    sender.freeze();
    Work<Message> receive = host.recv_into(buffer, 1);
    if (step_part_way(sender, [&] { return written_per_mille(buffer); })) return receive;
    sender.thaw();
    finish(receive);
    wipe(buffer);
  }
  give_up("no transfer could be caught part-way");
}

/// Leaves `sender`, rank 0, frozen part-way through a transfer to `receiver`, rank 1.
void stall_send(DrivenProcess& sender, DrivenProcess& receiver) {
  for (int attempt = 0; attempt < attempts; ++attempt) {
    sender.post(1, 1, huge);
    sender.freeze();
    receiver.post_receive(0, huge);
    if (step_part_way(sender, [&] { return receiver.run("arrived"); })) return;
    sender.thaw();
    sender.run("finish");
  }
  give_up("no transfer could be caught part-way");
}

TEST_P(Chaos, ASenderKilledPartWayFailsTheReceiveAndPausesNoOtherWorld) {
  TestManager& leader = start();
  const auto [healthy_host, healthy_member] = form_pair(leader, options(2, "healthy"));
  const WorldOptions shared = options();
  const World host = leader.join(shared, 0);
  DrivenProcess sender = start_process(shared, 1, host);
  const Tensor buffer = mapped(huge);
  Work<Message> receive = stall_receive(host, sender, buffer);

  talk(healthy_host, healthy_member);
  receive.cancel();
  EXPECT_FALSE(receive.wait_for(moment)) << "after the match, only the real result may end it";
  sender.kill();
  EXPECT_TRUE(is(failure(receive), Errc::peer_lost, host, 1));
  wipe(buffer);

  talk(healthy_host, healthy_member);
  DrivenProcess replacement = start_process(shared, 1, host);
  talk(host, replacement, 1);
  EXPECT_TRUE(all_bytes_are(buffer, 0));
}

TEST_P(Chaos, ASenderFrozenPartWayCannotWriteToTheBufferWhenItWakes) {
  const WorldOptions shared = short_timeout_options();
  const World host = join(shared, 0);
  DrivenProcess sender = start_process(shared, 1, host);
  const Peer peer = host.peer(1);
  const Tensor buffer = mapped(huge);
  Work<Message> receive = stall_receive(host, sender, buffer);
  EXPECT_TRUE(is(failure(receive), Errc::peer_lost, host, 1));
  wipe(buffer);

  sender.thaw();
  EXPECT_TRUE(is(sender.ask("finish").error(), Errc::peer_lost));
  await_peer(host, 1, peer);
  sender.wait_ready();
  talk(host, sender, 1);
  EXPECT_TRUE(all_bytes_are(buffer, 0));
}

TEST_P(Chaos, AStalledTransferHasATimeoutOfItsOwn) {
  WorldOptions shared = options();
  shared.transfer_timeout = short_timeout;
  const World host = join(shared, 0);
  DrivenProcess sender = start_process(shared, 1, host);
  Work<Message> receive = stall_receive(host, sender, mapped(huge / 2));
  const Error error = failure(receive);
  EXPECT_TRUE(is(error, Errc::peer_lost, host, 1));
  EXPECT_TRUE(contains(error.cause, "transfer"));
}

TEST_P(Chaos, LeavingCutsAStalledTransferOffAndReleasesItsBuffer) {
  const WorldOptions shared = options();
  const World host = join(shared, 0);
  DrivenProcess sender = start_process(shared, 1, host);
  const Tensor buffer = mapped(huge / 2);
  Work<Message> receive = stall_receive(host, sender, buffer);
  EXPECT_TRUE(is(failure(host.leave({.timeout = moment})), Errc::timeout));
  EXPECT_TRUE(receive.done());
  EXPECT_TRUE(is(failure(receive), Errc::closed));
  wipe(buffer);

  sender.thaw();
  EXPECT_FALSE(sender.ask("finish"));
  EXPECT_TRUE(all_bytes_are(buffer, 0));
}

TEST_P(Chaos, AReceiverKilledPartWayFailsTheSendWithoutASignal) {
  const WorldOptions shared = options();
  DrivenProcess sender(shared, 0);
  DrivenProcess receiver(shared, 1);
  sender.wait_ready();
  stall_send(sender, receiver);
  receiver.kill();
  sender.thaw();
  EXPECT_TRUE(is(sender.ask("finish").error(), Errc::peer_lost));

  const World replacement = join(shared, 1);
  sender.wait_ready();
  talk(replacement, sender, 0);
  EXPECT_TRUE(sender.exit().success());
}

TEST_P(Chaos, AReceiverFrozenPartWayFailsTheSend) {
  const WorldOptions shared = short_timeout_options();
  DrivenProcess sender(shared, 0);
  DrivenProcess receiver(shared, 1);
  sender.wait_ready();
  stall_send(sender, receiver);
  receiver.freeze();
  sender.thaw();
  EXPECT_TRUE(is(sender.ask("finish").error(), Errc::peer_lost));
  EXPECT_TRUE(sender.exit().success());
}

TEST_P(Chaos, RecvAnyDoesNotBindToAnOfferWhoseSenderFroze) {
  TestManager& leader = start();
  const World healthy = form_pair(leader, options(2, "healthy")).second;
  const WorldOptions shared = options();
  const World host = leader.join(shared, 0);
  DrivenProcess sender = start_process(shared, 1, host);
  sender.post(0, 100, large);
  await_queued(host, 1, 1);
  sender.freeze();

  for (int i = 0; i < 4; ++i) {
    Work<Message> any = leader.manager().recv_any();
    finish(healthy.send(numbered(i, i % 2 == 0 ? small : large), 0));
    EXPECT_EQ(number_in(any), i);
  }
  sender.thaw();
  EXPECT_EQ(number_in(leader.manager().recv_any()), 100);
}

TEST_P(Chaos, AKillAtAnyMomentOfAStreamLeavesAPrefixAndThenTheLoss) {
  const WorldOptions shared = inline_options();
  const World host = join(shared, 0);
  for (int life = 0; life < 8; ++life) {
    DrivenProcess sender = start_process(shared, 1, host);
    constexpr int count = 24;
    for (int i = 0; i < count; ++i) sender.post(0, i, i % 3 == 1 ? large / 2 : small);
    std::vector<Work<Message>> receives(count + 1);
    for (Work<Message>& receive : receives) receive = host.recv(1);
    ASSERT_TRUE(receives.at(static_cast<std::size_t>(life)).wait_for(patience));
    sender.kill();

    int arrived = 0;
    bool lost = false;
    for (Work<Message>& receive : receives) {
      const Result<Message> result = outcome(receive);
      if (result) {
        ASSERT_FALSE(lost) << "a message came after a gap";
        ASSERT_EQ(number_in(*result), arrived++);
      } else {
        ASSERT_TRUE(is(result.error(), Errc::peer_lost, host, 1));
        lost = true;
      }
    }
    EXPECT_GT(arrived, life);
  }
}

}  // namespace
}  // namespace manyworld::test
