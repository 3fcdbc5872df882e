// How two members find out, by trying, whether they can share memory.
//
// The one who answers listens on a Unix socket with a random name. If the dialer can reach it, they
// are on one machine, and the dialer passes a sealed memfd through it.
#pragma once

#include <memory>
#include <string>

#include "core/process.hpp"
#include "link/link.hpp"

namespace manyworld::detail {

/// Sent over TCP. The secret tells the dialer from any other local process.
struct ShmTicket {
  std::uint64_t name = 0;
  std::uint64_t secret = 0;
  bool in_directory = false;
};

/// Its calls throw Exception with the reason why memory cannot be shared.
class ShmInvitation {
 public:
  /// An empty `directory` means the network namespace's abstract sockets.
  explicit ShmInvitation(const std::string& directory);
  ShmInvitation(const ShmInvitation&) = delete;
  ShmInvitation& operator=(const ShmInvitation&) = delete;
  ~ShmInvitation();

  [[nodiscard]] const ShmTicket& ticket() const noexcept { return ticket_; }
  /// After the dialer has said that `follow_invitation` succeeded.
  std::unique_ptr<Link> collect();

 private:
  ShmTicket ticket_;
  std::string path_;
  Fd listener_;
};

std::unique_ptr<Link> follow_invitation(const ShmTicket& ticket, const std::string& directory);

}  // namespace manyworld::detail
