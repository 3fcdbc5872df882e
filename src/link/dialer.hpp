// One attempt to reach a member: the dialer's side of the handshake.
#pragma once

#include <functional>
#include <memory>

#include "link/outgoing_exchange.hpp"

namespace manyworld::detail {

struct DialPlan {
  DialTarget target;
  Terms terms;
  /// Makes the hello for a connection from `local`. It may throw Exception.
  std::function<Hello(const Endpoint& local)> hello;
  /// Returns a refusal if this member must not connect to the incarnation that answered.
  std::function<std::optional<Refusal>(std::uint64_t incarnation)> check_peer;
  /// A listener has answered, though perhaps only to refuse.
  std::function<void()> on_answered;
  /// Exactly one of these two is called, later, unless the attempt is dropped first. A failure that
  /// is not the peer's refusal has the code `not_yet`.
  std::function<void(Connection)> on_connected;
  std::function<void(const Refusal&)> on_failed;
};

/// For the control thread only. Dropping the result gives the attempt up.
std::shared_ptr<Exchange> dial(ControlLoop& loop, Resolver& resolver, DialPlan plan);

}  // namespace manyworld::detail
