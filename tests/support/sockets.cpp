// Implements Socket.
#include "support/sockets.hpp"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <system_error>

namespace manyworld::test {
namespace {

void check(int result, const char* call) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), call);
}

Socket open_socket(int family, int flags = 0) {
  Socket socket(::socket(family, SOCK_STREAM | SOCK_CLOEXEC | flags, 0));
  check(socket.descriptor(), "socket");
  return socket;
}

template <class Value>
void set_option(const Socket& socket, int level, int name, const Value& value) {
  check(::setsockopt(socket.descriptor(), level, name, &value, sizeof(value)), "setsockopt");
}

template <class Address>
sockaddr* generic(Address& address) {
  return reinterpret_cast<sockaddr*>(&address);
}

sockaddr_in ipv4(in_addr_t host, int port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = htonl(host);
  address.sin_port = htons(static_cast<std::uint16_t>(port));
  return address;
}

sockaddr_in6 ipv6(const in6_addr& host) {
  sockaddr_in6 address{};
  address.sin6_family = AF_INET6;
  address.sin6_addr = host;
  return address;
}

/// Binds `address`, and returns it with the port that the kernel chose.
template <class Address>
Address bind_reusable(const Socket& socket, Address address) {
  set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
  socklen_t size = sizeof(address);
  check(::bind(socket.descriptor(), generic(address), size), "bind");
  check(::getsockname(socket.descriptor(), generic(address), &size), "getsockname");
  return address;
}

}  // namespace

Socket::~Socket() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

Socket Socket::dial(int port) {
  Socket socket = open_socket(AF_INET);
  sockaddr_in address = ipv4(INADDR_LOOPBACK, port);
  if (::connect(socket.descriptor(), generic(address), sizeof(address)) < 0) return {};
  return socket;
}

Socket Socket::listen(int port) {
  Socket socket = open_socket(AF_INET, SOCK_NONBLOCK);
  bind_reusable(socket, ipv4(INADDR_LOOPBACK, port));
  check(::listen(socket.descriptor(), SOMAXCONN), "listen");
  return socket;
}

Socket Socket::accept() const {
  return Socket(::accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC));
}

void Socket::write_some(std::string_view bytes) const {
  ::send(descriptor_, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
}

void Socket::reset() {
  set_option(*this, SOL_SOCKET, SO_LINGER, linger{.l_onoff = 1, .l_linger = 0});
  *this = Socket();
}

bool Socket::hung_up() const {
  std::array<char, 4096> ignored{};
  const ssize_t got = ::recv(descriptor_, ignored.data(), ignored.size(), MSG_DONTWAIT);
  return got == 0 || (got < 0 && errno != EAGAIN);
}

bool has_ipv6() {
  const Socket socket(::socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in6 address = ipv6(in6addr_loopback);
  return socket && ::bind(socket.descriptor(), generic(address), sizeof(address)) == 0;
}

}  // namespace manyworld::test
