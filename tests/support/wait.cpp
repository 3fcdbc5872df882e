// Implements the bounded waits.
#include "support/wait.hpp"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <thread>

namespace manyworld::test {
namespace {

template <class T>
Result<T> take(Work<T>& work, Where where) {
  if (!work.wait_for(patience)) give_up("the operation did not end", where);
  return work.wait();
}

template <class T>
Result<T> take_success(Work<T>& work, Where where) {
  Result<T> result = take(work, where);
  if (!result) {
    const Error& error = result.error();
    give_up("failed with " + std::string(to_string(error.code)) + ": " + error.message(), where);
  }
  return result;
}

template <class T>
Error take_error(Work<T>& work, Where where) {
  const Result<T> result = take(work, where);
  if (result) give_up("the operation succeeded, but should have failed", where);
  return result.error();
}

}  // namespace

void give_up(const std::string& why, Where where) {
  throw std::runtime_error(std::string(where.file) + ":" + std::to_string(where.line) + ": " + why);
}

void until(const std::function<bool()>& condition, Where where) {
  const auto deadline = std::chrono::steady_clock::now() + patience;
  for (Duration pause = 50us; !condition(); pause = std::min<Duration>(pause * 2, 2ms)) {
    if (std::chrono::steady_clock::now() > deadline) give_up("the condition never held", where);
    std::this_thread::sleep_for(pause);
  }
}

Result<void> outcome(Work<void>& work, Where where) { return take(work, where); }
Result<Message> outcome(Work<Message>& work, Where where) { return take(work, where); }

void finish(Work<void>& work, Where where) { take_success(work, where).value(); }
void finish(Work<void>&& work, Where where) { finish(work, where); }
void finish(std::vector<Work<void>>& works, Where where) {
  for (Work<void>& work : works) finish(work, where);
}
Message finish(Work<Message>& work, Where where) { return take_success(work, where).value(); }
Message finish(Work<Message>&& work, Where where) { return finish(work, where); }

Error failure(Work<void>& work, Where where) { return take_error(work, where); }
Error failure(Work<void>&& work, Where where) { return take_error(work, where); }
Error failure(Work<Message>& work, Where where) { return take_error(work, where); }
Error failure(Work<Message>&& work, Where where) { return take_error(work, where); }

Error thrown_by(const std::function<void()>& call, Where where) {
  try {
    call();
  } catch (const Exception& exception) {
    return exception.error();
  }
  give_up("the call returned, but should have thrown", where);
}

struct Latch::State {
  std::mutex mutex;
  std::condition_variable changed;
  bool arrived = false;
  bool open = false;
};

Latch::Latch() : state_(std::make_shared<State>()) {}

void Latch::pass() const {
  std::unique_lock lock(state_->mutex);
  state_->arrived = true;
  state_->changed.notify_all();
  state_->changed.wait_for(lock, 2 * patience, [this] { return state_->open; });
}

void Latch::await_arrival(Where where) const {
  std::unique_lock lock(state_->mutex);
  if (!state_->changed.wait_for(lock, patience, [this] { return state_->arrived; })) {
    give_up("nothing came to the latch", where);
  }
}

void Latch::open() const {
  const std::lock_guard lock(state_->mutex);
  state_->open = true;
  state_->changed.notify_all();
}

}  // namespace manyworld::test
