// Suspension: holds back Ctrl-Z, so that the command can stop its ranks before it stops itself.
#pragma once

#include <csignal>

namespace manyworld::cli {

/// Make it on the main thread before any other starts, since threads inherit what is blocked.
class Suspension {
 public:
  Suspension() noexcept { mask(SIG_BLOCK); }
  Suspension(const Suspension&) = delete;
  Suspension& operator=(const Suspension&) = delete;
  ~Suspension() { mask(SIG_UNBLOCK); }

  [[nodiscard]] static bool is_requested() noexcept {
    sigset_t pending;
    return ::sigpending(&pending) == 0 && sigismember(&pending, SIGTSTP) == 1;
  }

  /// Lets the signal take effect, and returns after `fg` or `bg`. It stayed pending until now, so a
  /// SIGCONT that came meanwhile has cancelled it.
  static void stop_until_continued() noexcept {
    mask(SIG_UNBLOCK);
    mask(SIG_BLOCK);
  }

 private:
  static void mask(int how) noexcept {
    sigset_t just_this;
    sigemptyset(&just_this);
    sigaddset(&just_this, SIGTSTP);
    ::pthread_sigmask(how, &just_this, nullptr);
  }
};

}  // namespace manyworld::cli
