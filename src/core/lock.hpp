// The library's mutexes, and what a thread must not do while it holds one.
#pragma once

#include <mutex>
#include <utility>

// Clang's -Wthread-safety checks these. Other compilers ignore them.
#if defined(__clang__)
#define MW_THREAD_SAFETY(attribute) __attribute__((attribute))
#else
#define MW_THREAD_SAFETY(attribute)
#endif
/// For a field that may be used only with `mutex` held.
#define MW_GUARDED_BY(mutex) MW_THREAD_SAFETY(guarded_by(mutex))
/// For a function or lambda whose caller holds `mutex`.
#define MW_REQUIRES(mutex) MW_THREAD_SAFETY(requires_capability(mutex))
/// For a function that takes `mutex` itself.
#define MW_EXCLUDES(mutex) MW_THREAD_SAFETY(locks_excluded(mutex))

namespace manyworld::detail {

struct ThreadState {
  int locks_held = 0;
  int no_user_code_scopes = 0;
  /// The workers to start once this thread has released its last lock.
  int deferred_worker_starts = 0;
};

inline constinit thread_local ThreadState this_thread_state;

/// Starts the workers that `run_on_worker` put off because this thread held a Lock.
void start_deferred_workers() noexcept;

/// While one lives, or a Lock does, this thread must not run code that could block, such as a
/// deleter that wants the GIL.
class NoUserCode {
 public:
  NoUserCode() noexcept { ++thread_.no_user_code_scopes; }
  NoUserCode(const NoUserCode&) = delete;
  NoUserCode& operator=(const NoUserCode&) = delete;
  ~NoUserCode() { --thread_.no_user_code_scopes; }

  static bool active() noexcept {
    return this_thread_state.no_user_code_scopes != 0 || this_thread_state.locks_held != 0;
  }

 private:
  /// In a shared library, each look-up of a thread-local is a call.
  ThreadState& thread_ = this_thread_state;
};

/// A mutex that the control thread also takes. Only a Lock can take it.
class MW_THREAD_SAFETY(capability("mutex")) Mutex {
  friend class Lock;
  std::mutex mutex_;
};

class MW_THREAD_SAFETY(scoped_lockable) Lock {
 public:
  [[gnu::always_inline]] explicit Lock(Mutex& mutex) MW_THREAD_SAFETY(acquire_capability(mutex))
      : mutex_(mutex.mutex_) {
    acquire();
  }
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  [[gnu::always_inline]] ~Lock() MW_THREAD_SAFETY(release_capability()) { release(); }

  /// Runs `function` with the mutex released. It still must not run the program's code.
  template <class F>
  auto unlocked(F&& function) {
    struct Relock {
      Lock& lock;
      ~Relock() { lock.acquire(); }
    };
    const NoUserCode guard;
    release();
    const Relock relock{*this};
    return std::forward<F>(function)();
  }

 private:
  [[gnu::always_inline]] void acquire() {
    mutex_.lock();
    ++thread_.locks_held;
  }
  [[gnu::always_inline]] void release() noexcept {
    mutex_.unlock();
    if (--thread_.locks_held == 0 && thread_.deferred_worker_starts != 0) start_deferred_workers();
  }

  ThreadState& thread_ = this_thread_state;
  std::mutex& mutex_;
};

}  // namespace manyworld::detail
