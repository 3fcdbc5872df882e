// What a message can hold, how it is received, and which route carries it.
#include <array>
#include <limits>
#include <stdexcept>

#include "conformance/suite.hpp"

namespace manyworld::test {
namespace {

constexpr std::uint8_t untouched = 0xEE;

Message carry(const World& from, const World& to, const TensorList& tensors,
              const SendOptions& options = {}, Where where = Where::here()) {
  Work<void> send = from.send(tensors, to.rank(), options);
  Message message = finish(to.recv(from.rank(), {.tag = options.tag}), where);
  finish(send, where);
  return message;
}

void expect_same(const std::vector<Tensor>& sent, const std::vector<Tensor>& received) {
  ASSERT_EQ(received.size(), sent.size());
  for (std::size_t i = 0; i < sent.size(); ++i) {
    EXPECT_TRUE(same_values(sent[i], received[i])) << i << ": " << to_string(sent[i].spec());
    EXPECT_TRUE(received[i].is_contiguous());
  }
}

Tensor canvas(const Shape& shape, DType dtype) {
  Tensor tensor = Tensor::empty(shape, dtype, payload_device());
  fill_bytes(tensor, untouched);
  return tensor;
}

TEST_P(Conformance, AMessageCarriesTensorsATagMetadataAndItsSender) {
  const auto [host, member] = form_pair(options());
  const std::vector<Tensor> tensors{patterned({2, 3}, float32, 1), numbered(2, large),
                                    patterned({5, 1, 7}, int64, 3)};
  const SendOptions sent{.tag = std::numeric_limits<Tag>::max(), .metadata = {"a\0\xff\n", 4}};

  const Message message = carry(member, host, tensors, sent);
  expect_same(tensors, message.tensors);
  EXPECT_EQ(message.tag, sent.tag);
  EXPECT_EQ(message.metadata, sent.metadata);
  EXPECT_EQ(message.from, host.peer(1));

  Work<Message> reply = member.peer(0).recv();
  finish(message.from.send(numbered(4)));
  EXPECT_EQ(number_in(reply), 4);
}

TEST_P(Conformance, AMessageMayHoldNoTensorsOrVeryMany) {
  const auto [host, member] = form_pair(options());
  const Message bare = carry(member, host, {}, {.metadata = "only words"});
  EXPECT_TRUE(bare.tensors.empty());
  EXPECT_EQ(bare.metadata, "only words");

  for (const int count : {10, 1000}) {
    std::vector<Tensor> many{patterned(Shape(12, 2), int16, 0)};
    for (int i = 0; i < count; ++i) many.push_back(patterned({i % 300}, uint8, i));
    expect_same(many, carry(member, host, many).tensors);
  }
}

TEST_P(Conformance, MetadataMayBeLargerThanTheWindowUpToItsLimit) {
  const auto [host, member] = form_pair(options());
  SendOptions sent{.metadata = std::string(16 * mib, '\0')};
  write_pattern(std::as_writable_bytes(std::span(sent.metadata)), 1);
  const Message message = carry(member, host, numbered(1), sent);
  EXPECT_TRUE(message.metadata == sent.metadata);
  EXPECT_EQ(number_in(message), 1);

  sent.metadata += 'x';
  EXPECT_TRUE(is(failure(member.send(numbered(2), 0, sent)), Errc::invalid_argument));
  talk(host, member);
}

TEST_P(Conformance, EveryDTypeTravels) {
  const auto [host, member] = form_pair(options());
  const std::vector<DType> dtypes{boolean,
                                  int8,
                                  int16,
                                  int32,
                                  int64,
                                  uint8,
                                  uint16,
                                  uint32,
                                  uint64,
                                  float16,
                                  float32,
                                  float64,
                                  bfloat16,
                                  complex64,
                                  complex128,
                                  float8_e4m3fn,
                                  float8_e5m2,
                                  {DTypeCode::float8_e8m0fnu, 8},
                                  {DTypeCode::float6_e2m3fn, 6},
                                  {DTypeCode::float4_e2m1fn, 4},
                                  {DTypeCode::signed_int, 1},
                                  {DTypeCode::floating, 32, 3},
                                  {DTypeCode::opaque_handle, 64},
                                  {static_cast<DTypeCode>(200), 24}};
  for (const Shape& shape : {Shape{3, 5}, Shape{3, 7001}}) {
    for (const DType dtype : dtypes) {
      const std::vector<Tensor> tensors{patterned(shape, dtype, dtype.bits)};
      expect_same(tensors, carry(member, host, tensors).tensors);
    }
  }
}

TEST_P(Conformance, SizesAroundEveryPowerOfTwoArriveWhole) {
  const auto [host, member] = form_pair(options());
  for (std::size_t power = 8; power <= 8 * mib; power *= 2) {
    for (const std::size_t bytes : {power - 1, power, power + 1}) {
      EXPECT_EQ(number_in(carry(member, host, numbered(1, bytes))), 1) << bytes;
      const Tensor buffer = blank(bytes);
      Work<Message> receive = member.recv_into(buffer, 0);
      finish(host.send(numbered(2, bytes), 1));
      finish(receive);
      EXPECT_EQ(number_in(buffer), 2) << bytes;
    }
  }
}

TEST_P(Conformance, TheLargestInlineLimitWorksWithTheSmallestWindow) {
  WorldOptions extreme = inline_options();
  extreme.inline_limit = 16 * mib;
  extreme.window = 4 * kib;
  const auto [host, member] = form_pair(extreme);
  for (const std::size_t bytes : {16 * mib, small, 16 * mib + 1, 4 * kib}) {
    EXPECT_EQ(number_in(carry(member, host, numbered(1, bytes))), 1) << bytes;
  }
}

TEST_P(Matching, ScalarsAndEmptyTensorsKeepTheirShapesAndOrder) {
  const auto [host, member] = form_pair(options());
  const std::vector<Tensor> tensors{numbered(1),
                                    patterned({}, float64, 2),
                                    Tensor::empty({0}),
                                    numbered(3, large),
                                    Tensor::borrow(nullptr, {0, 4096}, float16),
                                    numbered(4)};
  expect_same(tensors, carry(member, host, tensors).tensors);

  std::vector<Work<void>> sends;
  sends.reserve(tensors.size());
  for (const Tensor& tensor : tensors) sends.push_back(member.send(tensor, 0));
  for (const Tensor& tensor : tensors) expect_same({tensor}, finish(host.recv(1)).tensors);
  finish(sends);

  Work<Message> into_nothing = host.recv_into(tensors[4], 1);
  finish(member.send(tensors[4], 0));
  expect_same({tensors[4]}, finish(into_nothing).tensors);
}

/// A GPU copies some layouts an element at a time, so its matrices are smaller.
int large_side(int on_cpu) { return payload_device() == Device{} ? on_cpu : 24; }

TEST_P(Conformance, AnyLayoutIsSent) {
  const auto [host, member] = form_pair(options());
  for (const std::int64_t n : {6, large_side(300)}) {
    const Tensor base = patterned({n, n}, float32, 1);
    const std::vector<Tensor> views{
        base.view({n, n}, {1, n}),                     // transposed
        base.view({n / 2, n - 2}, {2 * n, 1}, n + 1),  // sliced
        base.view({n, n}, {0, 1}),                     // a row, repeated
        base.view({n, n}, {1, 0}),                     // a column, repeated
        base.view({n, n}, {-n, -1}, n * n - 1),        // reversed
    };
    for (const Tensor& view : views) expect_same({view}, carry(member, host, view).tensors);
    expect_same(views, carry(member, host, views).tensors);
  }
}

TEST_P(Conformance, AStridedBufferIsFilledAndNothingAroundIt) {
  const auto [host, member] = form_pair(options());
  for (const std::int64_t n : {6, large_side(200)}) {
    const Tensor sent = patterned({n, n}, int32, 1);
    const std::int64_t row = 2 * n + 3;
    for (const Strides& strides : {Strides{row, 1}, {row, 2}, {1, row}, {row, -1}}) {
      const Tensor base = canvas({n + 2, row}, int32);
      const std::int64_t start = row + (strides[1] < 0 ? n : 1);
      const Tensor view = base.view({n, n}, strides, start);
      Work<void> send = member.send(sent, 0);
      EXPECT_EQ(finish(host.recv_into(view, 1)).tensors.at(0).data(), view.data());
      finish(send);
      EXPECT_TRUE(same_values(sent, view));

      const Tensor result = base.to({});
      const Tensor filled = result.view({n, n}, strides, start);
      for (const std::ptrdiff_t offset : element_offsets(filled)) {
        std::fill_n(static_cast<std::uint8_t*>(filled.data()) + offset, 4, untouched);
      }
      EXPECT_TRUE(all_bytes_are(result, untouched));
    }
  }
}

TEST_P(Conformance, AnOverlappingBufferIsRefused) {
  const auto [host, member] = form_pair(options());
  const std::vector<Tensor> sent{patterned({4, 4}, int32, 1), patterned({4, 4}, int32, 2)};
  Work<void> send = member.send(sent, 0);
  const Tensor base = canvas({64}, int32);
  const Tensor apart = base.view({4, 4}, {}, 32);
  for (const Tensor& first :
       {base.view({4, 4}, {0, 1}), base.view({4, 4}, {2, 1}), base.view({4, 4}, {}, 17), apart}) {
    EXPECT_TRUE(is(failure(host.recv_into({first, apart}, 1)), Errc::invalid_argument));
  }
  EXPECT_TRUE(all_bytes_are(base, untouched));

  expect_same(sent, finish(host.recv_into({base.view({4, 4}, {}, 16), apart}, 1)).tensors);
  finish(send);
}

TEST_P(Matching, AWrongBufferIsUntouchedAndTheMessageStays) {
  const auto [host, member] = form_pair(options());
  for (const std::int64_t n : {10, 100'000}) {
    const Tensor sent = patterned({n}, float32, 1);
    const auto expect_mismatch = [&sent](const Error& error, const Tensor& buffer) {
      EXPECT_TRUE(contains(error.message(), to_string(sent.spec())));
      EXPECT_TRUE(contains(error.message(), to_string(buffer.spec())));
      EXPECT_TRUE(all_bytes_are(buffer, untouched));
    };

    const Tensor posted_early = canvas({n + 1}, float32);
    Work<Message> early = host.recv_into(posted_early, 1);
    talk(host, member);  // Gives the receive time to be announced.
    Work<void> send = member.send(sent, 0);
    expect_mismatch(failure(early), posted_early);

    for (const Tensor& buffer : {canvas({n + 1}, float32), canvas({n - 1}, float32),
                                 canvas({n}, int32), canvas({n / 2, 2}, float32)}) {
      const Error error = failure(host.recv_into(buffer, 1));
      EXPECT_TRUE(is(error, Errc::mismatch, host, 1));
      expect_mismatch(error, buffer);
    }
    const Tensor right = canvas({n}, float32);
    EXPECT_TRUE(is(failure(host.recv_into({}, 1)), Errc::mismatch));
    EXPECT_TRUE(is(failure(host.recv_into({right, blank(1)}, 1)), Errc::mismatch));
    EXPECT_TRUE(all_bytes_are(right, untouched));

    finish(host.recv_into(right, 1));
    EXPECT_TRUE(same_values(sent, right));
    finish(send);
  }
}

TEST_P(Matching, AMismatchPassesTheMessageToTheNextReceive) {
  const auto [host, member] = form_pair(options());
  for (const std::size_t bytes : {small, large}) {
    Work<Message> wrong = host.recv_into(blank(bytes - 1), 1);
    Work<Message> right = host.recv_into(blank(bytes), 1);
    finish(member.send(numbered(1, bytes), 0));
    EXPECT_TRUE(is(failure(wrong), Errc::mismatch));
    EXPECT_EQ(number_in(right), 1);
  }
}

TEST_P(Matching, AFinishedSendNoLongerReadsItsTensor) {
  const auto [host, member] = form_pair(options());
  for (const std::size_t bytes : {small, 60 * kib, large}) {
    constexpr int count = 12;
    std::vector<Work<Message>> receives(count);
    for (Work<Message>& receive : receives) receive = host.recv(1);
    Tensor memory = blank(bytes);
    for (int i = 0; i < count; ++i) {
      memory.copy_from(numbered(i, bytes));
      finish(member.send(
          Tensor::borrow(memory.data(), {memory.numel()}, uint8, {}, memory.device()), 0));
    }
    memory = {};
    int expected = 0;
    for (Work<Message>& receive : receives) EXPECT_EQ(number_in(receive), expected++);
  }
}

TEST_P(Matching, ASendOutlivesItsWorkAndItsTensor) {
  const auto [host, member] = form_pair(options());
  const auto owner = std::make_shared<Tensor>(numbered(3, large));
  (void)member.send(numbered(1), 0);
  member.send(numbered(2, large), 0).detach();
  (void)member.send(
      Tensor::adopt(owner->data(), owner, {owner->numel()}, uint8, {}, owner->device()), 0,
      {.borrow = true});
  EXPECT_GT(owner.use_count(), 1);

  for (const int number : {1, 2, 3}) EXPECT_EQ(number_in(host.recv(1)), number);
  until([&] { return owner.use_count() == 1; });
}

TEST_P(Conformance, ReceivedTensorsOutliveTheirManager) {
  std::vector<Message> kept;
  {
    TestManager brief;
    const auto [host, member] = form_pair(brief, options());
    for (const std::size_t bytes : {small, large}) {
      kept.push_back(carry(member, host, numbered(1, bytes)));
      for (int i = 0; i < 4; ++i) carry(member, host, numbered(2, bytes));
    }
  }
  for (const Message& message : kept) EXPECT_EQ(number_in(message), 1);
}

TEST_P(Matching, TheCountersShowWhichRouteCarriedEachByte) {
  const RouteCase& expected = GetParam();
  const auto [host, member] = form_pair(options());
  std::map<Route, std::uint64_t> totals;
  for (const std::size_t bytes : {small, default_inline_limit, default_inline_limit + 1, large}) {
    carry(member, host, numbered(1, bytes), {.metadata = "not payload"});
    totals[bytes <= expected.inline_limit ? expected.link : expected.payload] += bytes;
  }

  const PeerStatus sender = status_of(member, 0);
  const PeerStatus receiver = status_of(host, 1);
  for (const PeerStatus& status : {sender, receiver}) {
    EXPECT_EQ(status.link, expected.link);
    EXPECT_EQ(status.gpu_route, expected.gpu_route);
    EXPECT_EQ(status.gpu_route.value_or(status.route), expected.payload);
    EXPECT_FALSE(status.route_reason.empty());
    ASSERT_EQ(status.counters.bytes.size(), totals.size());
  }
  for (const auto& [carrier, total] : totals) {
    EXPECT_EQ(sender.counters.bytes.at(carrier).sent, total);
    EXPECT_EQ(sender.counters.bytes.at(carrier).received, 0U);
    EXPECT_EQ(receiver.counters.bytes.at(carrier).received, total);
  }
  EXPECT_EQ(sender.counters.messages_sent, 4U);
  EXPECT_EQ(receiver.counters.messages_received, 4U);
  EXPECT_EQ(receiver.counters.messages_sent, 0U);
}

TEST_P(Conformance, AllocatorsMakeTheReceivedTensors) {
  const auto into = [](const Tensor& arena) {
    return [arena](const TensorSpec& spec) {
      return Tensor::adopt(arena.data(), std::make_shared<Tensor>(arena), spec.shape, spec.dtype,
                           {}, arena.device());
    };
  };
  const Tensor of_world = blank(large);
  const Tensor of_receive = blank(large);
  WorldOptions hooked = options();
  hooked.allocator = into(of_world);
  const auto [host, member] = form_pair(hooked);

  const auto expect_in = [](const Tensor& arena, const Message& message, int number) {
    EXPECT_EQ(number_in(message), number);
    EXPECT_EQ(message.tensors.at(0).data(), arena.data());
  };
  for (const std::size_t bytes : {small, large}) {
    expect_in(of_world, carry(member, host, numbered(1, bytes)), 1);
    member.send(numbered(2, bytes), 0).detach();
    expect_in(of_receive, finish(host.recv(1, {.allocator = into(of_receive)})), 2);
  }
  for (const std::size_t bytes : {small, large}) {
    member.send(numbered(3, bytes), 0).detach();
    expect_in(of_world, finish(owner(host).manager().recv_any()), 3);
  }
}

TEST_P(Matching, AFailedAllocatorFailsTheReceiveAndLeavesNoGap) {
  const auto [host, member] = form_pair(options());
  const std::array<Allocator, 3> broken{
      [](const TensorSpec&) -> Tensor { throw std::runtime_error("the arena is full"); },
      [](const TensorSpec&) { return Tensor(); }, [](const TensorSpec&) { return blank(1); }};
  for (const std::size_t bytes : {small, large}) {
    Work<void> first = member.send(numbered(1, bytes), 0);
    Work<void> second = member.send(numbered(2, bytes), 0);
    for (const Allocator& allocator : broken) {
      const Error error = failure(host.recv(1, {.allocator = allocator}));
      EXPECT_TRUE(is(error, Errc::resource_exhausted, host, 1));
    }
    EXPECT_EQ(number_in(host.recv(1)), 1);
    EXPECT_EQ(number_in(host.recv(1)), 2);
    finish(first);
    finish(second);
  }
}

TEST_P(Conformance, AWrongCallFailsAndHarmsNothing) {
  const auto [host, member] = form_pair(options());
  for (const int rank : {member.rank(), -1, member.size()}) {
    const Error error = failure(member.send(numbered(1), rank));
    EXPECT_TRUE(is(error, Errc::invalid_argument));
    EXPECT_EQ(error.world, member.name());
    EXPECT_TRUE(contains(error.cause, std::to_string(rank)));
    EXPECT_TRUE(is(failure(member.recv(rank)), Errc::invalid_argument));
    EXPECT_TRUE(is(failure(member.recv_into(blank(small), rank)), Errc::invalid_argument));
    EXPECT_TRUE(is(member.evict(rank).error(), Errc::invalid_argument));
    EXPECT_FALSE(member.peer(rank));
    EXPECT_EQ(member.discard(rank, 0), 0U);
  }
  EXPECT_TRUE(is(failure(member.send({numbered(1), Tensor()}, 0)), Errc::invalid_argument));
  EXPECT_TRUE(is(failure(member.recv_into(Tensor(), 0)), Errc::invalid_argument));

  float value = 0;
  const Tensor on_gpu = Tensor::borrow(&value, {1}, float32, {}, {DeviceType::cuda, 1000});
  const Errc no_such_gpu = gpu_count() ? Errc::invalid_argument : Errc::unavailable;
  EXPECT_TRUE(is(failure(member.send(on_gpu, 0)), no_such_gpu));
  EXPECT_TRUE(is(failure(member.recv_into(on_gpu, 0)), no_such_gpu));

  talk(host, member);
  EXPECT_EQ(status_of(host, 1).queued_messages, 0U);
}

}  // namespace
}  // namespace manyworld::test
