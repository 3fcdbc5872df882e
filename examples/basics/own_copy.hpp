// OwnCopy: another process of this same program, for the examples that start their own ranks.
#pragma once

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <filesystem>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

namespace basics {

/// It is killed by the destructor, and by the kernel if the thread that made it ends first.
class OwnCopy {
 public:
  explicit OwnCopy(std::vector<std::string> arguments) {
    arguments.insert(arguments.begin(), std::filesystem::read_symlink("/proc/self/exe").string());
    std::vector<char*> argv;
    argv.reserve(arguments.size() + 1);
    for (std::string& argument : arguments) argv.push_back(argument.data());
    argv.push_back(nullptr);

    const pid_t parent = ::getpid();
    pid_ = ::fork();
    if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "cannot fork");
    if (pid_ > 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (::getppid() == parent) ::execv(argv[0], argv.data());
    ::_exit(127);
  }
  OwnCopy(const OwnCopy&) = delete;
  OwnCopy& operator=(const OwnCopy&) = delete;
  ~OwnCopy() { kill(); }

  [[nodiscard]] pid_t pid() const { return pid_; }

  /// Waits for its end. Returns its exit status, or 128 plus the signal that killed it.
  int wait() {
    int raw = 0;
    while (!status_ && ::waitpid(pid_, &raw, 0) < 0 && errno == EINTR) {
    }
    if (!status_) status_ = WIFEXITED(raw) ? WEXITSTATUS(raw) : 128 + WTERMSIG(raw);
    return *status_;
  }

  void kill() {
    if (!status_) ::kill(pid_, SIGKILL);
    wait();
  }

 private:
  pid_t pid_ = -1;
  std::optional<int> status_;
};

}  // namespace basics
