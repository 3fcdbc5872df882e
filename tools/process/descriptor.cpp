// Makes pipes, and reads them without blocking past a deadline.
#include "process/descriptor.hpp"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

namespace manyworld::tools {

using namespace std::chrono_literals;

void fail(int error, const std::string& what) {
  throw std::system_error(error, std::generic_category(), what);
}

void Descriptor::close() noexcept {
  if (is_open()) ::close(std::exchange(number_, -1));
}

Pipe make_pipe() {
  std::array<int, 2> ends{};
  if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail(errno, "cannot make a pipe");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

Pipe make_socket_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail(errno, "cannot make a socket pair");
  }
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

bool LineReader::fill(Time deadline) {
  while (source.is_open()) {
    const auto left = std::clamp<Time::duration>(deadline - Time::clock::now(), 0s, 1h);
    pollfd request{.fd = source.get(), .events = POLLIN, .revents = 0};
    const auto left_ms = std::chrono::ceil<std::chrono::milliseconds>(left).count();
    if (::poll(&request, 1, static_cast<int>(left_ms)) <= 0) {
      if (Time::clock::now() >= deadline) return false;
      continue;
    }
    std::array<char, 16384> chunk{};
    const ssize_t size = ::read(source.get(), chunk.data(), chunk.size());
    if (size > 0) {
      unread.append(chunk.data(), static_cast<std::size_t>(size));
      return true;
    }
    if (size == 0 || errno != EINTR) source.close();
  }
  return false;
}

std::optional<std::string> LineReader::read_line(Time deadline) {
  constexpr std::size_t longest_line = std::size_t{1} << 20U;
  std::size_t end = unread.find('\n');
  while (end == std::string::npos && unread.size() < longest_line && fill(deadline)) {
    end = unread.find('\n');
  }
  if (end == std::string::npos) {
    if (unread.empty() || (source.is_open() && unread.size() < longest_line)) return std::nullopt;
    return std::exchange(unread, {});
  }
  std::string line = unread.substr(0, end);
  unread.erase(0, end + 1);
  return line;
}

}  // namespace manyworld::tools
