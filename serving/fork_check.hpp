// ForkCheck: tells a forked child from the process that made it, through the public API.
#pragma once

#include "common.hpp"
#include "manyworld/promise.hpp"

namespace manyworld::serving {

class ForkCheck {
 public:
  /// True in a forked child, where a mutex may be held for ever. It relies on a pending Work
  /// counting as done there.
  [[nodiscard]] bool inherited() const noexcept { return work_.done(); }

  static Error error() noexcept {
    return make_error(Errc::forked, "it was inherited through fork(); make a new one");
  }

 private:
  Promise<void> promise_;
  Work<void> work_ = promise_.work();
};

}  // namespace manyworld::serving
