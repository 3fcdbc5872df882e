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
/// For a factory, which sets guarded fields before any other thread can see the object.
#define MW_NOT_SHARED_YET MW_THREAD_SAFETY(no_thread_safety_analysis)

namespace manyworld::detail {

struct ThreadState {
  int critical_sections = 0;
  int no_user_code_scopes = 0;
  /// The workers to start once this thread has left its last critical section.
  int deferred_worker_starts = 0;
};

inline constinit thread_local ThreadState this_thread_state;

/// Starts the workers that `run_on_worker` put off because this thread was in a critical section.
void start_deferred_workers() noexcept;

/// While one lives, or a CriticalSection does, this thread must not run code that could block, such
/// as a deleter that wants the GIL.
class NoUserCode {
 public:
  NoUserCode() noexcept { ++thread_.no_user_code_scopes; }
  NoUserCode(const NoUserCode&) = delete;
  NoUserCode& operator=(const NoUserCode&) = delete;
  ~NoUserCode() { --thread_.no_user_code_scopes; }

  static bool active() noexcept {
    return this_thread_state.no_user_code_scopes != 0 || this_thread_state.critical_sections != 0;
  }

 private:
  /// In a shared library, each look-up of a thread-local is a call.
  ThreadState& thread_ = this_thread_state;
};

/// A time in which other threads may be waiting for this one, so it starts no thread and runs none
/// of the program's code. Every Lock has one.
class CriticalSection {
 public:
  [[gnu::always_inline]] CriticalSection() noexcept { ++thread_.critical_sections; }
  CriticalSection(const CriticalSection&) = delete;
  CriticalSection& operator=(const CriticalSection&) = delete;
  [[gnu::always_inline]] ~CriticalSection() {
    if (--thread_.critical_sections == 0 && thread_.deferred_worker_starts != 0) {
      start_deferred_workers();
    }
  }

 private:
  ThreadState& thread_ = this_thread_state;
};

/// A mutex that the control thread also takes. Only a Lock or a BareLock can take it.
class MW_THREAD_SAFETY(capability("mutex")) Mutex {
  friend class BareLock;
  std::mutex mutex_;
};

/// A lock for a caller that has a CriticalSection of its own around it.
class BareLock {
 public:
  [[gnu::always_inline]] BareLock(Mutex& mutex, const CriticalSection& /*around*/)
      : mutex_(mutex.mutex_) {
    mutex_.lock();
  }
  BareLock(const BareLock&) = delete;
  BareLock& operator=(const BareLock&) = delete;
  [[gnu::always_inline]] ~BareLock() { mutex_.unlock(); }

  /// Runs `function` with the mutex released. The critical section goes on.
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
  std::mutex& mutex_;
};

class MW_THREAD_SAFETY(scoped_lockable) Lock {
 public:
  [[gnu::always_inline]] explicit Lock(Mutex& mutex) MW_THREAD_SAFETY(acquire_capability(mutex))
      : lock_(mutex, section_) {}
  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;
  // NOLINTNEXTLINE(modernize-use-equals-default): a defaulted one cannot have the attribute.
  [[gnu::always_inline]] ~Lock() MW_THREAD_SAFETY(release_capability()) {}

  template <class F>
  auto unlocked(F&& function) {
    return lock_.unlocked(std::forward<F>(function));
  }

 private:
  CriticalSection section_;
  BareLock lock_;
};

}  // namespace manyworld::detail
