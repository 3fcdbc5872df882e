// In place of the system's clocks, sleep and mutexes. The linker's --wrap sends the calls here.
#include <pthread.h>

#include <cstring>
#include <ctime>

#include "simulation.hpp"

namespace manyworld::detail::sim {
namespace {

timespec to_timespec(Duration time) { return {time / 1s, (time % 1s).count()}; }

constinit int locked_mutexes = 0;

/// There is one thread, so the first byte of a mutex is enough to say whether it is locked.
bool set_locked(pthread_mutex_t* mutex, bool locked) {
  locked_mutexes += locked ? 1 : -1;
  return std::exchange(*reinterpret_cast<unsigned char*>(mutex), locked ? 1 : 0) != 0;
}

}  // namespace

bool holds_a_lock() { return locked_mutexes != 0; }

// NOLINTBEGIN(readability-identifier-naming)

TimePoint steady_clock_now() asm("__wrap__ZNSt6chrono3_V212steady_clock3nowEv");
TimePoint steady_clock_now() { return now(); }

// The library calls these two only for the coarse clock.

extern "C" int __wrap_clock_gettime(clockid_t /*clock*/, timespec* time) {
  *time = to_timespec(now().time_since_epoch() / coarse_clock_tick * coarse_clock_tick);
  return 0;
}

extern "C" int __wrap_clock_getres(clockid_t /*clock*/, timespec* resolution) {
  *resolution = to_timespec(coarse_clock_tick);
  return 0;
}

extern "C" int __wrap_nanosleep(const timespec* time, timespec* /*left*/) {
  scheduler().sleep(std::chrono::seconds(time->tv_sec) + Duration(time->tv_nsec));
  return 0;
}

extern "C" int __wrap_pthread_mutex_lock(pthread_mutex_t* mutex) {
  require(!set_locked(mutex, true), Promise::every_operation_ends,
          "a thread deadlocks: it locks a mutex that it holds already");
  return 0;
}

extern "C" int __wrap_pthread_mutex_unlock(pthread_mutex_t* mutex) {
  set_locked(mutex, false);
  return 0;
}

// NOLINTEND(readability-identifier-naming)

}  // namespace manyworld::detail::sim
