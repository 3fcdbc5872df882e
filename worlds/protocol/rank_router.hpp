// RankRouter: which of a rank's sessions an operation by rank reaches, and which the inbox hears
// next.
//
// An ended session comes before its successor, until the program has taken the messages that it
// left and has been told of its loss. Once an operation by rank has reached a later session, what
// an earlier one left belongs to its Peer alone.
#pragma once

#include <map>
#include <optional>

#include "protocol/loss_ledger.hpp"
#include "protocol/receiver.hpp"

namespace manyworld::detail {

/// What an ended session still has.
struct Leftovers {
  std::size_t messages = 0;
  /// Matched receives whose messages are still being copied.
  std::size_t receives = 0;
  Backlog backlog{};
};

class RankRouter {
 public:
  explicit RankRouter(LossLedger& ledger) : ledger_(ledger) {}

  /// Numbers a new session, which becomes the current one.
  SessionNumber start_session() noexcept { return current_ = ++newest_; }
  /// The current session has ended, and the ledger has recorded it.
  void on_session_ended(const Leftovers& leftovers);
  /// What an ended session has left has changed. One that was forgotten is remembered again.
  void update(SessionNumber session, const Leftovers& leftovers) { ended_[session] = leftovers; }
  /// Forgets the ended sessions that no operation by rank and no inbox will need.
  void forget_finished(bool inbox_active);
  void forget_all() noexcept { ended_.clear(); }

  /// The session for a new operation. For a receive, `oldest_with_message` is the first `reachable`
  /// ended session that has a message for it; otherwise it is 0. While the rank is away and nothing
  /// else is to be told, that is its last session, which fails the operation.
  SessionNumber route(SessionNumber oldest_with_message);
  /// The short cut for `route`: there is a current session, and none other to think of.
  [[nodiscard]] bool undisturbed() const noexcept { return current_ != 0 && ended_.empty(); }
  void reach_current() noexcept { reached_ = current_; }

  struct InboxSource {
    /// 0 if there is none.
    SessionNumber session = 0;
    /// Its loss comes next, and not a message.
    bool loss = false;
  };
  [[nodiscard]] InboxSource next_for_inbox() const;
  void on_message_for_inbox(SessionNumber session) noexcept { last_inbox_source_ = session; }

  /// The oldest session whose loss an operation by rank must still fail with, or 0.
  [[nodiscard]] SessionNumber unreported_loss() const;
  [[nodiscard]] bool remembers(SessionNumber session) const { return ended_.contains(session); }
  /// Whether an operation by rank or the inbox can still get the session's messages.
  [[nodiscard]] bool reachable(SessionNumber session) const noexcept { return session >= reached_; }
  /// Whether any ended session has a message or a loss that the program has not had.
  [[nodiscard]] bool has_news(bool inbox_active) const;
  /// What the ended sessions hold of the current one's window and limit on fetching ahead.
  [[nodiscard]] Backlog backlog() const;

 private:
  using Ended = std::map<SessionNumber, Leftovers>::value_type;

  [[nodiscard]] bool has_messages(const Ended& ended) const noexcept {
    return reachable(ended.first) && ended.second.messages != 0;
  }
  [[nodiscard]] bool has_news(const Ended& ended, bool inbox_active) const;

  LossLedger& ledger_;
  std::map<SessionNumber, Leftovers> ended_;
  SessionNumber newest_ = 0;
  /// 0 while the rank is away.
  SessionNumber current_ = 0;
  /// The newest session that an operation by rank has reached.
  SessionNumber reached_ = 0;
  SessionNumber last_inbox_source_ = 0;
};

}  // namespace manyworld::detail
