// Raw loopback sockets, and ports that no other test can be given.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "process/scratch.hpp"

namespace manyworld::test {

/// Owns one TCP socket, or none.
class Socket {
 public:
  Socket() = default;
  explicit Socket(int descriptor) : descriptor_(descriptor) {}
  Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  Socket& operator=(Socket&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Socket();

  /// Connects to 127.0.0.1. The result is empty if nothing listens there.
  static Socket dial(int port);
  /// Listens on 127.0.0.1, without blocking in `accept`.
  static Socket listen(int port);

  /// A waiting connection, or an empty Socket.
  [[nodiscard]] Socket accept() const;
  /// Writes as much as the kernel takes at once. The other side is free to hang up.
  void write_some(std::string_view bytes) const;
  /// Closes with a reset instead of an end of file.
  void reset();
  /// Throws away what has arrived, and says whether the other side has closed.
  [[nodiscard]] bool hung_up() const;

  [[nodiscard]] int descriptor() const { return descriptor_; }
  explicit operator bool() const { return descriptor_ >= 0; }

 private:
  int descriptor_ = -1;
};

using tools::Port;

/// Whether this machine has `::1`.
bool has_ipv6();

}  // namespace manyworld::test
