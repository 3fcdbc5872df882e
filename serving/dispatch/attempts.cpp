// Opens and closes hops, and counts them for each replica.
#include "dispatch/attempts.hpp"

#include <algorithm>
#include <bit>

namespace manyworld::serving {

Attempts::Entry& Attempts::add(Attempt attempt) {
  Entry& entry = *attempts_.emplace_hint(attempts_.end(), ++last_attempt_, std::move(attempt));
  open_hops(entry, 0);
  return entry;
}

void Attempts::open_hops(Entry& entry, std::size_t first) {
  Attempt& attempt = entry.second;
  const Stages before = attempt.holding();
  for (std::size_t stage = first; stage < attempt.route.size(); ++stage) {
    KnownReplica& replica = fleet_.at(attempt.route[stage]);
    attempt.open |= stage_bit(stage);
    ++replica.load;
    replica.last_attempt = std::max(replica.last_attempt, entry.first);
  }
  update_holding(attempt, before);
}

void Attempts::close_hop(Entry& entry, std::size_t stage) {
  Attempt& attempt = entry.second;
  if (!attempt.is_open(stage)) return;
  set_held_back(entry, false);
  const Stages before = attempt.holding();
  attempt.open &= ~stage_bit(stage);
  KnownReplica& replica = fleet_.at(attempt.route[stage]);
  --replica.load;
  if (replica.reserved_for == entry.first) replica.reserved_for = 0;
  if (replica.recalling == entry.first) replica.recalling = 0;
  update_holding(attempt, before);
}

void Attempts::reroute(Entry& entry, const RouteIds& rest) {
  Attempt& attempt = entry.second;
  const std::size_t first = attempt.route.size() - rest.size();
  for (std::size_t stage = attempt.route.size(); stage-- > first;) close_hop(entry, stage);
  std::ranges::copy_backward(rest, attempt.route.end());
  open_hops(entry, first);
}

void Attempts::set_held_back(Entry& entry, bool held_back) {
  Attempt& attempt = entry.second;
  if (attempt.held_back == held_back) return;
  const Stages before = attempt.holding();
  attempt.held_back = held_back;
  std::size_t& count = fleet_.at(attempt.route.back()).held_back;
  held_back ? ++count : --count;
  update_holding(attempt, before);
}

void Attempts::update_holding(const Attempt& attempt, Stages before) {
  for (Stages changed = before ^ attempt.holding(); changed != 0; changed &= changed - 1) {
    const auto stage = static_cast<std::size_t>(std::countr_zero(changed));
    std::size_t& holding = fleet_.at(attempt.route[stage]).holding;
    if ((before & stage_bit(stage)) != 0) {
      --holding;
    } else if (holding++ == 0) {
      note_progress(attempt.route[stage]);
    }
  }
}

void Attempts::erase_if_closed(const Entry& entry) {
  if (entry.second.open == 0) attempts_.erase(Id{entry.first});
}

void Attempts::erase_closed() {
  std::erase_if(attempts_, [](const Entry& entry) { return entry.second.open == 0; });
}

void Attempts::clear() noexcept {
  attempts_.clear();
  progressed_.clear();
  progressed_attempts_.clear();
}

void Attempts::restart_clocks(Duration now) noexcept {
  for (const Id id : progressed_) {
    KnownReplica* const replica = fleet_.find(id);
    if (replica == nullptr) continue;
    replica->progressed_at = now;
    replica->busy_elsewhere = false;
  }
  progressed_.clear();
  for (const Id id : progressed_attempts_) {
    if (Entry* const entry = find(id)) entry->second.progressed_at = now;
  }
  progressed_attempts_.clear();
}

Attempts::Entry* Attempts::find(Id attempt) noexcept {
  const auto found = attempts_.find(attempt);
  return found != attempts_.end() ? &*found : nullptr;
}

Attempts::Entry* Attempts::find_open(Id attempt, Id replica) noexcept {
  Entry* const entry = find(attempt);
  const KnownReplica* const known = fleet_.find(replica);
  const bool open =
      entry != nullptr && known != nullptr && entry->second.is_open_on(replica, known->stage);
  return open ? entry : nullptr;
}

}  // namespace manyworld::serving
