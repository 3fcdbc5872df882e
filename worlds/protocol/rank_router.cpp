// RankRouter: which of a rank's sessions an operation by rank reaches.
#include "protocol/rank_router.hpp"

#include <algorithm>
#include <utility>

namespace manyworld::detail {

void RankRouter::on_session_ended(const Leftovers& leftovers) {
  ended_[std::exchange(current_, 0)] = leftovers;
  // Two losses with no message between them are one to the program.
  for (auto before = ended_.begin(), next = std::next(before); next != ended_.end();
       before = next++) {
    // A program that has had a Peer from the inbox may be waiting for that very session's end.
    const bool known_to_inbox = before->first == last_inbox_source_ || has_messages(*before);
    if (!has_messages(*next)) ledger_.merge_into_next(before->first, known_to_inbox);
  }
}

void RankRouter::forget_finished(bool inbox_active) {
  std::erase_if(ended_, [&](const Ended& ended) {
    // The program can still drop a report unread, so a loss is kept until the rank has been
    // reached.
    const bool may_matter = reachable(ended.first) && ledger_.stands_alone(ended.first);
    if (may_matter || has_news(ended, inbox_active)) return false;
    ledger_.forget(ended.first);
    return true;
  });
}

SessionNumber RankRouter::route(SessionNumber oldest_with_message) {
  const SessionNumber loss = unreported_loss();
  if (oldest_with_message != 0 && (loss == 0 || oldest_with_message <= loss)) {
    return reached_ = oldest_with_message;
  }
  if (loss != 0) return loss;
  if (current_ != 0) reach_current();
  return newest_;
}

RankRouter::InboxSource RankRouter::next_for_inbox() const {
  for (const Ended& ended : ended_) {
    if (has_messages(ended)) return {ended.first, false};
    if (ledger_.owed_to_inbox(ended.first)) return {ended.first, true};
  }
  return {current_, false};
}

SessionNumber RankRouter::unreported_loss() const {
  for (const auto& [session, leftovers] : ended_) {
    if (reachable(session) && !ledger_.reported(session)) return session;
  }
  return 0;
}

bool RankRouter::has_news(const Ended& ended, bool inbox_active) const {
  const auto& [session, leftovers] = ended;
  return has_messages(ended) || leftovers.receives != 0 ||
         (inbox_active && ledger_.owed_to_inbox(session)) ||
         (reachable(session) && !ledger_.reported(session));
}

bool RankRouter::has_news(bool inbox_active) const {
  return std::ranges::any_of(ended_,
                             [&](const Ended& ended) { return has_news(ended, inbox_active); });
}

Backlog RankRouter::backlog() const {
  Backlog sum;
  for (const auto& [session, leftovers] : ended_) {
    if (!reachable(session)) continue;
    sum.cost += leftovers.backlog.cost;
    sum.prefetched += leftovers.backlog.prefetched;
  }
  return sum;
}

}  // namespace manyworld::detail
