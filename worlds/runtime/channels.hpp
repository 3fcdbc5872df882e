// A session's channels, which open at first use.
#pragma once

#include <memory>
#include <optional>

#include "channel/channel.hpp"
#include "channel/channel_trial.hpp"
#include "protocol/session_state.hpp"
#include "worlds/runtime/slot_lock.hpp"

namespace manyworld::detail {

struct Context;

/// One attempt to connect a route's channel. Only a channel on trial has more than one.
struct ChannelId {
  Route route;
  std::uint8_t attempt;
};

/// A channel reports from its workers, through the session's `on_channel_...` calls. Under the
/// lock, this class only reads the session's fixed facts.
class Channels {
 public:
  /// Starts connecting the route's channel. True if it is new. It does nothing for the link.
  bool open(Session& session, Route route) MW_UNDER_SLOT_LOCK;
  /// The route must be `usable`.
  void start(const ChannelTransfer& transfer) MW_UNDER_SLOT_LOCK;
  /// Passes a `channel` frame's bytes to that route's channel. False if they break the protocol.
  bool deliver(Route route, ByteReader& body) MW_UNDER_SLOT_LOCK;
  void on_connected(Route route) MW_UNDER_SLOT_LOCK { entry_for(route)->connected = true; }
  void on_transfer_finished() MW_UNDER_SLOT_LOCK { --transfers_; }
  /// Gives all up, and has a worker destroy them. Returns how many still use the session's memory:
  /// each of those will call `Session::on_channel_released`.
  int abort(const std::shared_ptr<Context>& context) MW_UNDER_SLOT_LOCK;
  /// The same for one channel, which can be opened again.
  bool abort(Route route, const std::shared_ptr<Context>& context) MW_UNDER_SLOT_LOCK;

  void use_routes(const PayloadRoutes& routes, bool gpu_on_trial) MW_UNDER_SLOT_LOCK;
  /// Null unless that route is on trial.
  [[nodiscard]] ChannelTrial* trial_of(Route route) noexcept MW_UNDER_SLOT_LOCK {
    return trial_ && route == routes_.gpu ? &*trial_ : nullptr;
  }
  /// The route's current attempt, or else its next.
  [[nodiscard]] ChannelId id_of(Route route) noexcept MW_UNDER_SLOT_LOCK {
    const ChannelTrial* trial = trial_of(route);
    return {route, trial != nullptr ? trial->attempt() : std::uint8_t{0}};
  }
  /// Whether payloads may take that route now.
  [[nodiscard]] bool usable(Route route) noexcept MW_UNDER_SLOT_LOCK {
    const ChannelTrial* trial = trial_of(route);
    return trial == nullptr || trial->passed();
  }
  /// Corrects the GPU route in `status` by how its trial has gone, and sets `channels_connected`.
  void describe(PeerStatus& status) const MW_UNDER_SLOT_LOCK;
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
  std::optional<ChannelTrial> trial_;
  std::size_t transfers_ = 0;
};

}  // namespace manyworld::detail
