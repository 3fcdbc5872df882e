// Wake-ups: callbacks of Manyworld's own layers, which never wait behind the program's callbacks.
//
// They must not block, since all of the process's wake-ups share a few threads. Those of one world
// run in order. An operation has room for one wake-up beside its callback.
#pragma once

#include <functional>
#include <utility>

#include "manyworld/event.hpp"
#include "manyworld/work.hpp"

namespace manyworld::detail {

/// While it lives, the next callback that this thread gives to a Work is a wake-up.
class MANYWORLD_API WakeUpScope {
 public:
  WakeUpScope() noexcept;
  WakeUpScope(const WakeUpScope&) = delete;
  WakeUpScope& operator=(const WakeUpScope&) = delete;
  ~WakeUpScope();
};

/// As `work.on_ready(function)`.
template <class T, class F>
void wake_on_ready(Work<T>& work, F&& function) {
  const WakeUpScope scope;
  work.on_ready(std::forward<F>(function));
}

/// As `work.on_done(function)`.
template <class T, class F>
void wake_on_done(Work<T>& work, F&& function) {
  const WakeUpScope scope;
  work.on_done(std::forward<F>(function));
}

/// A value for ManagerOptions::on_event. The manager runs `wake_up` as a wake-up, and after that
/// `callback`, which may be empty, as the program's.
struct MANYWORLD_API EventStages {
  std::function<void(const Event&)> wake_up;
  std::function<void(const Event&)> callback;

  void operator()(const Event& event) const {
    wake_up(event);
    if (callback) callback(event);
  }
};

}  // namespace manyworld::detail
