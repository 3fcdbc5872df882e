// A real session meets frames that are malformed, or that come at just the wrong moment.
#include <algorithm>
#include <array>
#include <future>
#include <map>

#include "link/description.hpp"
#include "wire_fixture.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

using Frames = Wire;

void send_header(const WirePeer& peer, const FrameHeader& header) {
  peer.write(std::as_bytes(std::span(&header, 1)));
}

std::map<std::string, void (*)(const WirePeer&)> protocol_faults() {
  using Type = FrameType;
  using P = const WirePeer&;
  static constexpr std::uint64_t id = 1;
  static const Tensor tensor = Tensor::of({1, 2});
  return {
      {"an unknown type", [](P p) { p.frame(Type{999}); }},
      {"a huge body",
       [](P p) {
         send_header(p, {Type::message, UINT32_MAX, 0});
       }},
      {"a huge payload",
       [](P p) {
         send_header(p, {Type::message, 0, UINT32_MAX});
       }},
      {"a heartbeat with a payload",
       [](P p) {
         send_header(p, {Type::heartbeat, 0, 1});
       }},
      {"a body that is too short", [](P p) { p.frame(Type::credit, std::uint8_t{1}); }},
      {"a message without a description", [](P p) { p.frame(Type::message); }},
      {"an offer of nothing", [](P p) { p.offer(id, Tensor::empty({0})); }},
      {"an offer on another route", [](P p) { p.offer(id, tensor, Route::gloo); }},
      {"an offer whose id does not grow",
       [](P p) {
         for (int i = 0; i < 2; ++i) p.offer(id, tensor);
       }},
      {"a push without leave",
       [](P p) {
         ByteWriter body;
         body.put(id, Route::tcp);
         encode_description(body, 0, "", {&tensor, 1});
         p.frame_with(Type::push, body);
       }},
      {"more credit returned than was given", [](P p) { p.frame(Type::returned, UINT64_MAX); }},
      {"data that was never accepted", [](P p) { p.data(id, tensor.bytes()); }},
      {"an accept of no offer", [](P p) { p.frame(Type::accept, id); }},
      {"a done for no offer", [](P p) { p.frame(Type::done, id); }},
      {"a control message for no channel",
       [](P p) { p.frame(Type::channel, Route::gloo, std::string()); }},
      {"a roster from a member", [](P p) { p.frame(Type::roster, id, id, std::int32_t{0}); }},
      {"a payload that is not the one described",
       [](P p) {
         ByteWriter body;
         encode_description(body, 0, "", {&tensor, 1});
         p.frame_with(Type::message, body, tensor.bytes().first(4));
       }},
      {"limits that are cut short", [](P p) { p.frame(Type::limits, id); }},
      {"an unknown step of the death watch",
       [](P p) { p.frame(Type::death_watch, std::uint8_t{3}); }},
      {"a step of the death watch twice",
       [](P p) {
         for (int i = 0; i < 2; ++i) p.frame(Type::death_watch, std::uint8_t{2}, false);
       }},
      {"a want that nobody made",
       [](P p) {
         p.frame(Type::wanted, id);
         p.message(tensor);
       }},
  };
}

Allocator slow_allocator(std::promise<void>& go) {
  return [gate = go.get_future().share()](const TensorSpec& spec) {
    gate.wait_for(patience);
    return Tensor::empty(spec.shape, spec.dtype);
  };
}

TEST_F(Frames, AMalformedOneEndsOnlyItsSession) {
  const World world = manager.join(hosting(3));
  const WirePeer bystander = WirePeer::join(world, 1, first_run);
  for (const auto& [name, commit] : protocol_faults()) {
    SCOPED_TRACE(name);
    const WirePeer peer = WirePeer::join(world, 2, second_run);
    peer.message(Tensor::of({1}));
    commit(peer);
    peer.await_hang_up();
    EXPECT_TRUE(outcome(world.recv(2)));
    EXPECT_EQ(outcome(world.recv(2)).error().code, Errc::peer_lost);
    bystander.message(Tensor::of({1}));
    EXPECT_TRUE(outcome(world.recv(1)));
  }
}

TEST_F(Frames, SendingWithoutCreditEndsTheSession) {
  WorldOptions options = hosting();
  options.window = 4096;
  const World world = manager.join(options);
  const WirePeer peer = WirePeer::join(world, 1, first_run);
  peer.message(Tensor::zeros({4096}, uint8));
  peer.message(Tensor::of({1}));
  peer.await_hang_up();
  EXPECT_TRUE(outcome(world.recv(1)));
  EXPECT_EQ(outcome(world.recv(1)).error().code, Errc::peer_lost);
}

TEST_F(Frames, IgnoringTheLimitsEndsTheSessionBeforeAnythingIsAllocated) {
  std::uint8_t byte = 0;
  const Tensor vast = Tensor::borrow(&byte, {std::int64_t{1} << 55U}, uint8, {0});
  WorldOptions options = hosting();
  options.max_tensors = options.max_dimensions = options.max_metadata_bytes = 1;
  const World world = manager.join(options);
  const auto cause_after = [&](const std::function<void(const WirePeer&)>& commit) {
    const WirePeer peer = WirePeer::join(world, 1, first_run);
    commit(peer);
    peer.message(Tensor::of({1}));
    const Error error = outcome(world.recv(1)).error();
    EXPECT_EQ(error.code, Errc::peer_lost);
    return error.cause;
  };
  const auto offer = [&](const std::string& metadata, const std::vector<Tensor>& tensors) {
    return cause_after([&](const WirePeer& peer) {
      ByteWriter body;
      body.put(std::uint64_t{1}, Route::tcp);
      encode_description(body, 0, metadata, tensors);
      peer.frame_with(FrameType::offer, body);
    });
  };
  const Tensor one = Tensor::of({1});
  constexpr auto npos = std::string::npos;
  EXPECT_NE(offer("", {vast}).find("max_message_bytes"), npos);
  EXPECT_NE(offer("", {one, one}).find("max_tensors"), npos);
  EXPECT_NE(offer("", {one.view({1, 1})}).find("max_dimensions"), npos);
  EXPECT_NE(offer("xx", {one}).find("max_metadata_bytes"), npos);
  const auto long_body = [](const WirePeer& peer) {
    send_header(peer, {FrameType::message, 2 * max_body_bytes, 0});
  };
  EXPECT_NE(cause_after(long_body).find("broke the protocol"), npos);
}

TEST_F(Frames, DataBeyondTheOfferNeverReachesTheBuffer) {
  const World world = manager.join(hosting());
  const WirePeer peer = WirePeer::join(world, 1, first_run);
  const Tensor memory = Tensor::of({0, 0, 0});
  Work<Message> work = world.recv_into(memory.view({2}), 1);
  peer.offer(1, Tensor::of({7, 7}));
  peer.await_frame(FrameType::accept);
  peer.data(1, Tensor::of({7, 7, 7}).bytes());
  EXPECT_EQ(outcome(std::move(work)).error().code, Errc::peer_lost);
  EXPECT_EQ(memory.values<int>()[2], 0);
}

TEST_F(Frames, ASmallMessageIsLostWithTheLargeOneThatItOvertook) {
  const World world = manager.join(hosting());
  WirePeer peer = WirePeer::join(world, 1, first_run);
  Work<Message> large = world.recv(1);
  Work<Message> small = world.recv(1);
  const Tensor tensor = Tensor::of({1, 2});
  peer.offer(1, tensor);
  peer.await_frame(FrameType::accept);
  peer.data(1, tensor.bytes().first(4));
  peer.message(tensor);
  peer.message(tensor, /*tag=*/5);
  EXPECT_TRUE(outcome(world.recv(1, {.tag = 5})));
  EXPECT_FALSE(small.done());
  peer.hang_up();
  EXPECT_EQ(outcome(std::move(large)).error().code, Errc::peer_lost);
  EXPECT_EQ(outcome(std::move(small)).error().code, Errc::peer_lost);
}

TEST_F(Frames, ACancelAfterTheAcceptLeavesTheRealResult) {
  const World world = manager.join(hosting());
  const WirePeer peer = WirePeer::join(world, 1, first_run);
  Work<Message> work = world.recv(1);
  const Tensor tensor = Tensor::of({1, 2});
  peer.offer(1, tensor);
  peer.await_frame(FrameType::accept);
  work.cancel();
  peer.frame(FrameType::withdraw, std::uint64_t{1});
  peer.data(1, tensor.bytes());
  EXPECT_EQ(outcome(std::move(work))->tensors[0].values<int>()[1], 2);
}

TEST_F(Frames, ATransferThatStallsWhileHeartbeatsGoOnEndsTheSession) {
  WorldOptions options = hosting();
  options.timeout = 1s;
  options.transfer_timeout = 1200ms;
  const World world = manager.join(options);
  const WirePeer peer = WirePeer::join(world, 1, first_run);
  Work<Message> work = world.recv(1);
  const TimePoint start = Clock::now();
  peer.offer(1, Tensor::of({1, 2}));
  until([&] {
    peer.frame(FrameType::heartbeat);
    return work.wait_for(10ms);
  });
  EXPECT_GE(Clock::now() - start, 1200ms);
  EXPECT_EQ(work.wait().error().code, Errc::peer_lost);
}

TEST_F(Frames, AShortTransferTimeoutHoldsUnderALongWatchdogTimeout) {
  WorldOptions options = hosting();
  options.transfer_timeout = 50ms;
  const World world = manager.join(options);
  const WirePeer peer = WirePeer::join(world, 1, first_run);
  peer.await_frame(FrameType::roster);
  peer.offer(1, Tensor::of({1, 2}));
  EXPECT_EQ(outcome(world.recv(1)).error().code, Errc::peer_lost);
}

TEST_F(Frames, ADetachedOfferThatTimesOutIsNotWithdrawnFromUnderItsFollowers) {
  WorldOptions options = hosting();
  options.inline_limit = 4;
  const World world = manager.join(options);
  const World member = other_manager.join(options_for("tested", 1, 2, world.address()));
  ASSERT_TRUE(delivers(world, member));
  const Peer sender = member.peer(0);
  world.send(Tensor::of({1, 2}), 1, {.timeout = 50ms}).detach();
  world.peer(1).send(Tensor::of({3})).detach();
  until([&] { return !sender.connected(); });
  EXPECT_FALSE(outcome(sender.recv()));
}

TEST_F(Frames, AWithdrawalIsAnsweredEvenIfTheAllocatorThenFails) {
  const World world = manager.join(hosting());
  const WirePeer peer = WirePeer::join(world, 1, first_run);
  std::promise<void> withdrawn;
  const auto fails_late = [gate = withdrawn.get_future().share()](const TensorSpec&) -> Tensor {
    gate.wait_for(patience);
    throw std::bad_alloc();
  };
  Work<Message> work = world.recv(1, {.allocator = fails_late});
  peer.offer(1, Tensor::of({1, 2}));
  peer.frame(FrameType::withdraw, std::uint64_t{1});
  peer.message(Tensor::of({1}), /*tag=*/5);
  EXPECT_TRUE(outcome(world.recv(1, {.tag = 5})));
  withdrawn.set_value();
  EXPECT_EQ(outcome(std::move(work)).error().code, Errc::resource_exhausted);
  peer.await_frame(FrameType::withdrawn);
}

TEST_F(Frames, ABlockedAllocatorDoesNotHoldAnOfferThatWasOnlyFetchedAhead) {
  std::promise<void> answered;
  WorldOptions options = hosting();
  options.inbox = manager.make_inbox();
  options.allocator = slow_allocator(answered);
  const World world = manager.join(options);
  const WirePeer peer = WirePeer::join(world, 1, first_run);
  const Work<Message> work = options.inbox.recv_any();
  peer.offer(1, Tensor::of({1, 2}));
  until([&] { return world.status().peers[0].queued_messages == 1; });
  peer.frame(FrameType::withdraw, std::uint64_t{1});
  peer.await_frame(FrameType::withdrawn);
  answered.set_value();
  EXPECT_EQ(world.status().peers[0].queued_messages, 0U);
}

TEST_F(Frames, ReceivesThatAreAllDroppedInMidTransferKeepTheOrder) {
  const World world = manager.join(hosting());
  const WirePeer peer = WirePeer::join(world, 1, first_run);
  std::array dropped{world.recv(1), world.recv(1)};
  peer.offer(1, Tensor::of({1}));
  peer.message(Tensor::of({2}));
  until([&] { return world.status().peers[0].counters.messages_received == 1; });
  for (Work<Message>& work : dropped) work = {};

  Work<Message> first = world.recv(1);
  peer.data(1, Tensor::of({1}).bytes());
  EXPECT_EQ(outcome(std::move(first))->tensors[0].values<int>()[0], 1);
  EXPECT_EQ(outcome(world.recv(1))->tensors[0].values<int>()[0], 2);
}

TEST_F(Frames, LaterReceivesMoveUpWhenAnEarlierOneIsDroppedInMidTransfer) {
  const World world = manager.join(hosting());
  const WirePeer peer = WirePeer::join(world, 1, first_run);
  std::array receives{world.recv(1), world.recv(1), world.recv(1)};
  peer.offer(1, Tensor::of({1}));
  peer.message(Tensor::of({2}));
  until([&] { return world.status().peers[0].counters.messages_received == 1; });
  receives[0] = {};

  peer.data(1, Tensor::of({1}).bytes());
  EXPECT_EQ(outcome(std::move(receives[1]))->tensors[0].values<int>()[0], 1);
  EXPECT_EQ(outcome(std::move(receives[2]))->tensors[0].values<int>()[0], 2);
}

// The dropped receive's message is matched again while its successor is being delivered.
TEST_F(Frames, AMessageGoesBackFromAheadOfAMatchedRecvInto) {
  const World world = manager.join(hosting());
  const WirePeer peer = WirePeer::join(world, 1, first_run);
  std::array receives{world.recv(1), world.recv_into(Tensor::of({0}), 1), world.recv(1)};
  peer.offer(1, Tensor::of({1}));
  peer.message(Tensor::of({2}));
  until([&] { return world.status().peers[0].counters.messages_received == 1; });
  receives[0] = {};

  peer.data(1, Tensor::of({1}).bytes());
  EXPECT_EQ(outcome(std::move(receives[1]))->tensors[0].values<int>()[0], 2);
  EXPECT_EQ(outcome(std::move(receives[2]))->tensors[0].values<int>()[0], 1);
  EXPECT_EQ(world.status().peers[0].queued_messages, 0U);
}

TEST_F(Frames, ARecvIntoThatIsDroppedHalfFilledIsNeverWrittenAgain) {
  const World world = manager.join(hosting());
  const WirePeer peer = WirePeer::join(world, 1, first_run);
  const Tensor sent = Tensor::of({1, 2});
  const Tensor buffer = Tensor::of({0, 0});
  Work<Message> dropped = world.recv_into(buffer, 1);
  peer.offer(1, sent);
  peer.data(1, sent.bytes().first(4));
  peer.message(sent, /*tag=*/5);
  EXPECT_TRUE(outcome(world.recv(1, {.tag = 5})));
  dropped = {};
  buffer.values<int>()[0] = 9;

  peer.data(1, sent.bytes().last(4));
  const Tensor received = outcome(world.recv(1))->tensors[0];
  EXPECT_TRUE(std::ranges::equal(received.values<int>(), std::array{1, 2}));
  EXPECT_TRUE(std::ranges::equal(buffer.values<int>(), std::array{9, 0}));
}

TEST_F(Frames, AHalfWrittenSendEndsAtItsTimeoutOrCancel) {
  WorldOptions options = hosting();
  options.inline_limit = max_inline_bytes;
  const World world = manager.join(options);
  const Tensor tensor = Tensor::zeros({max_inline_bytes}, uint8);
  for (const bool cancelled : {false, true}) {
    // It reads nothing, and the sockets' buffers hold less than the message.
    const WirePeer peer = WirePeer::join(world, 1, cancelled ? second_run : first_run);
    peer.frame(FrameType::credit, std::uint32_t{1});
    peer.message(Tensor::of({1}));
    const Peer frozen = world.peer(1);
    EXPECT_TRUE(outcome(frozen.recv()));
    Work<void> send = frozen.send(tensor, {.timeout = cancelled ? long_timeout : 20ms});
    if (cancelled) send.cancel();
    EXPECT_TRUE(outcome(std::move(send)));
    EXPECT_TRUE(frozen.connected());
    frozen.evict().value();
  }
}

TEST_F(Frames, AnOfferThatWasBeingWithdrawnDoesNotBlameTheLoss) {
  const World world = manager.join(hosting());
  WirePeer peer = WirePeer::join(world, 1, first_run);
  peer.frame(FrameType::credit, std::uint32_t{1} << 20U);
  peer.message(Tensor::of({1}));
  EXPECT_TRUE(outcome(world.recv(1)));
  const Tensor tensor = Tensor::zeros({1 << 20}, uint8);
  Work<void> timed = world.send(tensor, 1, {.timeout = 1ms});
  peer.await_frame(FrameType::withdraw);
  Work<void> cancelled = world.send(tensor, 1);
  Work<void> untouched = world.send(tensor, 1);
  cancelled.cancel();
  peer.hang_up();
  EXPECT_EQ(outcome(std::move(timed)).error().code, Errc::timeout);
  EXPECT_EQ(outcome(std::move(cancelled)).error().code, Errc::cancelled);
  EXPECT_EQ(outcome(std::move(untouched)).error().code, Errc::peer_lost);
}

TEST_F(Frames, LeavingReportsAFinishedSendThatIsStuckInTheSocket) {
  WorldOptions options = hosting();
  options.inline_limit = max_inline_bytes;
  options.transfer_timeout = 50ms;
  const World world = manager.join(options);
  const WirePeer peer = WirePeer::join(world, 1, first_run);
  peer.frame(FrameType::credit, std::uint32_t{1});
  peer.message(Tensor::of({1}));
  EXPECT_TRUE(outcome(world.recv(1)));
  EXPECT_TRUE(outcome(world.send(Tensor::zeros({1 << 20}, uint8), 1, {.timeout = 20ms})));
  EXPECT_NE(outcome(world.leave()).error().cause.find("may not have arrived"), std::string::npos);
}

TEST_F(Frames, EveryMessageThatIsPutBackAndMatchedAgainIsDelivered) {
  const World world = manager.join(hosting());
  const WirePeer peer = WirePeer::join(world, 1, first_run);
  std::array untaken{world.recv(1), world.recv(1)};
  for (const int value : {1, 2, 3}) peer.message(Tensor::of({value}));
  until([&] { return world.status().peers[0].counters.messages_received == 3; });

  std::promise<void> all_matched;
  untaken[0] = {};
  Work<Message> first = world.recv(1, {.allocator = slow_allocator(all_matched)});
  Work<Message> third = world.recv(1);
  untaken[1] = {};
  Work<Message> second = world.recv(1);
  all_matched.set_value();
  EXPECT_EQ(outcome(std::move(first))->tensors[0].values<int>()[0], 1);
  EXPECT_EQ(outcome(std::move(second))->tensors[0].values<int>()[0], 2);
  EXPECT_EQ(outcome(std::move(third))->tensors[0].values<int>()[0], 3);
}

}  // namespace
}  // namespace manyworld::detail
