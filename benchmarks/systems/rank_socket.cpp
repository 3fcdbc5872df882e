// Rank 0 listens on a free port, and rank 1 dials it.
#include "systems/rank_socket.hpp"

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdint>
#include <string>
#include <string_view>

#include "ranks.hpp"

namespace manyworld::bench {
namespace {

int check(int result, const char* action) {
  if (result >= 0) return result;
  const int error = errno;
  tools::fail(error, std::string("cannot ") + action);
}

tools::Descriptor open_socket() {
  return tools::Descriptor(
      check(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket"));
}

sockaddr_in address_of(const std::string& host, std::uint16_t port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_addr.s_addr = ::inet_addr(host.c_str());
  address.sin_port = htons(port);
  return address;
}

tools::Descriptor accept_other(const std::string& host) {
  const tools::Descriptor listener = open_socket();
  sockaddr_in address = address_of(host, 0);
  socklen_t size = sizeof address;
  check(::bind(listener.get(), reinterpret_cast<sockaddr*>(&address), size), "bind");
  check(::listen(listener.get(), 1), "listen");
  check(::getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &size),
        "find the port");
  exchange(std::to_string(ntohs(address.sin_port)));
  return tools::Descriptor(
      check(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept"));
}

tools::Descriptor dial_other(const std::string& host) {
  const sockaddr_in address = address_of(host, static_cast<std::uint16_t>(std::stoi(exchange())));
  tools::Descriptor dialed = open_socket();
  check(::connect(dialed.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
        "connect");
  return dialed;
}

}  // namespace

tools::Descriptor connect_ranks_at(const std::string& host) {
  tools::Descriptor socket = own_rank() == 0 ? accept_other(host) : dial_other(host);
  const int on = 1;
  check(::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "set TCP_NODELAY");
  return socket;
}

tools::Descriptor connect_ranks() {
  tools::Descriptor socket = connect_ranks_at("127.0.0.1");
  // As Manyworld's link does within one machine.
  constexpr std::string_view unpaced = "reno";
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, unpaced.data(), unpaced.size());
  check(::fcntl(socket.get(), F_SETFL, O_NONBLOCK), "set O_NONBLOCK");
  return socket;
}

}  // namespace manyworld::bench
