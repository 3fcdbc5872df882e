// Error: what went wrong, in which world and with which rank.
#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#include "manyworld/peer.hpp"

namespace manyworld {

/// New codes are only ever added at the end.
enum class Errc {
  invalid_argument = 1,  ///< The call itself is wrong; nothing was done.
  timeout,               ///< The operation's own timeout passed before it was matched.
  cancelled,             ///< `cancel()` came before the match.
  closed,                ///< This process left the world, or closed the inbox or the manager.
  peer_lost,             ///< The session ended: a crash, a freeze, a partition, an eviction.
  peer_left,             ///< The member said goodbye.
  mismatch,              ///< The buffers of `recv_into` do not fit, or collectives differ.
  queue_full,            ///< Too many unfinished operations.
  evicted,               ///< Another member threw this one out. The world is closed.
  replaced,              ///< Another process now holds this rank. The world is closed.
  incompatible,        ///< The host has another size, backend or wire version. The world is closed.
  address_in_use,      ///< The port is busy.
  name_in_use,         ///< This manager is already in a world of that name.
  unavailable,         ///< The backend or device cannot be used here.
  resource_exhausted,  ///< Out of memory or descriptors, or the allocator failed.
  forked,              ///< The handle was inherited through `fork()`.
  internal,            ///< A fault in Manyworld or an unexpected one from the system.
  unauthorized,        ///< The other side needs a token, or another one. A world is closed by it.
  too_large,           ///< Beyond a limit in the options, which the cause names. Nothing was done.
  handler_failed,      ///< Serving: a replica's handler threw.
  too_many_attempts,   ///< Serving: a request lost too many replicas, and is not tried again.
  conversation_lost,   ///< Serving: a conversation's state is gone, and cannot be replayed.
  too_few_survivors,   ///< `shrink` found fewer ranks than it needs.
  left_out,            ///< The others have shrunk the world without this rank.
};

/// The enumerator's name, such as "peer_lost".
MANYWORLD_API std::string_view to_string(Errc code) noexcept;

struct MANYWORLD_API Error {
  Errc code = Errc::internal;
  /// The world's name; empty if the error is not about one world.
  std::string world{};
  /// The other member's rank; -1 if the error is not about one.
  int rank = -1;
  /// For people. Its wording can change, so programs should look at `code`.
  std::string cause{};
  /// The session concerned, if there was one.
  Peer peer{};

  /// One line with the world and the cause: `world "left": rank 1 lost: silent for 2.0 s (...)`.
  [[nodiscard]] std::string message() const;
};

/// Thrown by `join`, `accept`, Tensor's functions and `Result::value()`.
class MANYWORLD_API Exception : public std::runtime_error {
 public:
  explicit Exception(Error error);

  [[nodiscard]] const Error& error() const noexcept { return error_; }
  [[nodiscard]] Errc code() const noexcept { return error_.code; }

 private:
  Error error_;
};

}  // namespace manyworld
