// ReturnedMessages: what dropped receives give back to one slot after its deserted world has
// closed.
//
// The messages stay in their sessions, which this keeps alive for a later receive by rank. The
// world owns it and the slot does not, since a session owns its slot.
#pragma once

#include <map>
#include <memory>

#include "worlds/runtime/session.hpp"

namespace manyworld::detail {

class ReturnedMessages {
 public:
  /// Does nothing if the session has no message.
  void keep(Session& session) MW_UNDER_SLOT_LOCK {
    if (session.core_.queued_messages() == 0) return;
    sessions_.try_emplace(session.ordinal(), session.shared_from_this());
  }

  /// The oldest session that has a message for `receive`, or null.
  [[nodiscard]] std::shared_ptr<Session> session_for(const Receive& receive) const
      MW_UNDER_SLOT_LOCK {
    for (const auto& [number, session] : sessions_) {
      if (session->core_.has_queued(receive.tag)) return session;
    }
    return nullptr;
  }

 private:
  std::map<SessionNumber, std::shared_ptr<Session>> sessions_ MW_SLOT_GUARDED;
};

}  // namespace manyworld::detail
