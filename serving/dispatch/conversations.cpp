// When a conversation's state is forgotten, and when that ends the conversation.
#include "dispatch/conversations.hpp"

#include <algorithm>

namespace manyworld::serving {

void Conversations::open(Id id, ConversationSettings settings) {
  rest(entries_[id] = {id, std::move(settings)});
}

Conversations::Entry* Conversations::find(Id id) noexcept {
  const auto found = entries_.find(id);
  return found != entries_.end() ? &found->second : nullptr;
}

void Conversations::start_over() noexcept {
  for (auto& [id, entry] : entries_) {
    entry.steps.clear();
    entry.route.clear();
    entry.compacted = entry.compacting = entry.has_gap = false;
    entry.unmerged.reset();
    // Short enough to need no allocation.
    if (!entry.replayable && entry.lost.empty()) entry.lost = "out of memory";
    if (entry.closed) stop_timing(entry);
  }
  std::erase_if(entries_, [](const auto& each) { return each.second.closed; });
}

void Conversations::add_step(Entry& entry, Id request) {
  entry.steps.push_back(request);
  stop_timing(entry);
}

void Conversations::stop_timing(Entry& entry) noexcept {
  if (entry.idle) idle_.erase(*std::exchange(entry.idle, {}));
}

void Conversations::rest(Entry& entry) {
  if (!entry.steps.empty()) return;
  entry.has_gap = false;
  if (entry.closed) {
    stop_timing(entry);
    unpin(entry, {});
    actions_.push_back({.kind = Action::Kind::discard, .id = entry.id});
    entries_.erase(Id{entry.id});
  } else if (!entry.idle) {
    entry.idle = idle_.insert(idle_.end(), {entry.id});
  }
}

void Conversations::pin(Entry& entry, const RouteIds& route) {
  entry.route = route;
  entry.state = ++last_state_;
  entry.seen = 0;
  entry.version = fleet_.at(route.front()).version;
  for (const Id replica : route) fleet_.at(replica).conversations.insert(entry.id);
}

void Conversations::record(Entry& entry, std::size_t bytes) {
  entry.seen = ++entry.inputs;
  entry.compacted = false;
  entry.unmerged.reset();
  entry.costly_replays = 0;
  if (!entry.replayable) return;
  entry.input_bytes += bytes;
  if (entry.settings.replay && entry.input_bytes <= entry.settings.max_replay_bytes) return;
  entry.replayable = false;
  actions_.push_back({.kind = Action::Kind::discard, .id = entry.id});
}

void Conversations::unpin(Entry& entry, std::string_view reason) {
  if (entry.route.empty()) return;
  for (const Id id : std::exchange(entry.route, {})) {
    KnownReplica* const replica = fleet_.find(id);
    if (replica == nullptr) continue;
    replica->conversations.erase(entry.id);
    actions_.push_back({Action::Kind::forget, id, entry.state});
  }
  if (entry.replayable) return;
  entry.lost = "the conversation's state is gone, since " + std::string(reason) + ", and " +
               (entry.settings.replay ? "its inputs have passed max_replay_bytes (" +
                                            std::to_string(entry.settings.max_replay_bytes) + ")"
                                      : "its replay is off");
}

void Conversations::on_replay_failed(Entry& entry, bool costly) {
  if (entry.unmerged) {
    std::tie(entry.inputs, entry.input_bytes) = *std::exchange(entry.unmerged, {});
    actions_.push_back({.kind = Action::Kind::restore, .id = entry.id});
  } else if (costly && ++entry.costly_replays == 2) {
    entry.lost =
        "the conversation cannot be rebuilt: twice a replica has hung or died in its replay";
    actions_.push_back({.kind = Action::Kind::discard, .id = entry.id});
  }
}

void Conversations::check_route(Entry& entry) {
  if (entry.route.empty()) return;
  bool had_better_move = !fleet_.is_connected(entry.route);
  for (const Id id : entry.route) {
    const KnownReplica* const replica = fleet_.find(id);
    if (replica == nullptr) return unpin(entry, "a replica was lost");
    had_better_move |= replica->draining || replica->health.stepped_out();
  }
  if (had_better_move && entry.replayable) unpin(entry, {});
}

bool Conversations::awaits_compaction(Entry& entry) {
  if (entry.settings.compacts && entry.route.empty() && entry.inputs > 1 && !entry.compacted) {
    entry.compacted = entry.compacting = true;
    actions_.push_back({.kind = Action::Kind::compact, .id = entry.id});
  }
  return entry.compacting;
}

TimePoint Conversations::expire_idle(TimePoint now) {
  for (auto each = idle_.rbegin(); each != idle_.rend() && each->since == never; ++each) {
    each->since = now;
  }
  while (!idle_.empty()) {
    const TimePoint due = after(idle_.front().since, idle_timeout_);
    if (now < due) return due;
    Entry& entry = entries_.at(idle_.front().conversation);
    stop_timing(entry);
    unpin(entry, "it had no step for idle_timeout (" + in_milliseconds(idle_timeout_) + ")");
  }
  return never;
}

bool Conversations::any_used_after(TimePoint time) const noexcept {
  return !idle_.empty() && idle_.back().since > time;
}

}  // namespace manyworld::serving
