// Replaces getpeername in any program that uses TranslatedPorts.
#include "chaos/translated_ports.hpp"

#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <cstring>

namespace manyworld::tools {
namespace {

std::atomic<int> translators{0};

void translate(sockaddr* address, socklen_t size) {
  constexpr std::size_t port_offset = offsetof(sockaddr_in, sin_port);
  static_assert(port_offset == offsetof(sockaddr_in6, sin6_port));
  if (translators == 0 || size < sizeof(sockaddr_in)) return;
  if (address->sa_family != AF_INET && address->sa_family != AF_INET6) return;
  const in_port_t unused_port = htons(1);
  std::memcpy(reinterpret_cast<char*>(address) + port_offset, &unused_port, sizeof unused_port);
}

}  // namespace

TranslatedPorts::TranslatedPorts() { ++translators; }
TranslatedPorts::~TranslatedPorts() { --translators; }

}  // namespace manyworld::tools

extern "C" int getpeername(int fd, sockaddr* addr, socklen_t* len) noexcept {
  const socklen_t room = *len;
  const auto result = static_cast<int>(::syscall(SYS_getpeername, fd, addr, len));
  if (result == 0) manyworld::tools::translate(addr, room);
  return result;
}
