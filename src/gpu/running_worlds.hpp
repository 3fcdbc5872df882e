// RunningWorlds: whether the process has a world that runs. While it has, no memory is freed in a
// way that waits for a GPU, since that holds up the launches which a peer's kernel may be waiting
// for.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "core/workers.hpp"

namespace manyworld::detail {

/// Thread-safe.
class RunningWorlds {
 public:
  static RunningWorlds& get();

  void add();
  /// After the last world, dropping the result runs the clean-ups, which may block. Otherwise, and
  /// if there are none, it is null.
  [[nodiscard]] std::shared_ptr<void> remove();
  [[nodiscard]] bool any() const;

  /// `clean_up` must not throw. A new world can have started by the time that it runs.
  void after_the_last(Job clean_up);

 private:
  mutable std::mutex mutex_;
  int count_ = 0;
  std::vector<Job> clean_ups_;
};

}  // namespace manyworld::detail
