// Implements Fabric over an abstract socket and a memfd, so that a killed process leaves nothing.
#include "fabric.hpp"

#include <linux/futex.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>

#include <cerrno>
#include <climits>
#include <cstring>
#include <random>
#include <string>
#include <string_view>
#include <thread>

#include "control.hpp"

namespace gpu_double {
namespace {

constexpr std::string_view id_prefix = "gpu-double-";
/// The name is at the end of the id, after zeros, so that an id which is cut short is no use.
constexpr std::size_t name_size = 40;
constexpr std::size_t name_offset = sizeof(ncclUniqueId) - name_size;

sockaddr_un address_of(const ncclUniqueId& id) {
  if (!std::string_view(id.internal + name_offset, name_size).starts_with(id_prefix)) {
    violation("an ncclUniqueId that ncclGetUniqueId did not make");
  }
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  std::memcpy(address.sun_path + 1, id.internal + name_offset, name_size);
  return address;
}

Descriptor new_socket() { return Descriptor(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)); }

/// One byte, with room for one descriptor.
struct DescriptorMessage {
  DescriptorMessage() {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

void serve(const Descriptor& listener, const Descriptor& memory) {
  for (int served = 0, size = 1; served < size; ++served) {
    const Descriptor rank(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!rank || ::recv(rank.get(), &size, sizeof(size), 0) != sizeof(size)) return;
    DescriptorMessage message;
    cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    const int number = memory.get();
    std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
    ::sendmsg(rank.get(), &message.header, MSG_NOSIGNAL);
  }
}

/// Waits until either is readable. A negative descriptor never is.
void await_readable(int first, int second) {
  std::array<pollfd, 2> both{{{first, POLLIN, 0}, {second, POLLIN, 0}}};
  while (::poll(both.data(), both.size(), -1) < 0 && errno == EINTR) {
  }
}

}  // namespace

bool start_root(ncclUniqueId& id) {
  std::random_device random;
  const std::string name =
      std::string(id_prefix) + std::to_string(random()) + "-" + std::to_string(random());
  id = {};
  name.copy(id.internal + name_offset, name_size);
  const sockaddr_un address = address_of(id);
  Descriptor listener = new_socket();
  Descriptor memory(::memfd_create("gpu-double-nccl", MFD_CLOEXEC));
  if (!memory ||
      ::bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) != 0 ||
      ::listen(listener.get(), SOMAXCONN) != 0) {
    return false;
  }
  std::thread(serve, std::move(listener), std::move(memory)).detach();
  return true;
}

Fabric::Fabric(int size, int rank)
    : size_(size), rank_(rank), abort_signal_(::eventfd(0, EFD_CLOEXEC)) {}

Descriptor Fabric::fetch_memory(const ncclUniqueId& id) const {
  const sockaddr_un address = address_of(id);
  const Descriptor root = new_socket();
  if (!root || !abort_signal_) return Descriptor();
  if (::connect(root.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0 &&
      ::send(root.get(), &size_, sizeof(size_), MSG_NOSIGNAL) > 0) {
    await_readable(root.get(), abort_signal_.get());
    DescriptorMessage message;
    if (::recvmsg(root.get(), &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC) > 0) {
      int number = -1;
      if (const cmsghdr* rights = CMSG_FIRSTHDR(&message.header)) {
        std::memcpy(&number, CMSG_DATA(rights), sizeof(number));
      }
      return Descriptor(number);
    }
  }
  await_readable(-1, abort_signal_.get());  // NCCL goes on dialling a dead root for a long time.
  return Descriptor();
}

bool Fabric::attach(const ncclUniqueId& id) {
  const Descriptor memory = fetch_memory(id);
  const auto ranks = static_cast<std::size_t>(size_);
  const std::size_t bytes = ranks * sizeof(RankInfo) + ranks * ranks * sizeof(Pipe);
  if (!memory || ::ftruncate(memory.get(), static_cast<off_t>(bytes)) != 0) return false;
  pages_ = Pages(bytes, memory);
  attached_ = static_cast<bool>(pages_);
  return attached_;
}

void Fabric::abort() {
  aborted_ = true;
  ::eventfd_write(abort_signal_.get(), 1);
  if (attached_) wake(rank_);
}

RankInfo& Fabric::rank_info(int rank) const {
  return reinterpret_cast<RankInfo*>(pages_.data())[rank];
}

Pipe& Fabric::pipe(int from, int to) const {
  std::byte* pipes = pages_.data() + static_cast<std::size_t>(size_) * sizeof(RankInfo);
  return reinterpret_cast<Pipe*>(pipes)[from * size_ + to];
}

void Fabric::wake(int rank) const {
  ++rank_info(rank).wake_count;
  ::syscall(SYS_futex, &rank_info(rank).wake_count, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

bool Fabric::await(const std::function<bool()>& condition) const {
  std::atomic<std::uint32_t>& wake_count = rank_info(rank_).wake_count;
  for (;;) {
    const std::uint32_t seen = wake_count;
    if (aborted_) return false;
    if (condition()) return true;
    ::syscall(SYS_futex, &wake_count, FUTEX_WAIT, seen, nullptr, nullptr, 0);
  }
}

}  // namespace gpu_double
