// RunningWorlds: whether the process has a world that runs.
#include "gpu/running_worlds.hpp"

#include "core/process.hpp"

namespace manyworld::detail {

RunningWorlds& RunningWorlds::get() { return per_process<RunningWorlds>(); }

void RunningWorlds::add() {
  const std::lock_guard lock(mutex_);
  ++count_;
}

std::shared_ptr<void> RunningWorlds::remove() {
  const std::lock_guard lock(mutex_);
  if (--count_ != 0 || clean_ups_.empty()) return nullptr;
  return {this, [clean_ups = clean_ups_](void*) {
            for (const Job& clean_up : clean_ups) clean_up();
          }};
}

bool RunningWorlds::any() const {
  const std::lock_guard lock(mutex_);
  return count_ != 0;
}

void RunningWorlds::after_the_last(Job clean_up) {
  const std::lock_guard lock(mutex_);
  clean_ups_.push_back(std::move(clean_up));
}

}  // namespace manyworld::detail
