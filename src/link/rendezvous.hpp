// Passes one descriptor between two processes on one machine, which also tells them that they are.
//
// The receiver listens on a Unix socket with a random name, and sends a ticket for it some other
// way.
#pragma once

#include <cstdint>
#include <string>

#include "link/unix_socket.hpp"

namespace manyworld::detail {

/// How to reach a Rendezvous. Any local process can connect to `name`, so the sender must also show
/// `secret`.
struct Ticket {
  std::uint64_t name = 0;
  std::uint64_t secret = 0;
  bool in_directory = false;
};

/// None of the calls here blocks. They throw Exception with the reason.
class Rendezvous {
 public:
  struct Delivery {
    Fd socket;
    Fd descriptor;
  };

  /// An empty `directory` means the network namespace's abstract sockets.
  explicit Rendezvous(const std::string& directory);

  [[nodiscard]] const Ticket& ticket() const noexcept { return ticket_; }
  /// After the other side has said that `deliver` succeeded.
  Delivery collect();

  /// The sender's two steps: connect, and then pass the descriptor.
  static Fd visit(const Ticket& ticket, const std::string& directory);
  static void deliver(const Fd& socket, const Ticket& ticket, const Fd& descriptor);

 private:
  Ticket ticket_;
  UnixListener listener_;
};

}  // namespace manyworld::detail
