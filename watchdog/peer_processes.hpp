// PeerProcesses: when each distant process was last heard, in any of a manager's worlds.
#pragma once

#include <cstdint>
#include <map>
#include <memory>

#include "core/time_point.hpp"

namespace manyworld::detail {

/// It and the times that it gives out are for the control thread only.
class PeerProcesses {
 public:
  /// The sessions with one process share the result.
  std::shared_ptr<TimePoint> last_heard(std::uint64_t process_key) {
    if (heard_.size() >= sweep_at_) {
      std::erase_if(heard_, [](const auto& entry) { return entry.second.expired(); });
      sweep_at_ = 2 * heard_.size() + 1;
    }
    std::weak_ptr<TimePoint>& entry = heard_[process_key];
    std::shared_ptr<TimePoint> time = entry.lock();
    if (!time) entry = time = std::make_shared<TimePoint>();
    return time;
  }

 private:
  std::map<std::uint64_t, std::weak_ptr<TimePoint>> heard_;
  std::size_t sweep_at_ = 0;
};

}  // namespace manyworld::detail
