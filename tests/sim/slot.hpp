// A simulated slot: one other rank across all its sessions, as in worlds/runtime/slot.cpp.
#pragma once

#include <vector>

#include "session.hpp"

namespace manyworld::detail::sim {

class Slot {
 public:
  Slot(Node& node, int rank);

  void post(Letter& letter);
  void post(Request& request);
  void discard(Tag tag);
  void serve_inbox();
  /// Does whatever a change has made possible.
  void settle();

  /// Starts a session, in place of any that is live.
  Session& attach(Socket& socket);
  /// Waiting for the first connection, live, or the last that has ended.
  [[nodiscard]] Session& latest() const noexcept { return *reachable_.back(); }
  /// Null while the rank is away.
  [[nodiscard]] Session* live() const noexcept { return latest().live() ? &latest() : nullptr; }
  /// The sessions whose messages can still be received by rank, oldest first.
  [[nodiscard]] const std::vector<Session*>& reachable() const noexcept { return reachable_; }

 private:
  Session& target(const Request* request);

  std::vector<Session*> reachable_;
};

}  // namespace manyworld::detail::sim
