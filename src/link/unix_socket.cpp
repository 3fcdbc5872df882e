// Binds and connects named Unix sockets.
#include "link/unix_socket.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

Fd unix_socket() {
  Fd fd = Fd::open([] { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  require_system(static_cast<bool>(fd), "cannot open a Unix socket");
  return fd;
}

/// Calls `bind` or `connect`, and returns its error or 0. A directory is reached through its
/// descriptor if its path is too long for a socket address.
int reach(int (*call)(int, const sockaddr*, socklen_t), const Fd& socket, const std::string& name,
          const std::string& directory) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  std::string path = (directory.empty() ? std::string(1, '\0') : directory + '/') + name;
  Fd folder;
  if (path.size() >= sizeof address.sun_path) {
    folder = Fd::open([&] { return open(directory.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC); });
    if (!folder) return errno;
    path = cat("/proc/self/fd/", folder.get(), "/", name);
  }
  std::memcpy(address.sun_path, path.data(), path.size());
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.size());
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), size) == 0 ? 0 : errno;
}

}  // namespace

UnixListener::UnixListener(const std::string& name, const std::string& directory)
    : socket_(unix_socket()) {
  const std::string failure = directory.empty()
                                  ? "cannot listen on a Unix socket"
                                  : cat("cannot listen in socket_directory ", quoted(directory));
  constexpr int backlog = 8;
  errno = reach(bind, socket_, name, directory);
  require_system(errno == 0 && listen(socket_.get(), backlog) == 0, failure);
  if (directory.empty()) return;
  path_ = cat(directory, "/", name);
  // Containers often run as different users. The directory's mode guards it, and whoever accepts.
  chmod(path_.c_str(), 0666);
}

UnixListener::~UnixListener() {
  if (!path_.empty()) unlink(path_.c_str());
}

Fd UnixListener::accept() const {
  return Fd::open(
      [&] { return accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

Fd connect_unix(const std::string& name, const std::string& directory) {
  Fd socket = unix_socket();
  if (const int error = reach(connect, socket, name, directory); error != 0) {
    socket = Fd();
    errno = error;
  }
  return socket;
}

}  // namespace manyworld::detail
