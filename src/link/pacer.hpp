// Pacer: runs the steps of handshakes on the control thread, with everything else in between.
#pragma once

#include <algorithm>
#include <deque>
#include <memory>

#include "core/control_loop.hpp"

namespace manyworld::detail {

/// A step of a handshake takes ten to a hundred times as long as a heartbeat, and thousands can be
/// due at once. For the control thread only.
class Pacer : public std::enable_shared_from_this<Pacer> {
 public:
  /// Later steps go before all first steps. If they queued behind them, a crowd could keep every
  /// handshake from ending in time, and each would start over and keep the crowd as large.
  enum class Step { first, later };

  void run(ControlLoop& loop, Step step, Job job) {
    (step == Step::first ? first_steps_ : later_steps_).push_back(std::move(job));
    post(loop);
  }

 private:
  static constexpr Duration shortest_turn = std::chrono::microseconds(200);
  static constexpr Duration longest_turn = std::chrono::milliseconds(100);

  [[nodiscard]] bool idle() const noexcept { return first_steps_.empty() && later_steps_.empty(); }

  void post(ControlLoop& loop) {
    if (posted_ || idle()) return;
    loop.post([self = shared_from_this(), &loop] { self->take_turn(loop); });
    posted_ = true;
    waiting_since_ = Clock::now();
  }

  /// A turn lasts as long as the wait for it, so that busy links cannot starve the handshakes.
  void take_turn(ControlLoop& loop) {
    const TimePoint now = Clock::now();
    const TimePoint end = now + std::clamp(now - waiting_since_, shortest_turn, longest_turn);
    posted_ = false;
    while (!idle()) {
      std::deque<Job>& jobs = later_steps_.empty() ? first_steps_ : later_steps_;
      const Job job = std::move(jobs.front());
      jobs.pop_front();
      // Before the job, which may throw.
      post(loop);
      job();
      waiting_since_ = Clock::now();
      if (waiting_since_ >= end) return;
    }
  }

  std::deque<Job> first_steps_;
  std::deque<Job> later_steps_;
  bool posted_ = false;
  TimePoint waiting_since_{};
};

}  // namespace manyworld::detail
