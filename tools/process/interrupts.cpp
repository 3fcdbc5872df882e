// Blocks the signals that end a program, and waits for them.
#include "process/interrupts.hpp"

#include <unistd.h>

namespace manyworld::tools {

Interrupts::Interrupts() {
  sigemptyset(&held_);
  for (const int signal : {SIGINT, SIGTERM, SIGPIPE}) sigaddset(&held_, signal);
  // A blocked signal is queued even if it is ignored, which would defeat nohup.
  struct sigaction hangup {};
  ::sigaction(SIGHUP, nullptr, &hangup);
  if (hangup.sa_handler != SIG_IGN) sigaddset(&held_, SIGHUP);
  ::pthread_sigmask(SIG_BLOCK, &held_, &previous_);
}

Interrupts::~Interrupts() { ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

void Interrupts::check(std::chrono::nanoseconds timeout) const {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(timeout);
  const timespec limit{.tv_sec = seconds.count(), .tv_nsec = (timeout - seconds).count()};
  const int signal = ::sigtimedwait(&held_, nullptr, &limit);
  if (signal > 0) throw Interrupted(signal);
}

void die_of(int signal) noexcept {
  std::signal(signal, SIG_DFL);
  sigset_t just_this;
  sigemptyset(&just_this);
  sigaddset(&just_this, signal);
  ::pthread_sigmask(SIG_UNBLOCK, &just_this, nullptr);
  std::raise(signal);
  // The first process of a container is immune to default actions.
  ::_exit(128 + signal);
}

}  // namespace manyworld::tools
