// The parts of a manager that its worlds use.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>

#include "link/resolver.hpp"
#include "manyworld/event.hpp"
#include "worlds/manager/listeners.hpp"
#include "worlds/membership/dial_queue.hpp"
#include "worlds/membership/places.hpp"
#include "worlds/runtime/context.hpp"

namespace manyworld::detail {

/// The incarnations that this manager has thrown out. It is the manager's and not a world's, since
/// an accepted world closes when its member goes. For the control thread only.
class Evictions {
 public:
  void add(std::uint64_t incarnation) {
    if (contains(incarnation)) return;
    if (incarnations_.size() == remembered) incarnations_.pop_front();
    incarnations_.push_back(incarnation);
  }
  [[nodiscard]] bool contains(std::uint64_t incarnation) const {
    return std::ranges::find(incarnations_, incarnation) != incarnations_.end();
  }

 private:
  static constexpr std::size_t remembered = 4096;

  std::deque<std::uint64_t> incarnations_;
};

/// Lets a warning be logged once in ten seconds. For the control thread only.
class WarningLimit {
 public:
  bool allows(TimePoint now) {
    if (now < next_) return false;
    next_ = now + std::chrono::seconds(10);
    return true;
  }

 private:
  TimePoint next_{};
};

struct Services : SessionServices {
  std::shared_ptr<Resolver> resolver;
  std::shared_ptr<ListenerPool> listener_pool;
  std::shared_ptr<Evictions> evictions;
  std::shared_ptr<Places> places;
  std::shared_ptr<DialQueue::ByAddress> dial_queues;
  /// For dials that wait for descriptors, or that have failed for long.
  std::shared_ptr<WarningLimit> dial_warnings;
  /// Null if the program wants no events.
  std::shared_ptr<const std::function<void(const Event&)>> on_event;
  /// Gives a shrunk world its name. Throws Exception.
  std::function<void(const std::shared_ptr<WorldImpl>& world)> add_world;
  /// Frees the name of a world that has closed.
  std::function<void(const std::string& name)> forget_world;
  /// An accepted world may have lost its last member. It takes the world's lock.
  std::function<void(const std::string& name)> on_deserted;
};

}  // namespace manyworld::detail
