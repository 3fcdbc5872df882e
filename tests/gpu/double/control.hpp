// The double's one lock, its settings and gauges, and the way in which it fails a test.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>

namespace gpu_double {

/// Holds the lock that protects all contexts, streams, memory and communicators of this process.
using Lock = std::unique_lock<std::mutex>;
Lock lock_driver();
/// Releases the lock until `condition` holds. Whoever makes it hold calls `notify`.
void wait(Lock& lock, const std::function<bool()>& condition);
void notify();

/// Each starts as the variable GPU_DOUBLE_<NAME>, and is changed by `gpu_double_set("<name>", n)`.
/// README.md says what they mean.
enum class Setting {
  devices,
  memory_mib,
  peer_access,
  shareable_memory,
  init_error,
  nccl_version,
  nccl_tls,
  latency_us,
  chunk_us,
  abort_ms,
  copy_budget,
  nccl_budget,
  init_budget,
  connect_budget,
  batch_copies,
};
std::int64_t setting(Setting which);

/// Each is read by `gpu_double_get("<name>")`.
enum class Gauge {
  held,
  streams,
  events,
  pinned_bytes,
  communicators,
  nccl_kernels,
  nccl_bytes,
  nccl_collectives,
  encrypted_communicators,
  copy_calls
};
void count(Gauge which, std::int64_t change);

/// Takes `amount` from a budget, waiting until it has that much or `*aborted` is set. A negative
/// budget has no limit. Call it without the lock.
void spend(Setting budget, std::int64_t amount, const std::atomic<bool>* aborted = nullptr);
/// Sleeps for the time that a setting gives in microseconds.
void delay(Setting microseconds);

/// Ends the process for a use that the real libraries answer with undefined behaviour.
[[noreturn]] void violation(const std::string& what);

/// A handle that was never given out before, so that a stale one is always recognised.
template <class Handle>
Handle new_handle() {
  static std::atomic<std::uintptr_t> last{0x1000};
  return reinterpret_cast<Handle>(last += 0x10);
}

/// A process-wide object that is never destroyed, since detached threads outlive `main`.
template <class T>
T& immortal() {
  static T* const object = new T();
  return *object;
}

/// The calling thread's own T. With `thread_local` in a library that is loaded late,
/// ThreadSanitizer reports a race when glibc frees the storage of a detached thread.
template <class T>
T& per_thread() {
  static const pthread_key_t key = [] {
    pthread_key_t made{};
    ::pthread_key_create(&made, [](void* object) { delete static_cast<T*>(object); });
    return made;
  }();
  if (::pthread_getspecific(key) == nullptr) ::pthread_setspecific(key, new T());
  return *static_cast<T*>(::pthread_getspecific(key));
}

}  // namespace gpu_double
