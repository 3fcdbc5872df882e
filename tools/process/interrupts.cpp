// Blocks the signals that end a program, and waits for them.
#include "process/interrupts.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

namespace manyworld::tools {
namespace {

std::atomic<bool> one_was_taken{false};

}  // namespace

Interrupts::Interrupts() {
  sigemptyset(&held_);
  for (const int signal : {SIGINT, SIGTERM, SIGQUIT, SIGPIPE}) sigaddset(&held_, signal);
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
  if (signal <= 0) return;
  one_was_taken = true;
  throw Interrupted(signal);
}

bool Interrupts::any_came() noexcept {
  sigset_t pending;
  ::sigpending(&pending);
  for (const int signal : {SIGINT, SIGTERM, SIGQUIT, SIGPIPE, SIGHUP}) {
    if (sigismember(&pending, signal) == 1) return true;
  }
  return one_was_taken;
}

Warnings::Warnings() {
  sigemptyset(&held_);
  for (const int signal : {SIGUSR1, SIGUSR2, SIGURG, SIGXCPU, SIGALRM}) sigaddset(&held_, signal);
  ::pthread_sigmask(SIG_BLOCK, &held_, nullptr);
}

int Warnings::take() const noexcept {
  const timespec at_once{};
  return std::max(::sigtimedwait(&held_, nullptr, &at_once), 0);
}

void prepare_process() {
  // A closed standard stream's number would go to one of the library's sockets.
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (::fcntl(stream, F_GETFD) < 0) ::open("/dev/null", O_RDWR | O_CLOEXEC);
  }
  // A script's background job inherits SIGINT as ignored, and the first process of a container
  // gets only the signals that it handles.
  for (const int signal : {SIGINT, SIGTERM, SIGPIPE}) {
    std::signal(signal, ::getpid() == 1 ? die_of : SIG_DFL);
  }
  std::signal(SIGCHLD, SIG_DFL);
}

void die_of(int signal) noexcept {
  std::signal(signal, SIG_DFL);
  ::prctl(PR_SET_DUMPABLE, 0);  // SIGQUIT would leave a core of a process that has done no wrong.
  sigset_t just_this;
  sigemptyset(&just_this);
  sigaddset(&just_this, signal);
  ::pthread_sigmask(SIG_UNBLOCK, &just_this, nullptr);
  std::raise(signal);
  // The first process of a container is immune to default actions.
  ::_exit(128 + signal);
}

}  // namespace manyworld::tools
