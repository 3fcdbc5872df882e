// What TCP alone costs: a loopback socket, one system call per message, and a reader that spins.
#include <sys/socket.h>

#include <cerrno>
#include <stdexcept>

#include "process/descriptor.hpp"
#include "systems/bare.hpp"
#include "systems/loopback_socket.hpp"

namespace manyworld::bench {
namespace {

class SocketStream {
 public:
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
  /// The bytes that a `send` or `recv` moved; 0 if it has to be tried again.
  static std::size_t moved(ssize_t result) {
    if (result > 0) return static_cast<std::size_t>(result);
    if (result == 0) throw std::runtime_error("the other rank closed the socket");
    if (errno != EAGAIN && errno != EINTR) tools::fail(errno, "the socket failed");
    return 0;
  }

  tools::Descriptor socket_ = connect_ranks();
};

}  // namespace

Contender bare_socket_contender() {
  return {.system = "bare", .route = "tcp", .connect = [] {
            return std::make_unique<BareEndpoint<SocketStream>>();
          }};
}

}  // namespace manyworld::bench
