// The data that the parts of one SessionCore share. It is only data: through it a part can queue a
// frame, finish a request or ask for the session's end, but can never call another part.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "core/text.hpp"
#include "manyworld/status.hpp"
#include "protocol/effects.hpp"

namespace manyworld::detail {

/// The options of a world that its sessions' protocol depends on.
struct SessionOptions {
  std::string world;
  MessageSize limits;
  std::size_t inline_limit = 0;
  std::size_t window = 0;
  std::size_t max_window_extension = 0;
  std::size_t max_pending_sends = 0;
  std::size_t max_pending_receives = 0;
  std::size_t prefetch_limit = 0;
  Duration transfer_timeout{};
  /// Where tensors that were sent from a GPU are delivered.
  Device device{};
  /// For messages that go to the inbox.
  std::shared_ptr<const Allocator> allocator{};
};

/// How a session's payloads travel.
struct PayloadRoutes {
  /// Headers and inlined payloads.
  Route link = Route::tcp;
  /// Offered payloads in host memory.
  Route host = Route::tcp;
  /// Offered payloads on the GPU. Unset if they are staged through host memory.
  std::optional<Route> gpu{};
  /// The peer is on another machine or behind a relay, so round trips are dear.
  bool distant = false;
};

/// What all the sessions with one rank have moved.
struct PeerCounters {
  RouteBytes& on(Route route) noexcept { return bytes[static_cast<std::size_t>(route)]; }

  std::uint64_t messages_sent = 0;
  std::uint64_t messages_received = 0;
  std::array<RouteBytes, 8> bytes{};
};

struct SessionState {
  enum class Phase { waiting, live, ended };

  template <class... Parts>
  [[nodiscard]] Error error(Errc code, const Parts&... parts) const {
    return {.code = code, .world = options.world, .rank = rank, .cause = cat(parts...)};
  }
  /// For a request that was cancelled or timed out before its match.
  [[nodiscard]] Error unmatched_error(Errc why, std::string_view what,
                                      std::optional<Tag> tag) const;

  void succeed(Request& request) noexcept {
    request.finished = true;
    effects.finished.push(request);
  }
  void fail(Request& request, Error failure);
  /// With the reason why the session has ended.
  void fail_with_loss(Request& request);

  /// The session ends when the current input is done. The first reason counts.
  void request_end(Error reason);
  /// Ends it because a send failed that nobody waits for. The receiver would otherwise get later
  /// messages, and nobody would know that one is missing.
  void request_end_for_gap(const Error& failure);

  const SessionOptions& options;
  /// The peer's.
  const int rank;
  Effects& effects;
  PeerCounters& counters;

  Phase phase = Phase::waiting;
  PayloadRoutes routes{};
  FrameWriter frames{};
  std::optional<Error> end_request{};
  /// Set once it has ended.
  std::optional<Error> loss{};
};

/// For a send that is beyond the limits that the receiver has announced.
Error too_large_for_peer(const SessionOptions& options, int rank, const MessageSize& size,
                         const MessageSize& peer_limits);

}  // namespace manyworld::detail
