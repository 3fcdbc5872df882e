// Interrupts: turns Ctrl-C and similar signals into an exception, so that destructors reap the
// children.
#pragma once

#include <chrono>
#include <csignal>
#include <exception>

namespace manyworld::tools {

class Interrupted : public std::exception {
 public:
  explicit Interrupted(int signal) noexcept : signal_(signal) {}
  [[nodiscard]] int signal() const noexcept { return signal_; }
  [[nodiscard]] const char* what() const noexcept override { return "interrupted by a signal"; }

 private:
  int signal_;
};

/// Holds back SIGINT, SIGTERM, SIGQUIT, SIGPIPE and, unless it is ignored, SIGHUP. Make it on the
/// main thread before any other starts, since threads inherit what is blocked.
class Interrupts {
 public:
  Interrupts();
  Interrupts(const Interrupts&) = delete;
  Interrupts& operator=(const Interrupts&) = delete;
  ~Interrupts();

  /// Sleeps for at most `timeout`. Throws Interrupted as soon as one of the signals has come.
  void check(std::chrono::nanoseconds timeout = {}) const;

  /// Whether one of them has ever come to this process while it was held back.
  [[nodiscard]] static bool any_came() noexcept;

 private:
  sigset_t held_{};
  sigset_t previous_{};
};

/// Holds back the signals with which schedulers warn a job, such as SIGUSR1, for the rest of the
/// process's life. Make it as early as Interrupts.
class Warnings {
 public:
  Warnings();

  /// One that has come, or else 0.
  [[nodiscard]] int take() const noexcept;

 private:
  sigset_t held_{};
};

/// For the start of `main`: reopens closed standard streams, and resets inherited signal settings.
void prepare_process();

/// Ends this process as the signal would have, so that a calling shell sees the interrupt.
[[noreturn]] void die_of(int signal) noexcept;

}  // namespace manyworld::tools
