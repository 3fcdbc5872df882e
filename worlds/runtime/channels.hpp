// A session's channels, which open at first use. Under the session's lock.
#pragma once

#include <memory>

#include "channel/channel.hpp"
#include "manyworld/backend.hpp"
#include "manyworld/tensor.hpp"

namespace manyworld::detail {

class Channels {
 public:
  explicit Channels(Session& session) : session_(session) {}

  /// Starts connecting the route's channel. It does nothing for the link.
  void prepare(Route route);
  void prepare_all();
  /// False if the route is the link, and the payload is the caller's to move.
  bool start(Route route, Direction direction, std::uint64_t offer,
             std::span<const Tensor> tensors);
  /// False if the frame breaks the protocol.
  bool on_frame(ByteReader& body);
  /// The session has ended. Each channel that still uses its memory holds it.
  void abort();

  [[nodiscard]] bool connected() const noexcept;
  /// A channel has transfers, so workers and not waiting threads do the work.
  [[nodiscard]] bool busy() const noexcept { return transfers_ != 0; }

 private:
  class Host;
  struct Entry {
    std::shared_ptr<Channel> channel;
    bool connected = false;
  };

  /// Null for the link, and for a route that is not this session's.
  Entry* entry_for(Route route) noexcept;

  Session& session_;
  Entry host_;
  Entry gpu_;
  std::size_t transfers_ = 0;
};

}  // namespace manyworld::detail
