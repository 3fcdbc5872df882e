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
  void run(ControlLoop& loop, Job job) {
    jobs_.push_back(std::move(job));
    post(loop);
  }

 private:
  void post(ControlLoop& loop) {
    if (posted_ || jobs_.empty()) return;
    loop.post([self = shared_from_this(), &loop] {
      const Job job = std::move(self->jobs_.front());
      self->jobs_.pop_front();
      self->posted_ = false;
      self->post(loop);
      job();
    });
    posted_ = true;
  }

  std::deque<Job> jobs_;
  bool posted_ = false;
};

}  // namespace manyworld::detail
