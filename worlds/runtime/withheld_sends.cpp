// The sends by rank that are made while a loss is unreported and the rank is back.
#include "worlds/runtime/withheld_sends.hpp"

namespace manyworld::detail {

WithheldSends::Id WithheldSends::add(SendOp& send) {
  entries_.emplace(++last_id_, Entry{Ref(send)});
  return last_id_;
}

bool WithheldSends::mark_dropped(Id id, TimePoint now) {
  const auto found = entries_.find(id);
  if (found == entries_.end()) return false;
  found->second.dropped = true;
  if (dropped_++ == 0) hold_up_ends_ = now + longest_hold_up;
  return true;
}

Ref<SendOp> WithheldSends::take_next(bool last_call, TimePoint now) {
  while (!entries_.empty() && (entries_.begin()->second.dropped || last_call || now >= due())) {
    Entry oldest = std::move(entries_.extract(entries_.begin()).mapped());
    if (!oldest.dropped) continue;
    --dropped_;
    return std::move(oldest.send);
  }
  return {};
}

std::size_t WithheldSends::release_all() {
  for (auto& [id, entry] : entries_) entry.dropped = true;
  return entries_.size() - std::exchange(dropped_, entries_.size());
}

void WithheldSends::make_room(std::size_t limit) {
  if (entries_.size() >= limit && !entries_.begin()->second.dropped) {
    entries_.erase(entries_.begin());
  }
}

}  // namespace manyworld::detail
