// The small parts of the core: text, the buffer pool, serial queues, Result and Work.
#include <gtest/gtest.h>

#include <cerrno>
#include <future>
#include <numeric>
#include <stdexcept>
#include <thread>

#include "core/buffer_pool.hpp"
#include "core/operation.hpp"
#include "core/text.hpp"
#include "core/user_code.hpp"
#include "core/workers.hpp"
#include "wire_peer.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;
using namespace std::string_view_literals;

/// A value that another thread sets, and that may outlive the test.
template <class T>
class Signal {
 public:
  void set(T value) const { promise_->set_value(std::move(value)); }
  T get() const {
    if (future_.wait_for(patience) != std::future_status::ready) {
      throw std::runtime_error("a signal never came");
    }
    return future_.get();
  }

 private:
  std::shared_ptr<std::promise<T>> promise_ = std::make_shared<std::promise<T>>();
  std::shared_future<T> future_ = promise_->get_future().share();
};

TEST(Text, JoinsNumbersDurationsAndShapes) {
  EXPECT_EQ(cat("rank ", -1, " of ", UINT64_MAX), "rank -1 of 18446744073709551615");
  EXPECT_EQ(cat(Duration(1960ms), ", ", Duration(150ms), ", ", Duration(20us)),
            "2.0 s, 150 ms, 20 us");
  EXPECT_EQ(cat(Shape{2, 3}, Shape{}), "[2, 3][]");
}

TEST(Text, PrintableKeepsUtf8AndEscapesControlCharacters) {
  EXPECT_EQ(printable("größe 世界 🌍"), "größe 世界 🌍");
  EXPECT_EQ(printable("a\n\0\x1b\x7f"sv), R"(a\x0a\x00\x1b\x7f)");
  EXPECT_EQ(printable("\xc2\x9b"), R"(\xc2\x9b)");
}

TEST(Text, PrintableEscapesWhatIsNotUtf8) {
  EXPECT_EQ(printable("\xff\x80"), R"(\xff\x80)");
  EXPECT_EQ(printable("\xe4\xb8"), R"(\xe4\xb8)");
  EXPECT_EQ(printable("\xe0\x80\x8a"), R"(\xe0\x80\x8a)") << "overlong";
  EXPECT_EQ(printable("\xed\xa0\x80"), R"(\xed\xa0\x80)") << "a surrogate";
  EXPECT_EQ(printable("\xf4\x90\x80\x80"), R"(\xf4\x90\x80\x80)") << "beyond Unicode";
}

TEST(Text, QuotingCutsLongTextShort) {
  EXPECT_EQ(detail::quoted("a\tb"), R"("a\x09b")");
  const std::string text = detail::quoted(std::string(100'000, 'x'));
  EXPECT_LT(text.size(), 1000U);
  EXPECT_TRUE(text.ends_with("...\""));
}

TEST(Text, TrimsLowersAndClassifies) {
  EXPECT_EQ(trimmed(" \ta b\r\n"), "a b");
  EXPECT_EQ(trimmed("  "), "");
  EXPECT_EQ(lowercase("GLOO-Ä"), "gloo-Ä");
  EXPECT_EQ(errno_code(EMFILE, Errc::internal), Errc::resource_exhausted);
  EXPECT_EQ(errno_code(EINVAL, Errc::internal), Errc::internal);
}

// NOLINTNEXTLINE(misc-no-recursion): it is the definition.
bool matches_by_definition(std::string_view pattern, std::string_view text) {
  if (pattern.empty()) return text.empty();
  const bool star = pattern[0] == '*';
  if (star && matches_by_definition(pattern.substr(1), text)) return true;
  if (text.empty() || !(star || pattern[0] == '?' || pattern[0] == text[0])) return false;
  return matches_by_definition(pattern.substr(star ? 0 : 1), text.substr(1));
}

std::vector<std::string> all_words(std::string_view alphabet, std::size_t longest) {
  std::vector<std::string> words{""};
  for (std::size_t i = 0; words[i].size() < longest; ++i) {
    for (const char letter : alphabet) words.push_back(words[i] + letter);
  }
  return words;
}

TEST(Pattern, AgreesWithTheDefinitionOnEveryShortCase) {
  const std::vector<std::string> texts = all_words("a/*", 4);
  for (const std::string& pattern : all_words("a/*?", 4)) {
    for (const std::string& text : texts) {
      ASSERT_EQ(matches_pattern(pattern, text), matches_by_definition(pattern, text))
          << pattern << " against " << text;
    }
  }
}

TEST(Pattern, ManyStarsDoNotTakeExponentialTime) {
  std::string pattern;
  for (int i = 0; i < 100; ++i) pattern += "*a";
  EXPECT_FALSE(matches_pattern(pattern + "b", std::string(255, 'a')));
}

/// Fresh pages are zero, so a mark tells a reused buffer from a new one.
class Pool : public testing::Test {
 protected:
  static constexpr std::size_t size = BufferPool::smallest;

  static char& mark(const std::shared_ptr<void>& buffer) {
    return *static_cast<char*>(buffer.get());
  }
  std::shared_ptr<void> take_marked(std::size_t bytes, char value) {
    std::shared_ptr<void> buffer = pool->take(bytes);
    mark(buffer) = value;
    return buffer;
  }

  std::shared_ptr<BufferPool> pool = std::make_shared<BufferPool>(2 * size);
};

TEST_F(Pool, ReusesAFreedBufferForASimilarSizeOnly) {
  take_marked(size + 1, 'a');
  EXPECT_EQ(mark(pool->take(3 * size)), 0);
  const auto held = pool->take(size + 100);
  EXPECT_EQ(mark(held), 'a');
  EXPECT_EQ(mark(pool->take(size + 100)), 0);
}

TEST_F(Pool, KeepsTheNewestUpToItsLimit) {
  std::vector buffers{take_marked(size, 'a'), take_marked(size, 'b'), take_marked(size, 'c')};
  for (auto& buffer : buffers) buffer.reset();
  std::string marks;
  for (auto& buffer : buffers) marks += mark(buffer = pool->take(size));
  EXPECT_EQ(marks, "cb\0"sv);
}

TEST_F(Pool, FreesWhatHasLainUnused) {
  const TimePoint start = Clock::now();
  take_marked(size, 'a');
  pool->age(start);
  EXPECT_EQ(mark(pool->take(size)), 'a');
  pool->age(Clock::now() + 1min);
  EXPECT_EQ(mark(pool->take(size)), 0);
}

TEST_F(Pool, KeepsNothingOnceClosedAndIsOutlivedByItsBuffers) {
  const auto survivor = take_marked(size, 'a');
  take_marked(size, 'b');
  EXPECT_NE(pool->close(), nullptr);
  take_marked(size, 'c');
  EXPECT_EQ(mark(pool->take(size)), 0);
  pool.reset();
  EXPECT_EQ(mark(survivor), 'a');
}

TEST(SerialQueue, RunsJobsInOrderAndSurvivesOnesThatThrow) {
  const auto activity = std::make_shared<Activity>();
  std::vector<int> seen;
  const auto queue = std::make_shared<SerialQueue>(
      activity, [&](const std::string& what) { seen.push_back(std::stoi(what)); });
  std::vector<int> expected(1000);
  std::iota(expected.begin(), expected.end(), 0);
  for (const int i : expected) {
    queue->post([&seen, i] {
      if (i % 100 == 0) throw std::runtime_error(cat(i));
      seen.push_back(i);
    });
  }
  activity->wait_idle(deadline_after(patience));
  EXPECT_EQ(seen, expected);
}

TEST(SerialQueue, ABlockedQueueHoldsUpNoOther) {
  const Signal<bool> second_ran;
  const Signal<bool> first_saw_it;
  std::make_shared<SerialQueue>()->post([=] { first_saw_it.set(second_ran.get()); });
  std::make_shared<SerialQueue>()->post([=] { second_ran.set(true); });
  EXPECT_TRUE(first_saw_it.get());
}

TEST(SerialQueue, AJobMayPostToItsQueueAndWaitForTheOthers) {
  const auto activity = std::make_shared<Activity>();
  const auto queue = std::make_shared<SerialQueue>(activity, nullptr);
  const Signal<bool> finished;
  queue->post([=] {
    activity->wait_idle(deadline_after(2 * patience));
    queue->post([=] { finished.set(true); });
  });
  EXPECT_TRUE(finished.get());
}

TEST(UserCode, ADeleterNeverRunsUnderALock) {
  const Signal<std::thread::id> deleted_on;
  float value = 0;
  std::shared_ptr<void> owner(&value, [=](void*) { deleted_on.set(std::this_thread::get_id()); });
  Tensor tensor = Tensor::adopt(&value, std::move(owner), {}, float32);
  Mutex mutex;
  {
    const Lock lock(mutex);
    tensor = {};
  }
  EXPECT_NE(deleted_on.get(), std::this_thread::get_id());
}

TEST(Result, HoldsAMoveOnlyValue) {
  Result<std::unique_ptr<int>> result = std::make_unique<int>(7);
  ASSERT_TRUE(result);
  EXPECT_THROW(static_cast<void>(result.error()), std::bad_variant_access);
  EXPECT_EQ(*std::move(result).value(), 7);
}

TEST(Result, AskingAnErrorForItsValueThrowsIt) {
  const Error error{.code = Errc::peer_lost, .world = "left", .rank = 1, .cause = "gone"};
  const Result<int> result = error;
  EXPECT_EQ(result.value_or(3), 3);
  EXPECT_THROW(static_cast<void>(*result), Exception);
  try {
    Result<void>(error).value();
    FAIL() << "value() returned";
  } catch (const Exception& thrown) {
    EXPECT_EQ(thrown.code(), Errc::peer_lost);
    EXPECT_STREQ(thrown.what(), R"(world "left": gone)");
  }
}

/// An operation that the test ends, and that notes what its Work asks of it.
class Probe final : public OperationOf<int> {
 public:
  void end_with(int result) {
    value = result;
    succeed();
  }

  std::string calls;

 private:
  void request_cancel() override { calls += "cancel "; }
  void abandon(bool detached) override { calls += detached ? "detach " : "drop "; }
};

class Handle : public testing::Test {
 protected:
  Ref<Probe> probe{*new Probe};
  Work<int> work{probe.get()};
};

TEST_F(Handle, TheResultIsTakenOnce) {
  EXPECT_FALSE(work.wait_for(1ms));
  probe->end_with(7);
  EXPECT_TRUE(work.done());
  work.cancel();
  EXPECT_EQ(work.wait().value(), 7);
  EXPECT_EQ(work.wait().error().code, Errc::invalid_argument);
  EXPECT_THROW(work.on_done([](Result<int>) {}), Exception);
  work = {};
  EXPECT_EQ(probe->calls, "");
}

TEST_F(Handle, AWaiterIsWokenByAnotherThread) {
  const std::jthread ender([&] { probe->end_with(7); });
  EXPECT_EQ(work.wait().value(), 7);
}

TEST_F(Handle, MovingPassesTheOperationOnAndDroppingAbandonsIt) {
  Work<int> moved = std::move(work);
  moved.cancel();
  moved = {};
  EXPECT_EQ(probe->calls, "cancel drop ");
}

TEST_F(Handle, ADetachedOneIsEmpty) {
  work.detach();
  work.cancel();
  EXPECT_FALSE(work.valid());
  EXPECT_EQ(work.wait().error().code, Errc::invalid_argument);
  EXPECT_EQ(probe->calls, "detach ");
}

TEST_F(Handle, ACallbackOutlivesTheWork) {
  const Signal<int> got;
  work.on_done([=](Result<int> result) { got.set(result.value()); });
  work = {};
  probe->end_with(7);
  EXPECT_EQ(got.get(), 7);
  EXPECT_EQ(probe->calls, "");
}

TEST_F(Handle, OnReadyRunsElsewhereAndLeavesTheResult) {
  probe->end_with(7);
  const Signal<std::thread::id> ran_on;
  work.on_ready([=] { ran_on.set(std::this_thread::get_id()); });
  EXPECT_NE(ran_on.get(), std::this_thread::get_id());
  EXPECT_THROW(work.on_ready([] {}), Exception);
  EXPECT_EQ(work.wait().value(), 7);
}

}  // namespace
}  // namespace manyworld::detail
