// Small messages in bursts and into waiting buffers, where the library takes its short cuts.
#include <array>
#include <atomic>
#include <random>

#include "conformance/suite.hpp"

namespace manyworld::test {
namespace {

TEST_P(Conformance, ABurstOfSendsArrivesThoughTheSenderMakesNoFurtherCall) {
  const auto [host, member] = form_pair(inline_options());
  talk(host, member);
  constexpr int count = 100;
  std::vector<Tensor> tensors(count);
  for (int i = 0; i < count; ++i) tensors[i] = numbered(i);
  for (const bool detached : {true, false}) {
    std::vector<Work<void>> sends(count);
    for (int i = 0; i < count; ++i) {
      sends[i] = member.send(tensors[i], 0);
      if (detached) sends[i].detach();
    }
    for (int i = 0; i < count; ++i) ASSERT_EQ(number_in(host.recv(1)), i);
  }
}

TEST_P(Conformance, ABurstOfSendsThatCouldAllGoNeitherFillsTheQueueNorTimesOut) {
  WorldOptions tight = inline_options();
  tight.max_pending_sends = 3;
  const auto [host, member] = form_pair(tight);
  const Tensor tensor = numbered(7).to({});
  finish(member.send(tensor, 0));
  std::vector<Work<void>> sends(100);
  for (Work<void>& send : sends) send = member.send(tensor, 0, {.timeout = 0s});
  await_queued(host, 1, 1 + sends.size());
  finish(sends);
}

TEST_P(Conformance, NothingThatFollowsABurstOfSendsOvertakesIt) {
  const auto [host, member] = form_pair(inline_options());
  const Tensor tensor = numbered(7).to({});
  finish(host.send(tensor, 1));
  std::vector<Work<void>> sends(40);
  const auto burst = [&, sender = host] {
    for (Work<void>& send : sends) send = sender.send(tensor, 1);
  };

  burst();
  Work<void> barrier = host.barrier();
  finish(member.barrier());
  EXPECT_EQ(member.discard(0, 0), 1 + sends.size());
  finish(barrier);

  const Peer peer = member.peer(0);
  burst();
  ASSERT_TRUE(host.evict(1));
  await_end(peer);
  finish(sends);
  EXPECT_EQ(status_of(member, 0).counters.messages_received, 1 + 2 * sends.size());
}

TEST_P(Conformance, ASmallSendThatHasEndedYieldsItsResultOnceAndCallsBack) {
  const auto [host, member] = form_pair(inline_options());
  finish(member.send(numbered(0), 0));
  Work<void> taken = member.send(numbered(1), 0);
  finish(taken);
  EXPECT_TRUE(is(taken.wait().error(), Errc::invalid_argument));

  const auto succeeded = std::make_shared<std::atomic<bool>>(false);
  member.peer(0).send(numbered(2)).on_done([succeeded](const Result<void>& result) {
    *succeeded = result.has_value();
  });
  until([&] { return succeeded->load(); });
}

// One thread plays both ends, so that each message is there when its receive is waited for.
TEST_P(Conformance, WaitingBuffersGetExactlyTheirMessagesAndKeepTheCreditFlowing) {
  WorldOptions narrow = inline_options();
  narrow.window = 16 * kib;
  put_payloads_on({});
  const auto [host, member] = form_pair(narrow);
  std::mt19937 random(8);
  constexpr int count = 1000;
  std::size_t bytes = 0;
  for (int i = 0; i < count; ++i) {
    SCOPED_TRACE(i);
    const std::size_t size = 4 + random() % (i % 16 == 0 ? 5 * kib : 200);
    const Tag tag = random() % 3;
    const std::string metadata = i % 7 == 0 ? "note" : "";
    // These have as many bytes as the message, but another tag or shape.
    Work<Message> other_tag =
        i % 5 == 0 ? host.recv_into(blank(size), 1, {.tag = 3}) : Work<Message>();
    Work<Message> misfit =
        i % 11 == 0 ? host.recv_into(Tensor::empty({static_cast<std::int64_t>(size)}, int8), 1,
                                     {.tag = tag})
                    : Work<Message>();
    Work<Message> receive = host.recv_into(blank(size), 1, {.tag = i % 5 == 1 ? any_tag : tag});
    finish(member.send(numbered(i, size), 0, {.tag = tag, .metadata = metadata}));

    const Message message = finish(receive);
    ASSERT_EQ(number_in(message), i);
    ASSERT_EQ(message.tag, tag);
    ASSERT_EQ(message.metadata, metadata);
    ASSERT_TRUE(message.from == host.peer(1));
    ASSERT_TRUE(!other_tag.valid() || !other_tag.done());
    ASSERT_TRUE(!misfit.valid() || is(failure(misfit), Errc::mismatch));
    bytes += size;
  }
  const PeerStatus sent = status_of(member, 0);
  const PeerStatus received = status_of(host, 1);
  EXPECT_EQ(sent.counters.messages_sent, count);
  EXPECT_EQ(received.counters.messages_received, count);
  EXPECT_EQ(sent.counters.bytes.at(sent.link).sent, bytes);
  EXPECT_EQ(received.counters.bytes.at(received.link).received, bytes);
}

// Most messages have the size of the one before, so memory has been made ready for them.
TEST_P(Conformance, MessagesOfARepeatedShapeGetTheirOwnTensorsAndGoBackInOrder) {
  WorldOptions narrow = inline_options();
  narrow.window = 16 * kib;
  put_payloads_on({});
  const auto [host, member] = form_pair(narrow);
  const Inbox inbox = owner(host).manager().inbox();
  std::mt19937 random(9);
  const auto post = [&, receiver = host] {
    return random() % 3 == 0 ? receiver.recv(1, {.tag = any_tag}) : inbox.recv_any();
  };
  std::vector<Message> messages;
  std::size_t size = 4;
  std::size_t bytes = 0;
  for (int i = 0; i < 1000; i += 2) {
    SCOPED_TRACE(i);
    if (random() % 8 == 0) size = 4 + random() % 200;
    const std::string metadata = random() % 16 == 0 ? "note" : "";
    std::array<Work<Message>, 2> receives;
    for (int k = 0; k < 2; ++k) {
      receives[k] = post();
      ASSERT_FALSE(receives[k].done());
      finish(member.send(numbered(i + k, size), 0, {.tag = Tag(i + k), .metadata = metadata}));
      ASSERT_TRUE(receives[k].wait_for(patience));
    }
    if (random() % 8 == 0) {
      const std::size_t first = random() % 2;
      receives[first] = {};
      receives[1 - first] = {};
      for (Work<Message>& receive : receives) receive = inbox.recv_any();
    }
    for (Work<Message>& receive : receives) {
      const Message& message = messages.emplace_back(finish(receive));
      ASSERT_EQ(message.tag, messages.size() - 1);
      ASSERT_EQ(message.tensors.at(0).nbytes(), size);
      ASSERT_EQ(message.metadata, metadata);
      ASSERT_TRUE(message.from == host.peer(1));
      bytes += size;
    }
  }
  for (int i = 0; i < std::ssize(messages); ++i) ASSERT_EQ(number_in(messages[i]), i);
  const PeerStatus received = status_of(host, 1);
  EXPECT_EQ(received.counters.messages_received, messages.size());
  EXPECT_EQ(received.counters.bytes.at(received.link).received, bytes);
}

}  // namespace
}  // namespace manyworld::test
