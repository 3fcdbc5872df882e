// A large send to another machine ends with no answer, once its receiver has made room for it.
#include "network/two_hosts.hpp"

namespace manyworld::test {
namespace {

constexpr std::size_t activation_bytes = 128 * kib;

/// Rank 0 receives, and rank 1 sends.
class EarlySend : public TwoHosts {
 protected:
  void SetUp() override {
    TwoHosts::SetUp();
    if (IsSkipped()) return;
    connect({.round_trip = 2ms});
    std::tie(receiver, sender) = form_pair(options());
  }

  /// The sender has then heard all that the receiver has said so far, and hears no more.
  void silence_receiver() {
    constexpr Tag marker = 99;
    finish(receiver.send({}, 1, {.tag = marker}));
    finish(sender.recv(0, {.tag = marker}));
    link().hold_data_from(0);
  }

  World receiver;
  World sender;
};

TEST_F(EarlySend, WaitsForAnAnswerIfNothingWasAskedFor) {
  silence_receiver();
  Work<void> send = sender.send(numbered(1, activation_bytes), 0);
  await_queued(receiver, 1, 1);
  Work<Message> receive = receiver.recv(1);
  EXPECT_FALSE(send.wait_for(moment));

  link().release_data_from(0);
  EXPECT_EQ(number_in(receive), 1);
  finish(send);
}

TEST_F(EarlySend, EndsOnceARecvIntoIsPosted) {
  int number = 0;
  for (const std::size_t bytes : {64 * kib + 1, activation_bytes, 4 * mib}) {
    Work<Message> receive = receiver.recv_into(blank(bytes), 1);
    silence_receiver();
    finish(sender.send(numbered(++number, bytes), 0));
    EXPECT_EQ(number_in(receive), number);
    link().release_data_from(0);
  }
}

TEST_F(EarlySend, EndsOnceARecvIsPosted) {
  Work<Message> receive = receiver.recv(1);
  silence_receiver();
  finish(sender.send(numbered(1, activation_bytes), 0));
  EXPECT_EQ(number_in(receive), 1);
}

TEST_F(EarlySend, EndsOnceARecvAnyIsPosted) {
  Work<Message> receive = manager(0).recv_any();
  silence_receiver();
  finish(sender.send(numbered(1, activation_bytes), 0));
  EXPECT_EQ(number_in(receive), 1);
}

TEST_F(EarlySend, ALoopGoesOnAfterOneWasTakenAndMayRefillItsBuffer) {
  Work<void> first = sender.send(numbered(0, activation_bytes), 0);
  await_queued(receiver, 1, 1);
  EXPECT_EQ(number_in(receiver.recv(1)), 0);
  finish(first);
  silence_receiver();

  constexpr int count = 8;
  const Tensor buffer = blank(activation_bytes);
  for (int number = 1; number <= count; ++number) {
    write_pattern(buffer.bytes(), number);
    finish(sender.send(buffer, 0));
  }
  fill_bytes(buffer, 0);
  for (int number = 1; number <= count; ++number) EXPECT_EQ(number_in(receiver.recv(1)), number);
}

TEST_F(EarlySend, ItsMessageOutlivesACancelledReceive) {
  const Tensor untouched = blank(activation_bytes);
  fill_bytes(untouched, 7);
  Work<Message> receive = receiver.recv_into(untouched, 1);
  silence_receiver();
  // Neither side hears the other, so the cancel crosses the message and can ask nobody.
  link().hold_data_from(1);
  Work<void> send = sender.send(numbered(1, activation_bytes), 0);
  receive.cancel();
  EXPECT_TRUE(is(failure(receive), Errc::cancelled));

  link().release_data_from(1);
  finish(send);
  EXPECT_EQ(number_in(receiver.recv(1)), 1);
  EXPECT_TRUE(all_bytes_are(untouched, 7));
}

TEST_F(EarlySend, ItsMessageOutlivesAMismatch) {
  const Tensor untouched = blank(activation_bytes + 1);
  fill_bytes(untouched, 7);
  Work<Message> receive = receiver.recv_into(untouched, 1);
  silence_receiver();
  finish(sender.send(numbered(1, activation_bytes), 0));
  EXPECT_TRUE(is(failure(receive), Errc::mismatch));

  EXPECT_EQ(number_in(receiver.recv_into(blank(activation_bytes), 1)), 1);
  EXPECT_TRUE(all_bytes_are(untouched, 7));
}

TEST_F(EarlySend, ItsMessageArrivesThoughTheSenderLeavesAtOnce) {
  Work<Message> receive = receiver.recv_into(blank(large), 1);
  silence_receiver();
  finish(sender.send(numbered(1, large), 0));
  Work<void> left = sender.leave();
  link().release_data_from(0);
  finish(left);
  EXPECT_EQ(number_in(receive), 1);
}

}  // namespace
}  // namespace manyworld::test
