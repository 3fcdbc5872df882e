// Bounded waits for operations and conditions. Each throws, naming its caller, rather than hang.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "manyworld/manyworld.hpp"

namespace manyworld::test {

using namespace std::chrono_literals;

#if defined(MANYWORLD_TEST_SANITIZED)
inline constexpr bool sanitized = true;
#else
inline constexpr bool sanitized = false;
#endif

/// How long a test waits for something that must happen. It only catches hangs.
inline constexpr Duration patience = sanitized ? 60s : 30s;
/// How long a test waits for something that must not happen.
inline constexpr Duration moment = 30ms;
/// A watchdog timeout that no wait outlasts, so a loss that is seen had some other cause.
inline constexpr Duration long_timeout = 10 * patience;
/// A watchdog timeout for tests of freezes. It is long enough for a healthy member on a busy
/// machine.
inline constexpr Duration short_timeout = sanitized ? 2s : 1s;

/// A place in a test's source.
struct Where {
  static Where here(const char* file = __builtin_FILE(), int line = __builtin_LINE()) {
    return {file, line};
  }
  const char* file;
  int line;
};

/// Fails the test by throwing.
[[noreturn]] void give_up(const std::string& why, Where where = Where::here());

/// Polls until `condition` holds.
void until(const std::function<bool()>& condition, Where where = Where::here());

/// The result of an operation that must end.
Result<void> outcome(Work<void>& work, Where where = Where::here());
Result<Message> outcome(Work<Message>& work, Where where = Where::here());

/// The value of an operation that must succeed.
void finish(Work<void>& work, Where where = Where::here());
void finish(Work<void>&& work, Where where = Where::here());
void finish(std::vector<Work<void>>& works, Where where = Where::here());
Message finish(Work<Message>& work, Where where = Where::here());
Message finish(Work<Message>&& work, Where where = Where::here());

/// The error of an operation that must fail.
Error failure(Work<void>& work, Where where = Where::here());
Error failure(Work<void>&& work, Where where = Where::here());
Error failure(Work<Message>& work, Where where = Where::here());
Error failure(Work<Message>&& work, Where where = Where::here());

/// The error of a call that must throw Exception.
Error thrown_by(const std::function<void()>& call, Where where = Where::here());

/// Holds up library callbacks until the test lets them go. Copies are the same latch.
class Latch {
 public:
  Latch();

  /// Blocks until the latch is open, or for longer than any wait in a test.
  void pass() const;
  /// Waits until some thread has called `pass`.
  void await_arrival(Where where = Where::here()) const;
  void open() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace manyworld::test
