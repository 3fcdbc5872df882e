// What TCP alone costs: a loopback socket, one system call per message, and a reader that spins.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "process/descriptor.hpp"
#include "systems/bare.hpp"

namespace manyworld::bench {
namespace {

class SocketStream {
 public:
  SocketStream() : socket_(pair_rank() == 0 ? accept_other() : dial_other()) {
    const int on = 1;
    check(::setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "set TCP_NODELAY");
    // As Manyworld's link does within one machine.
    constexpr std::string_view unpaced = "reno";
    ::setsockopt(socket_.get(), IPPROTO_TCP, TCP_CONGESTION, unpaced.data(), unpaced.size());
  }

  void write(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      bytes = bytes.subspan(
          moved(::send(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL)));
    }
  }

  void read(std::span<std::byte> bytes) {
    while (!bytes.empty()) {
      bytes = bytes.subspan(moved(::recv(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT)));
    }
  }

 private:
  static int check(int result, const char* action) {
    if (result >= 0) return result;
    const int error = errno;
    tools::fail(error, std::string("cannot ") + action);
  }

  /// The bytes that a `send` or `recv` moved; 0 if it has to be tried again.
  static std::size_t moved(ssize_t result) {
    if (result > 0) return static_cast<std::size_t>(result);
    if (result == 0) throw std::runtime_error("the other rank closed the socket");
    if (errno != EAGAIN && errno != EINTR) tools::fail(errno, "the socket failed");
    return 0;
  }

  static tools::Descriptor open_socket() {
    return tools::Descriptor(
        check(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket"));
  }

  static sockaddr_in loopback(std::uint16_t port) {
    sockaddr_in address{};
    address.sin_family = AF_INET;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    address.sin_port = htons(port);
    return address;
  }

  static tools::Descriptor accept_other() {
    const tools::Descriptor listener = open_socket();
    sockaddr_in address = loopback(0);
    socklen_t size = sizeof address;
    check(::bind(listener.get(), reinterpret_cast<sockaddr*>(&address), size), "bind");
    check(::listen(listener.get(), 1), "listen");
    check(::getsockname(listener.get(), reinterpret_cast<sockaddr*>(&address), &size),
          "find the port");
    exchange(std::to_string(ntohs(address.sin_port)));
    return tools::Descriptor(
        check(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept"));
  }

  static tools::Descriptor dial_other() {
    const sockaddr_in address = loopback(static_cast<std::uint16_t>(std::stoi(exchange())));
    tools::Descriptor dialed = open_socket();
    check(::connect(dialed.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
          "connect");
    return dialed;
  }

  tools::Descriptor socket_;
};

}  // namespace

Contender bare_socket_contender() {
  return {.system = "bare", .route = "tcp", .connect = [] {
            return std::make_unique<BareEndpoint<SocketStream>>();
          }};
}

}  // namespace manyworld::bench
