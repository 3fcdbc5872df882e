// A manager's memory_limit: what inboxes fetch within it, and what a waiting receive gets beyond
// it.
#include <array>
#include <atomic>
#include <set>
#include <thread>

#include "conformance/suite.hpp"
#include "support/proxy.hpp"

namespace manyworld::test {
namespace {

/// A leader with a small budget, whose inbox has been read once, and a world for each sender.
class Budget : public WorldTest {
 protected:
  static constexpr std::size_t limit = 8 * mib;

  void SetUp() override {
    EXPECT_TRUE(is(failure(leader.recv_any({.timeout = 1ms})), Errc::timeout));
  }
  void TearDown() override { static_cast<void>(leader.close(0s)); }

  /// The world at the leader, and at its sender.
  std::pair<World, World> add_sender(WorldOptions world, std::unique_ptr<Proxy>* proxy = nullptr) {
    world.name = std::to_string(++worlds_);
    const World host = leader.join(world);
    if (proxy != nullptr) {
      *proxy =
          std::make_unique<Proxy>(std::stoi(world.address.substr(world.address.rfind(':') + 1)));
      world.address = (*proxy)->address();
      world.shared_memory = false;
    }
    const World member = senders_.join(world, 1);
    finish(host.wait_ready());
    finish(member.wait_ready());
    return {host, member};
  }
  /// A world through a proxy, whose sender is distant.
  std::pair<World, World> add_distant_sender(std::unique_ptr<Proxy>& proxy) {
    return add_sender(options(), &proxy);
  }
  std::size_t held() { return leader.status().memory.prefetch_bytes; }

  WorldManager leader{{.log_level = LogLevel::off, .memory_limit = limit}};

 private:
  TestManager& senders_ = start();
  int worlds_ = 0;
};

TEST_F(Budget, AnUnreadInboxFetchesNoMoreThanTheLimitAndThenDeliversEverything) {
  constexpr int count = 12;
  std::vector<Work<void>> sends;
  for (int i = 0; i < count; ++i) {
    const auto [host, member] = add_sender(options());
    sends.push_back(member.send(numbered(i, 3 * mib), 0));
    await_queued(host, 1, 1);
  }
  finish(sends[0]);
  finish(sends[1]);
  EXPECT_FALSE(sends[2].wait_for(moment));
  EXPECT_EQ(held(), 6 * mib);

  std::set<int> received;
  for (int i = 0; i < count; ++i) {
    received.insert(number_in(leader.recv_any()));
    EXPECT_LE(held(), limit + 3 * mib);
  }
  EXPECT_EQ(received.size(), std::size_t{count});
  until([&] { return held() == 0; });
}

TEST_F(Budget, BeyondTheLimitOnlyAWaitingReceiveFetches) {
  std::vector<Work<void>> sends;
  std::vector<World> hosts;
  for (int i = 0; i < 3; ++i) {
    const auto [host, member] = add_sender(options());
    sends.push_back(member.send(numbered(i, limit + 1), 0));
    await_queued(hosts.emplace_back(host), 1, 1);
  }
  EXPECT_FALSE(sends[0].wait_for(moment));
  EXPECT_EQ(held(), 0U);
  EXPECT_EQ(number_in(hosts[2].recv(1)), 2);
  EXPECT_EQ(held(), 0U);
  EXPECT_EQ(number_in(leader.recv_any()) + number_in(leader.recv_any()), 1);
}

TEST_F(Budget, AFrozenSenderBeyondTheLimitBlocksNobody) {
  std::unique_ptr<Proxy> proxy;
  const auto [frozen_host, frozen] = add_distant_sender(proxy);
  const auto [healthy_host, healthy] = add_sender(options());
  Work<void> stuck = frozen.send(numbered(1, limit + 1), 0);
  await_queued(frozen_host, 1, 1);
  proxy->set(Proxy::Mode::silent);
  Work<void> sent = healthy.send(numbered(2, limit + 1), 0);
  await_queued(healthy_host, 1, 1);

  EXPECT_EQ(number_in(leader.recv_any()), 2);
  EXPECT_FALSE(stuck.done());
  proxy->set(Proxy::Mode::open);
  EXPECT_EQ(number_in(leader.recv_any()), 1);
}

TEST_F(Budget, NorDoesASlowOne) {
  std::atomic<bool> trickles{true};
  std::unique_ptr<Proxy> proxy;
  const auto [slow_host, slow] = add_distant_sender(proxy);
  const auto [fast_host, fast] = add_sender(options());
  Work<void> crawling = slow.send(numbered(1, 8 * limit), 0);
  await_queued(slow_host, 1, 1);
  proxy->set_filter(Proxy::From::dialler, [&](std::string& /*bytes*/) {
    if (trickles) std::this_thread::sleep_for(20ms);
  });
  Work<void> sent = fast.send(numbered(2, limit + 1), 0);
  await_queued(fast_host, 1, 1);

  EXPECT_EQ(number_in(leader.recv_any()), 2);
  trickles = false;
  EXPECT_EQ(number_in(leader.recv_any()), 1);
}

TEST_F(Budget, SmallMessagesDoNotShutOutOneBeyondTheLimit) {
  const auto [busy_host, busy] = add_sender(options());
  const auto [large_host, large_sender] = add_sender(options());
  Work<void> sent = large_sender.send(numbered(2, limit + 1), 0);
  await_queued(large_host, 1, 1);
  until([&, host = busy_host, sender = busy] {
    finish(sender.send(numbered(1), 0));
    until([&] { return status_of(host, 1).queued_messages != 0; });
    return number_in(leader.recv_any()) == 2;
  });
}

TEST_F(Budget, AProgramThatOnlyPollsStillGetsAMessageBeyondTheLimit) {
  const World member = add_sender(options()).second;
  Work<void> sent = member.send(numbered(1, limit + 1), 0);
  until([&] { return static_cast<bool>(leader.recv_any({.timeout = 0s}).wait()); });
  finish(sent);
}

TEST_F(Budget, ALostSenderGivesItsShareBack) {
  std::unique_ptr<Proxy> proxy;
  const auto [host, member] = add_distant_sender(proxy);
  until([&] { return held() != 0; });
  EXPECT_LE(held(), limit / 4);
  proxy->set(Proxy::Mode::cut);
  until([&] { return held() == 0; });
}

TEST_F(Budget, IdleDistantSendersGiveTheirWindowsBackAndStillDeliver) {
  std::array<std::unique_ptr<Proxy>, 3> proxies;
  std::vector<World> members;
  for (auto& proxy : proxies) {
    members.push_back(add_distant_sender(proxy).second);
    EXPECT_LE(held(), limit / 2);
  }
  until([&] { return held() <= limit / 4; });
  for (const World& member : members) {
    finish(member.send(numbered(1, large), 0));
    EXPECT_EQ(number_in(leader.recv_any()), 1);
  }
}

}  // namespace
}  // namespace manyworld::test
