// Pacer: runs costly jobs on the control thread one at a time, with everything else in between.
#pragma once

#include <deque>
#include <memory>

#include "core/control_loop.hpp"

namespace manyworld::detail {

/// A step of a TLS handshake takes a hundred times as long as a heartbeat, and thousands can be due
/// at once. For the control thread only.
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
  void post(ControlLoop& loop) {
    if (posted_ || (first_steps_.empty() && later_steps_.empty())) return;
    loop.post([self = shared_from_this(), &loop] {
      std::deque<Job>& jobs = self->later_steps_.empty() ? self->first_steps_ : self->later_steps_;
      const Job job = std::move(jobs.front());
      jobs.pop_front();
      self->posted_ = false;
      self->post(loop);
      job();
    });
    posted_ = true;
  }

  std::deque<Job> first_steps_;
  std::deque<Job> later_steps_;
  bool posted_ = false;
};

}  // namespace manyworld::detail
