// Tests async_wait with each kind of completion token, and with contexts that stop or die first.
#include "manyworld/asio.hpp"

#include <gtest/gtest.h>

#include <asio/bind_cancellation_slot.hpp>
#include <asio/bind_executor.hpp>
#include <asio/cancellation_signal.hpp>
#include <asio/co_spawn.hpp>
#include <asio/detached.hpp>
#include <asio/io_context.hpp>
#include <asio/strand.hpp>
#include <asio/thread_pool.hpp>
#include <asio/use_awaitable.hpp>
#include <asio/use_future.hpp>
#include <chrono>
#include <future>
#include <memory>
#include <optional>
#include <vector>

#include "manyworld/manyworld.hpp"

namespace manyworld {
namespace {

using namespace std::chrono_literals;

constexpr auto patience = 30s;

int number_in(const Result<Message>& message) { return message->tensors.at(0).values<int>()[0]; }

class AsioAdaptor : public testing::Test {
 protected:
  void SetUp() override {
    receiver = left.join({.name = "w", .size = 2, .address = "127.0.0.1:0", .timeout = patience});
    sender = right.join(
        {.name = "w", .rank = 1, .size = 2, .address = receiver.address(), .timeout = patience});
    receiver.wait_ready({.timeout = patience}).wait().value();
    sender.wait_ready({.timeout = patience}).wait().value();
  }

  void send(int number) { sender.send(Tensor::of({number}), 0).wait().value(); }
  int receive() { return number_in(receiver.recv(1, {.timeout = patience}).wait()); }

  /// Returns once all earlier messages have reached the receiver, since the link keeps their order.
  void flush() {
    sender.send({}, 0, {.tag = 1}).wait().value();
    receiver.recv(1, {.tag = 1, .timeout = patience}).wait().value();
  }

  /// A handler that stores its result in `result` on `executor`.
  template <class Executor>
  auto store_on(const Executor& executor) {
    return asio::bind_executor(executor, [this](Result<Message> got) { result = std::move(got); });
  }
  auto store() { return store_on(context->get_executor()); }

  WorldManager left;
  WorldManager right;
  World receiver;
  World sender;
  std::optional<Result<Message>> result;
  asio::cancellation_signal signal;
  std::unique_ptr<asio::io_context> context = std::make_unique<asio::io_context>();
};

TEST_F(AsioAdaptor, CountsAsWorkUntilTheHandlerHasRun) {
  async_wait(receiver.recv(1), store());
  context->poll();
  EXPECT_FALSE(context->stopped());
  EXPECT_FALSE(result);

  send(7);
  context->run_for(patience);
  EXPECT_TRUE(context->stopped());
  EXPECT_EQ(number_in(result.value()), 7);
}

TEST_F(AsioAdaptor, NeverCompletesInsideTheCall) {
  send(7);
  Work<Message> work = receiver.recv(1);
  ASSERT_TRUE(work.wait_for(patience));
  asio::post(*context, [&] {
    async_wait(std::move(work), store());
    EXPECT_FALSE(result);
  });
  context->run_for(patience);
  EXPECT_EQ(number_in(result.value()), 7);
}

TEST_F(AsioAdaptor, RunsHandlersOnTheirStrand) {
  constexpr int count = 200;
  asio::thread_pool pool(3);
  const auto strand = asio::make_strand(pool);
  std::vector<int> numbers(count, -1);
  for (int& number : numbers) {
    async_wait(receiver.recv(1), asio::bind_executor(strand, [&](Result<Message> message) {
                 EXPECT_TRUE(strand.running_in_this_thread());
                 number = number_in(message);
               }));
  }
  for (int i = 0; i < count; ++i) send(i);
  pool.join();
  for (int i = 0; i < count; ++i) EXPECT_EQ(numbers[i], i);
}

TEST_F(AsioAdaptor, TakesAMoveOnlyCallbackWithoutAnExecutor) {
  std::promise<int> promise;
  std::future<int> number = promise.get_future();
  async_wait(receiver.recv(1), [answer = std::move(promise)](Result<Message> message) mutable {
    answer.set_value(number_in(message));
  });
  send(7);
  ASSERT_EQ(number.wait_for(patience), std::future_status::ready);
  EXPECT_EQ(number.get(), 7);
}

TEST_F(AsioAdaptor, GivesFutures) {
  std::future<Result<Message>> received = async_wait(left.recv_any(), asio::use_future);
  std::future<Result<void>> sent = async_wait(sender.send(Tensor::of({7}), 0), asio::use_future);
  EXPECT_TRUE(sent.get());
  EXPECT_EQ(number_in(received.get()), 7);
}

TEST_F(AsioAdaptor, DeliversErrorsAsResults) {
  const auto code_of = [](auto work) {
    return async_wait(std::move(work), asio::use_future).get().error().code;
  };
  EXPECT_EQ(code_of(receiver.recv(1, {.timeout = 1ms})), Errc::timeout);
  EXPECT_EQ(code_of(receiver.recv(2)), Errc::invalid_argument);
  EXPECT_EQ(code_of(Work<Message>()), Errc::invalid_argument);

  Work<void> taken = receiver.wait_ready();
  ASSERT_TRUE(taken.wait());
  EXPECT_EQ(code_of(std::move(taken)), Errc::invalid_argument);

  async_wait(receiver.recv(1), store());
  left.close().value();
  context->run_for(patience);
  EXPECT_EQ(result.value().error().code, Errc::closed);
}

TEST_F(AsioAdaptor, CancellingLeavesNoTrace) {
  using Type = asio::cancellation_type;
  for (const Type type : {Type::terminal, Type::partial, Type::total}) {
    result.reset();
    async_wait(receiver.recv(1), asio::bind_cancellation_slot(signal.slot(), store()));
    signal.emit(type);
    context->restart();
    context->run_for(patience);
    EXPECT_EQ(result.value().error().code, Errc::cancelled);
  }
  send(7);
  EXPECT_EQ(receive(), 7);
}

TEST_F(AsioAdaptor, CancellingAfterTheMatchDeliversTheMessage) {
  async_wait(receiver.recv(1), asio::bind_cancellation_slot(signal.slot(), store()));
  send(7);
  flush();
  signal.emit(asio::cancellation_type::terminal);
  context->run_for(patience);
  EXPECT_EQ(number_in(result.value()), 7);
  signal.emit(asio::cancellation_type::terminal);  // Harmless once the wait is over.
}

TEST_F(AsioAdaptor, AStoppedContextKeepsTheMessageForItsRestart) {
  async_wait(receiver.recv(1), store());
  context->stop();
  send(7);
  flush();
  context->run();
  EXPECT_FALSE(result);
  context->restart();
  context->run_for(patience);
  EXPECT_EQ(number_in(result.value()), 7);
}

TEST_F(AsioAdaptor, DestroyingTheContextDropsTheHandlerAndTheReceive) {
  auto captured = std::make_shared<int>();
  const std::weak_ptr<int> watched = captured;
  async_wait(receiver.recv(1),
             asio::bind_executor(*context, [held = std::move(captured)](Result<Message>) {
               ADD_FAILURE() << "the handler of a destroyed context ran";
             }));
  context.reset();
  EXPECT_TRUE(watched.expired());
  send(7);
  EXPECT_EQ(receive(), 7);
}

TEST_F(AsioAdaptor, DestroyingTheContextPutsMessagesBackInOrder) {
  for (int i = 0; i < 4; ++i) async_wait(receiver.recv(1), store());
  for (int i = 0; i < 3; ++i) send(i);
  flush();
  context.reset();
  EXPECT_FALSE(result);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(receive(), i);
}

TEST_F(AsioAdaptor, NoMessageIsLostWhenItRacesWithTheContextsEnd) {
  for (int i = 0; i < 500; ++i) {
    result.reset();
    context = std::make_unique<asio::io_context>();
    async_wait(receiver.recv(1), store_on(asio::make_strand(*context)));
    send(i);
    context->run_for(std::chrono::microseconds(i % 50 * 4));
    context.reset();
    ASSERT_EQ(result ? number_in(*result) : receive(), i);
  }
}

// Asio 1.22 finds no coroutines under Clang with libstdc++.
#ifdef ASIO_HAS_CO_AWAIT

asio::awaitable<void> echo(World world, int rounds) {
  for (int i = 0; i < rounds; ++i) {
    const Result<Message> request = co_await async_wait(world.recv(1), asio::use_awaitable);
    (co_await async_wait(request->from.send(request->tensors), asio::use_awaitable)).value();
  }
}

asio::awaitable<void> ask(World world, int rounds, std::vector<int>& answers) {
  for (int i = 0; i < rounds; ++i) {
    // GCC 12.2 corrupts the heap here if the default options of `send` are written with braces.
    const Tensor question = Tensor::of({i});
    (co_await async_wait(world.send(question, 0), asio::use_awaitable)).value();
    answers.push_back(number_in(co_await async_wait(world.recv(0), asio::use_awaitable)));
  }
}

asio::awaitable<void> receive_into(World world, std::optional<Result<Message>>& result) {
  result = co_await async_wait(world.recv(1), asio::use_awaitable);
}

TEST_F(AsioAdaptor, TwoCoroutinesTalkOnOneThread) {
  std::vector<int> answers;
  asio::co_spawn(*context, echo(receiver, 4), asio::detached);
  asio::co_spawn(*context, ask(sender, 4, answers), asio::detached);
  context->run_for(patience);
  EXPECT_EQ(answers, (std::vector<int>{0, 1, 2, 3}));
}

TEST_F(AsioAdaptor, CancellingACoroutineCancelsItsReceive) {
  asio::co_spawn(*context, receive_into(receiver, result),
                 asio::bind_cancellation_slot(signal.slot(), asio::detached));
  context->poll();
  signal.emit(asio::cancellation_type::terminal);
  context->run_for(patience);
  EXPECT_EQ(result.value().error().code, Errc::cancelled);
}

TEST_F(AsioAdaptor, DestroyingTheContextUnderACoroutineKeepsTheMessage) {
  asio::co_spawn(*context, receive_into(receiver, result), asio::detached);
  context->poll();
  send(7);
  flush();
  context.reset();
  EXPECT_FALSE(result);
  EXPECT_EQ(receive(), 7);
}

#endif

}  // namespace
}  // namespace manyworld
