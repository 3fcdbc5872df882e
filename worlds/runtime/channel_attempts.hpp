// ChannelAttempts: how the two sides of a session get a channel connected, or give it up.
//
// It owns the `channel` frames. A channel that is on trial may fail and be tried again. Any other
// takes its session along.
#pragma once

#include "protocol/session_core.hpp"
#include "watchdog/liveness.hpp"
#include "worlds/runtime/channels.hpp"

namespace manyworld::detail {

class ChannelAttempts {
 public:
  /// All five are the session's own.
  ChannelAttempts(Session& session, const std::shared_ptr<Context>& context, SessionCore& core,
                  Channels& channels, Liveness& liveness)
      : session_(session),
        context_(context),
        core_(core),
        channels_(channels),
        liveness_(liveness) {}

  /// Starts an attempt, unless the route has a channel, or its next attempt is not due.
  void start(Route route) MW_UNDER_SLOT_LOCK;
  /// Gives up an attempt on trial that has taken too long.
  void review(TimePoint now) MW_UNDER_SLOT_LOCK;
  /// For the peer's `channel` frame. False if it breaks the protocol.
  bool on_frame(ByteReader& body) MW_UNDER_SLOT_LOCK;

  // What this side's channel asks for and reports. See ChannelHost.
  void send_control(ChannelId id, ConstBytes bytes) MW_UNDER_SLOT_LOCK {
    tell_peer(id, News::control, bytes);
  }
  void on_connected(ChannelId id) MW_UNDER_SLOT_LOCK;
  void on_postponed(ChannelId id) MW_UNDER_SLOT_LOCK;
  void on_failed(ChannelId id, Errc code, const std::string& cause) MW_UNDER_SLOT_LOCK;

 private:
  /// What a `channel` frame says. The numbers are on the wire.
  enum class News : std::uint8_t {
    control,    ///< The channel's own bytes follow.
    connected,  ///< See ChannelTrial.
    gave_up,    ///< The same. The reason follows.
  };

  /// False if the session has ended, or if that attempt has been given up.
  bool is_current(ChannelId id) MW_UNDER_SLOT_LOCK {
    return core_.live() && id.attempt == channels_.id_of(id.route).attempt;
  }
  void tell_peer(ChannelId id, News news, ConstBytes rest = {}) MW_UNDER_SLOT_LOCK;
  /// Ends the attempt of a route that is on trial, and tells the peer.
  void give_up(Route route, const std::string& why) MW_UNDER_SLOT_LOCK;
  void on_given_up(Route route, const std::string& why) MW_UNDER_SLOT_LOCK;

  Session& session_;
  const std::shared_ptr<Context>& context_;
  SessionCore& core_;
  Channels& channels_;
  Liveness& liveness_;
};

}  // namespace manyworld::detail
