// How a thread waits for an operation: it does the I/O itself for a moment, and then sleeps.
// If a large transfer starts meanwhile, it is woken to move that.
#include "core/operation.hpp"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

namespace manyworld::detail {
namespace {

using namespace std::chrono_literals;

constexpr Duration longest_spin = 100us;
constexpr Duration shortest_spin = 4us;
/// In the middle of a transfer, the peer is known to be at work on its next chunk.
constexpr Duration longest_spin_in_transfer = 1ms;

/// What this thread's recent waits say about whether spinning pays.
struct SpinHistory {
  Duration budget = longest_spin;
  /// Until then other threads want the core, and a yield would cost a whole time slice.
  TimePoint contended_until{};
  /// How long to stop yielding the next time. It grows only while the contention lasts, so a
  /// short-lived process on this core stops the spinning only briefly.
  Duration next_contention{};
  /// The last yield ran another thread, likely the peer, which spinning here would only delay.
  bool core_shared = false;
};
thread_local SpinHistory history;

void relax() {
#if defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Lets a peer that shares this core run, and returns the time after that.
TimePoint yield(TimePoint before) {
  sched_yield();
  const TimePoint after = Clock::now();
  history.core_shared = after - before > 1500ns;
  if (after - before <= 1ms) return after;
  if (before > history.contended_until + 10ms) history.next_contention = {};
  history.contended_until = after + history.next_contention;
  history.next_contention = std::clamp<Duration>(3 * history.next_contention, 1ms, 100ms);
  return after;
}

void futex(std::atomic<std::uint32_t>& word, int operation, std::uint32_t value,
           const timespec* deadline) {
  syscall(SYS_futex, &word, operation, value, deadline, nullptr, FUTEX_BITSET_MATCH_ANY);
}

}  // namespace

void Operation::publish() {
  const std::uint32_t before = state_.fetch_or(ended_bit, std::memory_order_acq_rel);
  if ((before & sleeper_bit) != 0) futex(state_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr);
  if ((before & wake_up_bit) != 0) schedule_wake_up();
  if ((before & callback_bit) != 0) schedule_callback();
}

bool Operation::await(Duration timeout) {
  if (inherited()) return true;
  Poll first = poll();
  if (ended()) return true;
  if (timeout <= Duration::zero()) return false;
  // A look at the clock takes as long as a poll, and the answer may be that close.
  for (int round = 0; round < 4 && first == Poll::idle && !history.core_shared; ++round) {
    first = poll();
    if (ended()) return true;
  }

  TimePoint now = Clock::now();
  const TimePoint deadline = later(now, timeout);
  if (first == Poll::pointless) return sleep(deadline, false);
  for (bool woken = false;; woken = true) {
    const SpinResult spun = spin(now, deadline);
    if (ended()) return true;
    // Waiting for a worker says nothing about whether spinning pays.
    if (spun.last == Poll::pointless) return sleep(deadline, false);

    const TimePoint gave_up = Clock::now();
    // If the last wake-up found little to move, leave the rest to the control thread.
    const bool wakeable =
        (!woken || spun.worked > longest_spin) && gave_up >= history.contended_until;
    const bool result = gave_up < deadline && sleep(deadline, wakeable);
    now = Clock::now();
    const bool goes_on = !result && now < deadline;
    const bool nearly_made_it = result && now - gave_up < 3 * longest_spin;
    history.budget =
        goes_on || nearly_made_it ? longest_spin : std::max(history.budget / 2, shortest_spin);
    if (!goes_on) return result;
  }
}

Operation::SpinResult Operation::spin(TimePoint start, TimePoint deadline) {
  SpinResult spun;
  TimePoint progressed_at = start;
  TimePoint looked_at = start;
  Duration budget = history.budget;
  bool yielded = false;
  for (unsigned round = 1;; ++round) {
    spun.last = poll();
    if (ended()) {
      // If the answer came without a yield, the peer runs on another core.
      history.core_shared = history.core_shared && yielded;
      return spun;
    }
    if (spun.last == Poll::pointless) return spun;
    if (spun.last == Poll::idle && round % 16 != 0 && !history.core_shared) {
      // Most answers come within the first polls, which a pause would only space out.
      if (round > 64) relax();
      continue;
    }
    const TimePoint now = Clock::now();
    if (now >= deadline) return spun;
    const Duration since_look = now - std::exchange(looked_at, now);
    if (spun.last == Poll::progressed) {
      progressed_at = now;
      spun.worked += since_look;
      budget = std::clamp(2 * spun.worked, longest_spin, longest_spin_in_transfer);
    } else if (now - progressed_at > shortest_spin || history.core_shared) {
      const bool spent = now - progressed_at > std::max(budget, least_spin());
      if (spent || now < history.contended_until) return spun;
      looked_at = yield(now);
      yielded = true;
    }
  }
}

bool Operation::sleep(TimePoint deadline, bool wakeable) {
  if (wakeable) state_.fetch_or(wakeable_bit);
  mark_sleeping();
  const auto nanos = deadline.time_since_epoch().count();
  const timespec until{nanos / 1'000'000'000, nanos % 1'000'000'000};
  for (;;) {
    const std::uint32_t state = state_.fetch_or(sleeper_bit, std::memory_order_acq_rel);
    if ((state & ended_bit) != 0) return true;
    if (wakeable && (state & wakeable_bit) == 0) return false;
    if (deadline != never && Clock::now() >= deadline) break;
    futex(state_, FUTEX_WAIT_BITSET_PRIVATE, state | sleeper_bit,
          deadline == never ? nullptr : &until);
  }
  if (wakeable) state_.fetch_and(~wakeable_bit);
  return false;
}

bool Operation::wake_to_poll() {
  if ((state_.load() & (wakeable_bit | callback_bit | wake_up_bit)) != wakeable_bit) return false;
  state_.fetch_and(~wakeable_bit);
  futex(state_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr);
  return true;
}

}  // namespace manyworld::detail
