// Writes each line with one unbuffered call, as far as a pipe keeps that whole.
#include "process/output.hpp"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <climits>
#include <csignal>
#include <string_view>
#include <utility>

#include "process/interrupts.hpp"

namespace manyworld::tools {
namespace {

/// False if the reader has stalled and a signal such as Ctrl-C has come. Those signals are blocked,
/// so they would not interrupt the write itself.
bool await_room(int descriptor) {
  static std::atomic<bool> gave_up{false};
  pollfd request{.fd = descriptor, .events = POLLOUT, .revents = 0};
  while (::poll(&request, 1, gave_up ? 0 : 200) <= 0) {
    if (Interrupts::any_came()) {
      gave_up = true;
      return false;
    }
  }
  gave_up = false;
  return true;
}

int write_line(int descriptor, std::string line) {
  line.push_back('\n');
  for (std::string_view rest = line; !rest.empty() && await_room(descriptor);) {
    const ssize_t size =
        ::write(descriptor, rest.data(), std::min<std::size_t>(rest.size(), PIPE_BUF));
    if (size >= 0) {
      rest.remove_prefix(static_cast<std::size_t>(size));
    } else if (errno == EPIPE) {
      // The kernel's SIGPIPE goes to this thread alone, and the library's threads block it.
      ::kill(::getpid(), SIGPIPE);
      break;
    } else if (errno != EAGAIN && errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

}  // namespace

int print_line(std::string line) { return write_line(STDOUT_FILENO, std::move(line)); }

int print_stderr_line(std::string line) { return write_line(STDERR_FILENO, std::move(line)); }

}  // namespace manyworld::tools
