// How two members find out, by trying, whether they can share memory.
#include "link/shm_setup.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>

#include "core/text.hpp"
#include "link/shm_link.hpp"

namespace manyworld::detail {
namespace {

/// Once it is sealed, nobody can shrink the memory under us, which would raise SIGBUS.
constexpr int seals = F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL;

void require(bool succeeded, std::string_view what) {
  if (!succeeded) throw_error(Errc::unavailable, what, ": ", errno_text(errno));
}

Fd unix_socket() {
  Fd fd = Fd::open([] { return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
  require(static_cast<bool>(fd), "cannot open a Unix socket");
  return fd;
}

std::string file_name(const ShmTicket& ticket) { return cat("manyworld-", ticket.name); }

/// Calls `bind` or `connect`. A directory is reached through its descriptor if its path is too long
/// for a socket address.
bool reach(int (*call)(int, const sockaddr*, socklen_t), const Fd& socket, const ShmTicket& ticket,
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
struct Parcel {
  Parcel() {
    message.msg_iov = &part;
    message.msg_iovlen = 1;
    message.msg_control = control.data();
    // Not CMSG_SPACE, whose padding would let a second descriptor in unnoticed.
    message.msg_controllen = CMSG_LEN(sizeof(int));
  }
  Parcel(const Parcel&) = delete;
  Parcel& operator=(const Parcel&) = delete;
  ~Parcel() = default;

  std::uint64_t secret = 0;
  iovec part{&secret, sizeof secret};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{};
};

}  // namespace

ShmInvitation::ShmInvitation(const std::string& directory)
    : ticket_{random_id(), random_id(), !directory.empty()}, listener_(unix_socket()) {
  require(reach(bind, listener_, ticket_, directory) && listen(listener_.get(), 1) == 0,
          ticket_.in_directory ? cat("cannot listen in socket_directory ", quoted(directory))
                               : "cannot listen on a Unix socket");
  if (ticket_.in_directory) {
    path_ = cat(directory, "/", file_name(ticket_));
    // Containers often run as different users. The directory's mode and the secret guard it.
    chmod(path_.c_str(), 0666);
  }
}

ShmInvitation::~ShmInvitation() {
  if (!path_.empty()) unlink(path_.c_str());
}

std::unique_ptr<Link> ShmInvitation::collect() {
  Fd socket = Fd::open(
      [&] { return accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  require(static_cast<bool>(socket), "cannot accept on the Unix socket");
  Parcel parcel;
  const Fd memory = Fd::open([&] {
    int fd = -1;
    if (recvmsg(socket.get(), &parcel.message, MSG_CMSG_CLOEXEC) < 0) return fd;
    const cmsghdr* header = CMSG_FIRSTHDR(&parcel.message);
    if (header != nullptr && header->cmsg_type == SCM_RIGHTS &&
        header->cmsg_len == CMSG_LEN(sizeof fd)) {
      std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    }
    return fd;
  });
  if (!memory) throw_error(Errc::unavailable, "the memory's descriptor could not be received");
  struct stat info {};
  const int found_seals = fcntl(memory.get(), F_GET_SEALS);
  if (parcel.secret != ticket_.secret || found_seals < 0 || (found_seals & seals) != seals ||
      fstat(memory.get(), &info) != 0 ||
      static_cast<std::size_t>(info.st_size) != shm_segment_bytes()) {
    throw_error(Errc::unavailable, "the memory that was passed is not the peer's sealed segment");
  }
  return make_shm_link(memory, std::move(socket), false);
}

std::unique_ptr<Link> follow_invitation(const ShmTicket& ticket, const std::string& directory) {
  if (ticket.in_directory && directory.empty()) {
    throw_error(Errc::unavailable, "only one side has a socket_directory");
  }
  Fd socket = unix_socket();
  require(reach(connect, socket, ticket, directory),
          ticket.in_directory ? "the peer is on another machine or has another socket_directory"
                              : "the peer is on another machine or in another network namespace");

  const Fd memory =
      Fd::open([] { return memfd_create("manyworld", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  require(static_cast<bool>(memory), "memfd_create");
  require(ftruncate(memory.get(), static_cast<off_t>(shm_segment_bytes())) == 0, "ftruncate");
  require(fcntl(memory.get(), F_ADD_SEALS, seals) == 0, "cannot seal the memory");

  Parcel parcel;
  parcel.secret = ticket.secret;
  cmsghdr* header = CMSG_FIRSTHDR(&parcel.message);
  header->cmsg_level = SOL_SOCKET;
  header->cmsg_type = SCM_RIGHTS;
  header->cmsg_len = CMSG_LEN(sizeof(int));
  const int fd = memory.get();
  std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
  require(sendmsg(socket.get(), &parcel.message, MSG_NOSIGNAL) > 0, "cannot pass the memory");
  return make_shm_link(memory, std::move(socket), true);
}

}  // namespace manyworld::detail
