// On a link that bulk data fills, other messages get their turn and nobody healthy is lost.
#include <cstdlib>

#include "network/two_hosts.hpp"
#include "support/driven_process.hpp"

namespace manyworld::test {
namespace {

using BusyLink = TwoHosts;

TEST_F(BusyLink, AMessagePassesAHugeOneOfAnotherTagButNotOfItsOwn) {
  // The huge message would take a minute.
  connect({.round_trip = 2ms, .megabits_per_second = 10});
  const auto [receiver, sender] = form_pair(options());
  const Tensor arriving = mapped(64 * mib);
  const Tensor huge = mapped(64 * mib);
  const Work<Message> huge_receive = receiver.recv_into(arriving, 1, {.tag = 1});
  const Work<void> huge_send = sender.send(huge, 0, {.tag = 1});
  const std::uint64_t before = link().counts_from(1).delivered;
  until([&] { return link().counts_from(1).delivered > before + 50; });

  const Work<Message> same_tag = receiver.recv(1, {.tag = 1});
  const Work<void> same_tag_send = sender.send(numbered(2), 0, {.tag = 1});
  Work<void> other_tag_send = sender.send(numbered(3, 128 * kib), 0, {.tag = 2});
  EXPECT_EQ(number_in(receiver.recv(1, {.tag = 2})), 3);
  finish(other_tag_send);

  EXPECT_FALSE(huge_send.done());
  EXPECT_FALSE(huge_receive.done());
  EXPECT_FALSE(same_tag.done());
  cut_off();
}

TEST_F(BusyLink, MessagesThatTakeTurnsEndInTheOrderOfTheirTag) {
  connect({.round_trip = 2ms});
  const auto [receiver, sender] = form_pair(options());
  const std::array sizes{4 * mib, 128 * kib, small, mib, 64 * kib + 1};
  constexpr std::size_t tags = 2;
  std::vector<Work<Message>> receives;
  std::vector<Work<void>> sends;
  for (std::size_t i = 0; i < tags * sizes.size(); ++i) {
    receives.push_back(receiver.recv(1, {.tag = i % tags}));
    sends.push_back(
        sender.send(numbered(static_cast<int>(i), sizes.at(i / tags)), 0, {.tag = i % tags}));
  }

  until([&] {
    for (std::size_t i = tags; i < receives.size(); ++i) {
      if (receives[i].done() && !receives[i - tags].done()) give_up("a receive ended out of order");
    }
    return std::ranges::all_of(receives, [](const auto& receive) { return receive.done(); });
  });
  for (std::size_t i = 0; i < receives.size(); ++i) {
    EXPECT_EQ(number_in(receives[i]), static_cast<int>(i));
  }
  finish(sends);
}

TEST_F(BusyLink, ManyWorldsAreNotLostButAFrozenPeerIs) {
  const bool full = std::getenv("MANYWORLD_TEST_FULL") != nullptr;
  // In the full form the queue overflows, which silences single connections for seconds.
  connect({.round_trip = 20ms, .megabits_per_second = 10, .queue = full ? 100ms : 400ms});
  const auto watched = [full](std::string name) {
    WorldOptions chosen = options(std::move(name));
    chosen.timeout = 2s;
    if (!full) chosen.transfer_timeout = 2s;
    return chosen;
  };
  std::vector<std::pair<World, World>> pairs(full ? 32 : 12);
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    pairs[i] = {join(watched(std::to_string(i)), 0), join(watched(std::to_string(i)), 1)};
  }
  const World with_victim = join(watched("victim"), 0);
  DrivenProcess victim = [this] {
    const auto visit = link().visit(1);
    return DrivenProcess(Environment{{"MANYWORLD_TOKEN", token}});
  }();
  victim.join(watched("victim"), 1);
  finish(with_victim.wait_ready());
  for (const auto& [host, member] : pairs) finish(member.wait_ready());

  // None of these can end within the test.
  const Tensor bulk = mapped(64 * mib);
  std::vector<Work<void>> bulk_sends;
  std::vector<Work<Message>> bulk_receives;
  for (const auto& [host, member] : pairs) {
    const Tensor buffer = mapped(bulk.nbytes());
    // On a busy virtual machine, to fault huge pages in could stop the receiver for seconds.
    std::ranges::fill(buffer.bytes().first(4 * mib), std::byte{0});
    bulk_receives.push_back(member.recv_into(buffer, 0));
  }
  bulk_sends.reserve(pairs.size());
  for (const auto& [host, member] : pairs) bulk_sends.push_back(host.send(bulk, 1));
  // Each is offered before its receive is posted, and the answer must cross the busy direction.
  const auto send_upstream = [&](Tag tag) {
    std::vector<Work<void>> sends;
    std::vector<Work<Message>> receives;
    sends.reserve(pairs.size());
    for (const auto& [host, member] : pairs) {
      sends.push_back(member.send(numbered(1, 64 * kib + 1), 0, {.tag = tag}));
    }
    for (const auto& [host, member] : pairs) {
      await_queued(host, 1, 1);
      receives.push_back(host.recv(1, {.tag = tag}));
    }
    for (Work<Message>& receive : receives) EXPECT_EQ(number_in(receive), 1);
    finish(sends);
  };
  for (Tag round = 0; round < (full ? 8 : 1); ++round) send_upstream(round);
  EXPECT_EQ(losses(), "");

  // Its kernel goes on acknowledging this send, which is no sign of life.
  victim.freeze();
  Work<void> to_victim = with_victim.send(numbered(1, 32 * kib), 1);
  const Error loss = failure(with_victim.recv(1));
  EXPECT_TRUE(is(loss, Errc::peer_lost, with_victim, 1));
  EXPECT_TRUE(contains(loss.message(), "silent"));

  // By now the others have been busy for longer than both timeouts.
  for (const auto& [host, member] : pairs) {
    EXPECT_EQ(status_of(host, 1).counters.losses + status_of(member, 0).counters.losses, 0U);
  }
  for (const Work<void>& send : bulk_sends) EXPECT_FALSE(send.done());
  cut_off();
}

}  // namespace
}  // namespace manyworld::test
