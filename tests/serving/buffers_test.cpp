// Callers and handlers may reuse their buffers at once, unless they ask to borrow.
#include "fixture.hpp"

namespace manyworld::test {
namespace {

constexpr int burst = 24;
/// One that travels with its header, one that waits for its receive, and one of many chunks.
constexpr std::array sizes{small, 100 * kib, large};

/// Writes each answer into the same buffer. The request's tag is the number to write.
Handler reusing_one_buffer(std::size_t bytes) {
  return [buffer = blank(bytes)](const Message& input) {
    write_pattern(buffer.bytes(), static_cast<int>(input.tag));
    return Message{{buffer}};
  };
}

TEST_F(Serving, ACallerMayRefillItsBufferAsSoonAsSubmitReturns) {
  lead();
  add(gated());
  for (const std::size_t bytes : sizes) {
    const Tensor buffer = blank(bytes);
    std::vector<Work<Message>> works(burst);
    for (int i = 0; i < burst; ++i) {
      write_pattern(buffer.bytes(), i);
      works[i] = pool->submit({{buffer}});
    }
    latch.open();
    for (int i = 0; i < burst; ++i) EXPECT_EQ(number_in(works[i]), i) << bytes << " bytes";
  }
}

TEST_F(Serving, ARetrySendsWhatWasSubmittedThoughItsBufferHasChanged) {
  lead();
  Runner& doomed = add(gated());
  const Tensor buffer = Tensor::of<int>({1, 2, 3, 4});
  Work<Message> work = pool->submit({{buffer.view({2}, {2})}});
  latch.await_arrival();
  fill_bytes(buffer, 0);
  add(echo);
  doomed.replica.close();
  EXPECT_TRUE(same_values(finish(work).tensors.at(0), Tensor::of<int>({1, 3})));
}

TEST_F(Serving, AHandlerMayReuseItsOutputInAnyStage) {
  for (const int stages : {1, 2}) {
    for (const std::size_t bytes : sizes) {
      runners.clear();
      lead({.stages = stages});
      add(reusing_one_buffer(bytes));
      if (stages == 2) add(echo, {.stage = 1});
      std::vector<Work<Message>> works(burst);
      for (int i = 0; i < burst; ++i) works[i] = pool->submit({.tag = static_cast<Tag>(i)});
      for (int i = 0; i < burst; ++i) EXPECT_EQ(number_in(works[i]), i) << bytes << " bytes";
    }
  }
}

TEST_F(Serving, ALoneOutputIsNotOverwrittenByARequestThatComesWhileItIsSent) {
  const Latch fetching;
  lead({.world = {.allocator = [fetching](const TensorSpec& spec) {
          fetching.pass();
          return Tensor::empty(spec.shape, spec.dtype);
        }}});
  add(reusing_one_buffer(large));
  Work<Message> first = pool->submit({.tag = 1});
  fetching.await_arrival();
  Work<Message> second = pool->submit({.tag = 2});
  EXPECT_FALSE(second.wait_for(moment));
  fetching.open();
  EXPECT_EQ(number_in(first), 1);
  EXPECT_EQ(number_in(second), 2);
}

TEST_F(Serving, BorrowedTensorsAreReadWhenTheyAreSent) {
  const Latch fetching;
  lead({.world = {.allocator = [fetching](const TensorSpec& spec) {
          fetching.pass();
          return Tensor::empty(spec.shape, spec.dtype);
        }}});
  const Tensor input = numbered(1);
  Work<Message> first = pool->submit({{input}}, {.borrow = true});
  Work<Message> second = pool->submit({{numbered(3)}});
  write_pattern(input.bytes(), 2);

  const Tensor output = blank(large);
  add(
      [&](const Message& request) {
        write_pattern(output.bytes(), number_in(request));
        ++runs;
        return Message{{output}, static_cast<Tag>(number_in(request))};
      },
      {}, {.borrow = true});
  until([&] { return runs == 2; });
  fetching.open();
  const Message result = finish(first);
  EXPECT_EQ(result.tag, 2);
  EXPECT_EQ(number_in(result), 3);
  finish(second);
}

TEST_F(Serving, NothingReadsABorrowedTensorOnceItsRequestHasBeenCancelled) {
  lead();
  add([&](const Message& input) {
    runs += all_bytes_are(input.tensors.at(0), 1) ? 0 : 1;
    return Message();
  });
  finish(pool->wait_ready());
  const Tensor buffer = blank(4 * large);
  for (int round = 0; round < 20; ++round) {
    fill_bytes(buffer, 1);
    Work<Message> work = pool->submit({{buffer}}, {.borrow = true});
    static_cast<void>(work.wait_for(round * 50us));
    work.cancel();
    static_cast<void>(outcome(work));
    fill_bytes(buffer, 2);
  }
  until([&] { return pool->status().replicas.at(0).load == 0; });
  EXPECT_EQ(runs, 0);
  EXPECT_EQ(pool->status().replicas_lost, 0);
}

TEST_F(Serving, ATensorThatCannotBeSentIsRefusedBeforeItIsCopied) {
  const Tensor huge = numbered(1).view({std::int64_t{1} << 50U}, {0});
  const Error error = failure(lead().submit({{huge}}));
  EXPECT_TRUE(is(error, Errc::too_large));
  EXPECT_TRUE(contains(error.cause, "max_message_bytes"));
}

TEST(TensorCopier, ReusesTheMemoryOfADroppedCopyAndNotOfALiveOne) {
  const TensorCopier copier(64 * mib);
  const Tensor kept = copier.copy(numbered(1, large));
  const void* dropped = copier.copy(numbered(2, large)).data();
  const Tensor next = copier.copy(numbered(3, large));
  EXPECT_EQ(next.data(), dropped);
  EXPECT_EQ(number_in(kept), 1);
  EXPECT_EQ(number_in(next), 3);
}

}  // namespace
}  // namespace manyworld::test
