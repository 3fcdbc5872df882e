// What TCP alone costs: a socket, and one system call per message.
#include <sys/socket.h>

#include <cerrno>
#include <stdexcept>

#include "chaos/slow_link.hpp"
#include "process/descriptor.hpp"
#include "systems/bare.hpp"
#include "systems/rank_socket.hpp"

namespace manyworld::bench {
namespace {

/// Over loopback it spins. Over a slow link it blocks, which leaves the cores to the relay.
template <bool over_link>
class SocketStream {
 public:
  void write(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      bytes = bytes.subspan(moved(::send(socket_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL)));
    }
  }

  void read(std::span<std::byte> bytes) {
    while (!bytes.empty()) {
      bytes = bytes.subspan(moved(::recv(socket_.get(), bytes.data(), bytes.size(), 0)));
    }
  }

 private:
  /// The bytes that a `send` or `recv` moved; 0 if it has to be tried again.
  static std::size_t moved(ssize_t result) {
    if (result > 0) return static_cast<std::size_t>(result);
    if (result == 0) throw std::runtime_error("the other rank closed the socket");
    if (errno != EAGAIN && errno != EINTR) tools::fail(errno, "the socket failed");
    return 0;
  }

  tools::Descriptor socket_ =
      over_link ? connect_ranks_at(tools::SlowLink::address(0)) : connect_ranks();
};

}  // namespace

Contender bare_socket_contender() {
  return {.system = "bare", .route = "tcp", .connect = [] {
            return std::make_unique<BareEndpoint<SocketStream<false>>>();
          }};
}

Contender bare_link_contender() {
  return {.system = "bare", .route = link_route, .in_every_case = false, .connect = [] {
            return std::make_unique<BareEndpoint<SocketStream<true>>>();
          }};
}

}  // namespace manyworld::bench
