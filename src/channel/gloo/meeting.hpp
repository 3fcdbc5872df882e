// Makes the TCP connections that Gloo's pairs run on, and keeps strangers out of them.
//
// The lower rank listens, and sends an invitation over the link. The higher rank dials and says the
// invitation's first secret, and the lower one answers with the second. Any other connection is
// dropped, and Gloo never sees it.
#pragma once

#include <unistd.h>

#include <array>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "link/wire.hpp"

namespace manyworld::detail {

/// A descriptor, or none. A module cannot use the library's Fd.
class OwnedSocket {
 public:
  OwnedSocket() = default;
  explicit OwnedSocket(int descriptor) noexcept : descriptor_(descriptor) {}
  OwnedSocket(OwnedSocket&& other) noexcept : descriptor_(other.release()) {}
  OwnedSocket& operator=(OwnedSocket other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~OwnedSocket() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }

  [[nodiscard]] int get() const noexcept { return descriptor_; }
  int release() noexcept { return std::exchange(descriptor_, -1); }
  explicit operator bool() const noexcept { return descriptor_ >= 0; }

 private:
  int descriptor_ = -1;
};

/// It is good for one connection.
struct Invitation {
  using Secret = std::array<char, 16>;

  std::string host;
  std::uint16_t port = 0;
  Secret knock{};
  Secret answer{};

  [[nodiscard]] ByteWriter encode() const;
  /// Empty if the bytes are no invitation.
  static std::optional<Invitation> decode(ByteReader& in);
};

/// Asked every few milliseconds. True makes the call that was given it throw.
using Aborted = std::function<bool()>;

// These block, and throw std::runtime_error. The sockets that they return do not block.

/// Listens at the IP address given for each rank, calls `invite` for each, and waits until all have
/// come. It has no time limit, since a guest that cannot come reports that itself.
std::map<int, OwnedSocket> receive_guests(
    const std::map<int, std::string>& hosts,
    const std::function<void(int rank, const Invitation&)>& invite, const Aborted& aborted);

OwnedSocket follow_invitation(const Invitation& invitation, std::chrono::milliseconds limit,
                              const Aborted& aborted);

}  // namespace manyworld::detail
