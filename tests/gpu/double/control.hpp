// The double's one lock, its settings and gauges, and the way in which it fails a test.
#pragma once

#include <cuda.h>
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
#define GPU_DOUBLE_SETTINGS(X) \
  X(devices, 8)                \
  X(slices_per_card, 1)        \
  X(memory_mib, 16384)         \
  X(peer_access, 1)            \
  X(shareable_memory, 1)       \
  X(context_events, 1)         \
  X(memory_pools, 1)           \
  X(ptx_compiler, 1)           \
  X(idle_kernels, 0)           \
  X(init_error, 0)             \
  X(nccl_version, 0)           \
  X(nccl_tls, 0)               \
  X(nccl_unreachable, 0)       \
  X(latency_us, 50)            \
  X(chunk_us, 0)               \
  X(abort_ms, 20)              \
  X(copy_budget, -1)           \
  X(nccl_budget, -1)           \
  X(init_budget, -1)           \
  X(launch_budget, -1)         \
  X(nccl_connect_fails, 0)     \
  X(connect_budget, -1)        \
  X(injected_error, 900)       \
  X(failing_waits, 0)          \
  X(failing_fences, 0)         \
  X(failing_records, 0)        \
  X(failing_allocations, 0)
#define GPU_DOUBLE_ENUMERATOR(name, ...) name,
enum class Setting { GPU_DOUBLE_SETTINGS(GPU_DOUBLE_ENUMERATOR) };
std::int64_t setting(Setting which);

/// Each is read by `gpu_double_get("<name>")`.
#define GPU_DOUBLE_GAUGES(X) \
  X(held)                    \
  X(streams)                 \
  X(events)                  \
  X(event_records)           \
  X(pinned_bytes)            \
  X(allocations)             \
  X(frees)                   \
  X(synchronizing_frees)     \
  X(pending_frees)           \
  X(fences)                  \
  X(destroyed_handles)       \
  X(communicators)           \
  X(stopped_communicators)   \
  X(nccl_whole_calls)        \
  X(launches)                \
  X(nccl_kernels)            \
  X(nccl_bytes)              \
  X(nccl_collectives)        \
  X(nccl_max_ctas)           \
  X(encrypted_communicators) \
  X(copy_calls)
enum class Gauge { GPU_DOUBLE_GAUGES(GPU_DOUBLE_ENUMERATOR) };
void count(Gauge which, std::int64_t change);

/// Takes `amount` from a budget, waiting until it has that much or `*aborted` is set. A negative
/// budget has no limit. Call it without the lock.
void spend(Setting budget, std::int64_t amount, const std::atomic<bool>* aborted = nullptr);
/// Takes one from a count of calls that are to fail, and returns `injected_error`. Returns
/// CUDA_SUCCESS if the count is 0.
CUresult injected_failure(Setting failing_calls);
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
