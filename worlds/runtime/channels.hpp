// A session's channels, which open at first use.
#pragma once

#include <memory>

#include "channel/channel.hpp"
#include "protocol/session_state.hpp"
#include "worlds/runtime/slot_lock.hpp"

namespace manyworld::detail {

struct Context;

/// A channel reports from its workers, through the session's `on_channel_...` calls. Under the
/// lock, this class only reads the session's fixed facts.
class Channels {
 public:
  /// Starts connecting the route's channel. True if it is new. It does nothing for the link.
  bool open(Session& session, Route route) MW_UNDER_SLOT_LOCK;
  /// The channel must be open.
  void start(const ChannelTransfer& transfer) MW_UNDER_SLOT_LOCK;
  /// Passes a `channel` frame's bytes to that route's channel. False if they break the protocol.
  bool deliver(Route route, ByteReader& body) MW_UNDER_SLOT_LOCK;
  void on_connected(Route route) MW_UNDER_SLOT_LOCK { entry_for(route)->connected = true; }
  void on_transfer_finished() MW_UNDER_SLOT_LOCK { --transfers_; }
  /// Gives all up, and has a worker destroy them. Returns how many still use the session's memory:
  /// each of those will call `Session::on_channel_released`.
  int abort(const std::shared_ptr<Context>& context) MW_UNDER_SLOT_LOCK;

  void use_routes(const PayloadRoutes& routes) MW_UNDER_SLOT_LOCK { routes_ = routes; }
  [[nodiscard]] bool connected() const noexcept MW_UNDER_SLOT_LOCK;
  /// A channel has transfers, so workers and not waiting threads do the work.
  [[nodiscard]] bool busy() const noexcept MW_UNDER_SLOT_LOCK { return transfers_ != 0; }

 private:
  struct Entry {
    std::shared_ptr<Channel> channel;
    bool connected = false;
  };

  /// Null for the link, and for a route that is not this session's.
  Entry* entry_for(Route route) noexcept;

  PayloadRoutes routes_;
  Entry host_;
  Entry gpu_;
  std::size_t transfers_ = 0;
};

}  // namespace manyworld::detail
