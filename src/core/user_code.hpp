// Keeps the program's destructors off the control thread and out of the library's locks.
#pragma once

#include <memory>
#include <mutex>
#include <utility>

namespace manyworld::detail {

/// While one lives, this thread must not run code that could block, such as a deleter that wants
/// the GIL.
class NoUserCode {
 public:
  NoUserCode() noexcept { ++own_depth_; }
  NoUserCode(const NoUserCode&) = delete;
  NoUserCode& operator=(const NoUserCode&) = delete;
  ~NoUserCode() { --own_depth_; }

  static bool active() noexcept { return depth != 0; }

 private:
  static inline thread_local int depth = 0;
  /// In a shared library, each look-up of a thread-local is a call.
  int& own_depth_ = depth;
};

/// A lock on a mutex that the control thread also takes.
class Lock {
 public:
  [[gnu::always_inline]] explicit Lock(std::mutex& mutex) : mutex_(mutex) { mutex_.lock(); }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  [[gnu::always_inline]] ~Lock() { mutex_.unlock(); }

  /// Runs `function` with the mutex released.
  template <class F>
  auto unlocked(F&& function) {
    struct Relock {
      std::mutex& mutex;
      ~Relock() { mutex.lock(); }
    };
    mutex_.unlock();
    const Relock relock{mutex_};
    return std::forward<F>(function)();
  }

 private:
  NoUserCode guard_;
  std::mutex& mutex_;
};

/// Drops `owner` here if that is allowed, and otherwise on a worker.
void dispose(std::shared_ptr<const void> owner) noexcept;

/// Shares a value of the program's, such as a callback, whose destructor goes through `dispose`.
template <class T>
std::shared_ptr<const T> share_user_value(T value) {
  auto owner = std::make_shared<const T>(std::move(value));
  const T* pointer = owner.get();
  return {pointer, [owner = std::move(owner)](const T*) mutable { dispose(std::move(owner)); }};
}

}  // namespace manyworld::detail
