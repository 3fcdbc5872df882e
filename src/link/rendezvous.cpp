// Passes one descriptor between two processes on one machine.
#include "link/rendezvous.hpp"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

std::string file_name(const Ticket& ticket) { return cat("manyworld-", ticket.name); }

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
    : ticket_{random_id(), random_id(), !directory.empty()},
      listener_(file_name(ticket_), directory) {}

Rendezvous::Delivery Rendezvous::collect() {
  Fd socket = listener_.accept();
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
  if (!descriptor && (envelope.message.msg_flags & MSG_CTRUNC) != 0) {
    throw OutOfDescriptors(cat("cannot receive a descriptor: ", errno_text(EMFILE)));
  }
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
  Fd socket = connect_unix(file_name(ticket), ticket.in_directory ? directory : "");
  require_system(static_cast<bool>(socket),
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
