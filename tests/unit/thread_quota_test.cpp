// Serial queues that take turns on a few threads.
#include "core/thread_quota.hpp"

#include <gtest/gtest.h>

#include <future>

#include "core/user_code.hpp"
#include "core/workers.hpp"

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

class OneThread : public testing::Test {
 protected:
  [[nodiscard]] std::shared_ptr<SerialQueue> queue() const {
    return std::make_shared<SerialQueue>(activity, nullptr, quota);
  }
  /// Takes the thread until `release`.
  void block() {
    queue()->post([opened = gate.get_future().share()] { opened.wait(); });
  }
  void release() {
    gate.set_value();
    activity->wait_idle(deadline_after(30s));
  }

  std::shared_ptr<Activity> activity = std::make_shared<Activity>();
  std::shared_ptr<ThreadQuota> quota = std::make_shared<ThreadQuota>(1);
  std::promise<void> gate;
};

TEST_F(OneThread, QueuesTakeTurnsJobByJobAndKeepTheirOrder) {
  block();
  std::string order;
  for (const std::string_view jobs : {"abc", "12", "X"}) {
    const auto own = queue();
    for (const char job : jobs) own->post([&order, job] { order += job; });
  }
  release();
  EXPECT_EQ(order, "a1Xb2c");
}

TEST_F(OneThread, AJobThatWaitsForTheOthersLetsThemRun) {
  block();
  std::atomic<int> started = 0;
  std::promise<int> seen_by_first;
  queue()->post([&] {
    activity->wait_idle(deadline_after(30s));
    seen_by_first.set_value(started);
  });
  // These wait too, and must neither hold each other up nor get a thread each.
  for (int i = 0; i < 200; ++i) {
    queue()->post([&started, all = activity] {
      ++started;
      all->wait_idle(deadline_after(30s));
    });
  }
  release();
  EXPECT_EQ(seen_by_first.get_future().get(), 200);
}

TEST_F(OneThread, AWorldIsNotRefusedBecauseItsDeletersWaitBehindAnothersCallback) {
  block();
  const auto deleters = std::make_shared<DeleterQueue>(quota);
  std::promise<void> deleted;
  {
    const NoUserCode guard;
    deleters->dispose({&deleted, [](std::promise<void>* own) { own->set_value(); }},
                      DeleterQueue::max_bytes_if_blocked);
  }
  const std::future<void> gone = deleted.get_future();
  EXPECT_EQ(gone.wait_for(30ms), std::future_status::timeout);
  const TimePoint deadline = deadline_after(30s);
  while (gone.wait_for(10ms) == std::future_status::timeout && Clock::now() < deadline) {
    EXPECT_NO_THROW(deleters->require_room());
  }
  EXPECT_EQ(gone.wait_for(0s), std::future_status::ready);
  release();
}

}  // namespace
}  // namespace manyworld::detail
