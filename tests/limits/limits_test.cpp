// Messages at and beyond the limits of their sender and of their receiver.
#include "support/fixture.hpp"

namespace manyworld::test {
namespace {

struct Parts {
  std::vector<Tensor> tensors;
  std::string metadata{};
};

struct Limit {
  std::string option;
  std::size_t WorldOptions::*field;
  std::size_t value;
  /// A message of that size in this limit's measure.
  Parts (*make)(std::size_t);
};

std::vector<Limit> every_limit() {
  const auto of_bytes = [](std::size_t n) { return Parts{{blank(4), blank(n - 4)}}; };
  return {{"max_message_bytes", &WorldOptions::max_message_bytes, 100, of_bytes},
          {"max_message_bytes", &WorldOptions::max_message_bytes, 200 * kib, of_bytes},
          {"max_tensors", &WorldOptions::max_tensors, 3,
           [](std::size_t n) { return Parts{std::vector(n, blank(4))}; }},
          {"max_dimensions", &WorldOptions::max_dimensions, 5,
           [](std::size_t n) {
             return Parts{{blank(4), Tensor::zeros(Shape(n, 1))}};
           }},
          {"max_metadata_bytes", &WorldOptions::max_metadata_bytes, 0, [](std::size_t n) {
             return Parts{{}, std::string(n, 'm')};
           }}};
}

Work<void> send(const World& world, const Parts& parts) {
  return world.send(parts.tensors, 0, {.metadata = parts.metadata});
}

/// Far more than could be allocated, in one byte of memory.
Tensor vast(unsigned log2_bytes = 55) {
  return Tensor::zeros({1}, uint8).view({std::int64_t{1} << log2_bytes}, {0});
}

class Limits : public WorldTest, public ::testing::WithParamInterface<RouteCase> {
 protected:
  [[nodiscard]] RouteCase route() const override { return GetParam(); }

  static WorldOptions with_bytes(WorldOptions options, std::size_t bytes) {
    options.max_message_bytes = bytes;
    return options;
  }
};

INSTANTIATE_TEST_SUITE_P(Routes, Limits, ::testing::ValuesIn(every_route()),
                         [](const auto& each) { return each.param.name; });

TEST_P(Limits, AreExactOnEitherSideAndTheSessionGoesOn) {
  for (const Limit& limit : every_limit()) {
    for (const bool at_receiver : {false, true}) {
      SCOPED_TRACE(limit.option + (at_receiver ? " at the receiver" : " at the sender"));
      const WorldOptions loose = options();
      WorldOptions strict = loose;
      strict.*limit.field = limit.value;
      const World receiver = join(at_receiver ? strict : loose, 0);
      const World sender = join(at_receiver ? loose : strict, 1);
      for (int round = 0; round < 2; ++round) {
        // No receive is posted, so the refusal waits for none.
        const Error error = failure(send(sender, limit.make(limit.value + 1)));
        EXPECT_TRUE(is(error, Errc::too_large, sender, 0));
        EXPECT_TRUE(contains(error.cause, (at_receiver ? "that rank's " : "this member's ") +
                                              limit.option + " is " + std::to_string(limit.value)));

        const Parts most = limit.make(limit.value);
        Work<void> sent = send(sender, most);
        const Message message = finish(receiver.recv(1));
        EXPECT_EQ(message.tensors.size(), most.tensors.size());
        finish(sent);
      }
      const Counters counters = status_of(sender, 0).counters;
      EXPECT_EQ(counters.sends_refused, 2U);
      EXPECT_EQ(counters.sessions, 1U);
      EXPECT_EQ(status_of(receiver, 1).counters.messages_received, 2U);
    }
  }
}

TEST_P(Limits, HoldForSendsThatWaitedForTheReceiverToStart) {
  const WorldOptions shared = options();
  const World sender = join(shared, 1);
  Work<void> first = sender.send(numbered(1), 0);
  Work<void> beyond = sender.send(numbered(2, small + 1), 0);
  Work<void> third = sender.send(numbered(3), 0);
  const World receiver = join(with_bytes(shared, small), 0);
  EXPECT_TRUE(is(failure(beyond), Errc::too_large, sender, 0));
  EXPECT_EQ(number_in(receiver.recv(1)), 1);
  EXPECT_EQ(number_in(receiver.recv(1)), 3);
  finish(first);
  finish(third);
}

TEST_P(Limits, EndTheSessionIfNobodyWouldSeeTheGap) {
  for (const bool connected : {false, true}) {
    const WorldOptions shared = options();
    const World sender = join(shared, 1);
    const auto send_with_gap = [&] {
      sender.send(numbered(2, small + 1), 0).detach();
      return sender.send(numbered(3), 0);
    };
    Work<void> follower = connected ? Work<void>() : send_with_gap();
    const World receiver = join(with_bytes(shared, small), 0);
    if (connected) {
      sender.send(numbered(1), 0).detach();
      EXPECT_EQ(number_in(receiver.recv(1)), 1);
      follower = send_with_gap();
    }
    const Error error = failure(follower);
    EXPECT_TRUE(is(error, Errc::peer_lost));
    EXPECT_TRUE(contains(error.cause, "max_message_bytes"));
    EXPECT_TRUE(is(failure(receiver.recv(1)), Errc::peer_lost));
  }
}

TEST_P(Limits, AreThoseOfTheReplacementOnceItHasCome) {
  const WorldOptions shared = options();
  const World sender = join(shared, 0);
  const World strict = join(with_bytes(shared, small), 1);
  const Peer first = await_peer(sender, 1);
  EXPECT_TRUE(is(failure(first.send(numbered(1, large))), Errc::too_large));
  finish(strict.leave());

  const World loose = join(shared, 1);
  Work<void> sent = await_peer(sender, 1, first).send(numbered(2, large));
  EXPECT_EQ(number_in(loose.recv(0)), 2);
  finish(sent);
}

TEST_P(Limits, AreCheckedBeforeAViewIsPacked) {
  const WorldOptions shared = options();
  const World usual = join(shared, 0);
  const World unlimited = join(with_bytes(shared, std::size_t{1} << 60U), 1);
  talk(usual, unlimited);
  // Packing would have failed with `resource_exhausted`.
  EXPECT_TRUE(is(failure(usual.send(vast(), 1)), Errc::too_large));
  EXPECT_TRUE(is(failure(unlimited.send(vast(), 0)), Errc::too_large));
  EXPECT_TRUE(is(failure(unlimited.peer(0).send(vast())), Errc::too_large));
  // Their sizes add up to 2^64.
  EXPECT_TRUE(is(failure(unlimited.send(std::vector(32, vast(59)), 0)), Errc::too_large));
  talk(usual, unlimited);
}

TEST_P(Limits, RefuseBuffersThatNoMessageCouldFill) {
  const auto [host, member] = form_pair(with_bytes(options(), small));
  EXPECT_TRUE(is(failure(host.recv_into(blank(small + 1), 1)), Errc::too_large, host, 1));
}

}  // namespace
}  // namespace manyworld::test
