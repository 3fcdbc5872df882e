// One attempt to reach a member: the dialer's side of the handshake.
#pragma once

#include <functional>
#include <memory>

#include "link/call.hpp"

namespace manyworld::detail {

struct DialPlan {
  Callee callee;
  Terms terms;
  /// Makes the hello for a connection from `local`. It may throw Exception.
  std::function<Hello(const Endpoint& local)> hello;
  /// May refuse the incarnation that answered.
  std::function<std::optional<Refusal>(std::uint64_t incarnation)> vet;
  /// Exactly one of these two is called, later, unless the attempt is dropped first. A failure that
  /// is not the peer's refusal has the code `not_yet`.
  std::function<void(Connection)> on_connected;
  std::function<void(const Refusal&)> on_failed;
};

/// For the control thread only. Dropping the result gives the attempt up.
std::shared_ptr<Exchange> dial(ControlLoop& loop, Resolver& resolver, DialPlan plan);

}  // namespace manyworld::detail
