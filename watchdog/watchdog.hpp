// A world's watchdog: the timer that has each session checked when its Liveness asks for it.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "core/control_loop.hpp"

namespace manyworld::detail {

class Watched {
 public:
  virtual ~Watched() = default;

  /// `late` is how long after its time the watchdog ran. Returns when to come back, or nothing to
  /// be watched no more.
  virtual std::optional<TimePoint> inspect(TimePoint now, Duration late) = 0;
};

/// For the control thread only, once it is made.
class Watchdog {
 public:
  static std::shared_ptr<Watchdog> make(ControlLoop& loop);

  void watch(std::weak_ptr<Watched> watched);

 private:
  void on_timer();
  void wake_at(TimePoint due);

  std::optional<Timer> timer_;
  TimePoint due_ = never;
  std::vector<std::weak_ptr<Watched>> watched_;
};

}  // namespace manyworld::detail
