// Peer: the handle of one life of the connection with another member.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "manyworld/fwd.hpp"

namespace manyworld {

/// What is sent through a Peer can never reach that member's replacement. Once its session has
/// ended, a Peer yields the whole messages that are left and then fails for ever.
/// Copies are cheap and compare equal. Operations on an empty Peer fail with `invalid_argument`.
class MANYWORLD_API Peer {
 public:
  Peer() = default;

  /// As World::send, World::recv, World::recv_into and World::discard, on this session alone.
  Work<void> send(const TensorList& tensors) const;
  Work<void> send(const TensorList& tensors, const SendOptions& options) const;
  Work<Message> recv() const;
  Work<Message> recv(const RecvOptions& options) const;
  Work<Message> recv_into(const TensorList& buffers) const;
  Work<Message> recv_into(const TensorList& buffers, const RecvOptions& options) const;
  std::size_t discard(Tag tag) const;

  /// As World::evict, but it can never hit a replacement.
  Result<void> evict(std::string_view reason = {}) const;

  /// The member's rank, or -1 for an empty Peer.
  [[nodiscard]] int rank() const noexcept;
  [[nodiscard]] const std::string& world_name() const noexcept;
  /// The random id of the member's run. It stays the same when that run reconnects.
  [[nodiscard]] std::uint64_t incarnation() const noexcept;
  /// The member's process id, as it sees it.
  [[nodiscard]] int pid() const noexcept;
  /// False once the session has ended.
  [[nodiscard]] bool connected() const noexcept;

  explicit operator bool() const noexcept { return session_ != nullptr; }
  friend bool operator==(const Peer&, const Peer&) = default;

 private:
  friend struct detail::Access;
  friend struct std::hash<Peer>;
  explicit Peer(std::shared_ptr<detail::Session> session) : session_(std::move(session)) {}

  std::shared_ptr<detail::Session> session_;
};

}  // namespace manyworld

template <>
struct std::hash<manyworld::Peer> {
  std::size_t operator()(const manyworld::Peer& peer) const noexcept {
    return std::hash<const void*>{}(peer.session_.get());
  }
};
