// Writes each line with one unbuffered call.
#include "common/output.hpp"

#include <poll.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <string_view>
#include <utility>

namespace demo {
namespace {

void write_line(int descriptor, std::string line) {
  line.push_back('\n');
  for (std::string_view rest = line; !rest.empty();) {
    const ssize_t size = ::write(descriptor, rest.data(), rest.size());
    if (size >= 0) {
      rest.remove_prefix(static_cast<std::size_t>(size));
    } else if (errno == EAGAIN) {
      pollfd request{.fd = descriptor, .events = POLLOUT, .revents = 0};
      ::poll(&request, 1, -1);
    } else if (errno != EINTR) {
      // The kernel's SIGPIPE goes to this thread alone, and the library's threads block it.
      if (errno == EPIPE) ::kill(::getpid(), SIGPIPE);
      return;
    }
  }
}

}  // namespace

void say(std::string line) { write_line(STDOUT_FILENO, std::move(line)); }

void remark(std::string line) { write_line(STDERR_FILENO, std::move(line)); }

}  // namespace demo
