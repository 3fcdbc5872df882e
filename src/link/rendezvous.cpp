// Passes one descriptor between two processes on one machine.
#include "link/rendezvous.hpp"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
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

std::string file_name(const Ticket& ticket) { return cat("manyworld-", ticket.name); }

/// Calls `bind` or `connect`. A directory is reached through its descriptor if its path is too long
/// for a socket address.
bool reach(int (*call)(int, const sockaddr*, socklen_t), const Fd& socket, const Ticket& ticket,
           const std::string& directory) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  std::string path = (ticket.in_directory ? directory + '/' : std::string(1, '\0'));
  path += file_name(ticket);
  Fd folder;
  if (path.size() >= sizeof address.sun_path) {
    folder = Fd::open([&] { return open(directory.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC); });
    if (!folder) return false;
    path = cat("/proc/self/fd/", folder.get(), "/", file_name(ticket));
  }
  std::memcpy(address.sun_path, path.data(), path.size());
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.size());
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address), size) == 0;
}

/// The secret, with room for one descriptor beside it.
struct Envelope {
  Envelope() {
    message.msg_iov = &part;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    // Not CMSG_SPACE, whose padding would let a second descriptor in unnoticed.
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }
  Envelope(const Envelope&) = delete;
  Envelope& operator=(const Envelope&) = delete;
  ~Envelope() = default;

  std::uint64_t secret = 0;
  iovec part{&secret, sizeof secret};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{};
};

}  // namespace

Rendezvous::Rendezvous(const std::string& directory)
    : ticket_{random_id(), random_id(), !directory.empty()}, listener_(unix_socket()) {
  require_system(reach(bind, listener_, ticket_, directory) && listen(listener_.get(), 1) == 0,
                 ticket_.in_directory ? cat("cannot listen in socket_directory ", quoted(directory))
                                      : "cannot listen on a Unix socket");
  if (ticket_.in_directory) {
    path_ = cat(directory, "/", file_name(ticket_));
    // Containers often run as different users. The directory's mode and the secret guard it.
    chmod(path_.c_str(), 0666);
  }
}

Rendezvous::~Rendezvous() {
  if (!path_.empty()) unlink(path_.c_str());
}

Rendezvous::Delivery Rendezvous::collect() {
  Fd socket = Fd::open(
      [&] { return accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  require_system(static_cast<bool>(socket), "cannot accept on the Unix socket");
  Envelope envelope;
  Fd descriptor = Fd::open([&] {
    int fd = -1;
    if (recvmsg(socket.get(), &envelope.message, MSG_CMSG_CLOEXEC) < 0) return fd;
    const cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
    if (header != nullptr && header->cmsg_type == SCM_RIGHTS &&
        header->cmsg_len == CMSG_LEN(sizeof fd)) {
      std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    }
    return fd;
  });
  if (!descriptor) throw_error(Errc::unavailable, "the descriptor could not be received");
  if (envelope.secret != ticket_.secret) {
    throw_error(Errc::unavailable, "another process came to the Unix socket first");
  }
  return {std::move(socket), std::move(descriptor)};
}

Fd Rendezvous::visit(const Ticket& ticket, const std::string& directory) {
  if (ticket.in_directory && directory.empty()) {
    throw_error(Errc::unavailable, "only one side has a socket_directory");
  }
  Fd socket = unix_socket();
  require_system(reach(connect, socket, ticket, directory),
                 ticket.in_directory
                     ? "the peer is on another machine or has another socket_directory"
                     : "the peer is on another machine or in another network namespace");
  return socket;
}

void Rendezvous::deliver(const Fd& socket, const Ticket& ticket, const Fd& descriptor) {
  Envelope envelope;
  envelope.secret = ticket.secret;
  cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof(int));
  const int fd = descriptor.get();
  std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
  require_system(sendmsg(socket.get(), &envelope.message, MSG_NOSIGNAL) > 0,
                 "cannot pass a descriptor");
}

}  // namespace manyworld::detail
