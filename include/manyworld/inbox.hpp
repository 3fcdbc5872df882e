// Inbox: a fair queue over the messages of many worlds.
#pragma once

#include <memory>
#include <utility>

#include "manyworld/message.hpp"
#include "manyworld/work.hpp"

namespace manyworld {

/// Each world is in exactly one inbox: the one in its options, or else the manager's default.
/// Made by WorldManager::make_inbox. Copies refer to the same inbox.
class MANYWORLD_API Inbox {
 public:
  Inbox() = default;

  /// Receives the next whole message of any tag, taking senders in turn. Receives by rank or by
  /// Peer match first.
  ///
  /// Trouble comes as one error, after which the next call serves the others: `peer_lost` or
  /// `peer_left` for a session that ended, after its whole messages and before its successor's;
  /// `evicted`, `replaced` or `incompatible` for a world that closed by itself. `closed` means that
  /// the inbox or its manager is closed.
  ///
  /// From the first call on, large messages are fetched ahead, up to each world's `prefetch_limit`.
  Work<Message> recv_any(const WaitOptions& options = {}) const;

  /// Fails pending and later `recv_any` calls with `closed`. The worlds go on.
  void close() const;

  explicit operator bool() const noexcept { return impl_ != nullptr; }
  friend bool operator==(const Inbox&, const Inbox&) = default;

 private:
  friend struct detail::Access;
  explicit Inbox(std::shared_ptr<detail::InboxImpl> impl) : impl_(std::move(impl)) {}

  std::shared_ptr<detail::InboxImpl> impl_;
};

}  // namespace manyworld
