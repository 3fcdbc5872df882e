// Finds out whether the other end of a TCP connection is this user's process on this machine.
//
// An address proves nothing, since a proxy delivers remote traffic from loopback. So the dialer
// listens on a Unix socket and sends its name, the listener connects to it, and the kernel tells
// each the other's user. Over that socket, each then tells the other its own view of the TCP
// connection. If the views differ, somebody stands between them and may have passed the name on.
// The key that the dialer has sent along then keeps that somebody out.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "link/tls.hpp"
#include "link/unix_socket.hpp"

namespace manyworld::detail {

struct Locality {
  enum class Peer { remote, other_user, same_user };

  Peer peer = Peer::remote;
  /// It is the same user's, and the TCP connection joins the two directly in one network namespace.
  bool direct = false;
  /// If it is the same user's, only the two know this.
  TlsKey key{};
};

/// How the listener finds the dialer's Unix sockets.
struct ProbeName {
  std::uint64_t number = 0;
  bool also_in_directory = false;
};

// None of these calls blocks. They throw Exception if this process is short of something, which
// says nothing about the peer.

/// The dialer's side.
class LocalityProbe {
 public:
  explicit LocalityProbe(const std::string& socket_directory);

  [[nodiscard]] const ProbeName& name() const noexcept { return name_; }
  /// Why the socket_directory cannot be used; empty if it can, or if there is none.
  [[nodiscard]] const std::string& directory_failure() const noexcept { return directory_failure_; }
  /// Once the listener has answered the packet that had the name.
  [[nodiscard]] Locality conclude(int tcp_socket) const;

 private:
  ProbeName name_;
  UnixListener abstract_;
  std::optional<UnixListener> in_directory_;
  std::string directory_failure_;
};

/// The listener's side.
class LocalityVisit {
 public:
  LocalityVisit(const ProbeName& name, const std::vector<std::string>& socket_directories,
                int tcp_socket);

  /// Who listens at that name. It need not be who dialled.
  [[nodiscard]] Locality::Peer owner() const noexcept { return owner_; }
  [[nodiscard]] bool holds_descriptor() const noexcept { return static_cast<bool>(socket_); }
  /// Once the dialer's next packet has come.
  [[nodiscard]] Locality conclude(int tcp_socket) const;

 private:
  Fd socket_;
  bool is_abstract_ = true;
  Locality::Peer owner_ = Locality::Peer::remote;
};

}  // namespace manyworld::detail
