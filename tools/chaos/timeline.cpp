// Matches the ranks' events to faults by incarnation, so it needs to know nothing of their worlds.
#include "chaos/timeline.hpp"

#include <algorithm>
#include <utility>

#include "manyworld/detail/serving_worlds.hpp"

namespace manyworld::tools {
namespace {

using namespace std::chrono_literals;
using Outcome = Incident::Outcome;

/// How long after a thaw a notice may still come: a watchdog can fire just as its victim thaws.
constexpr Duration late_notice_window = 500ms;
/// A loss counts as the notice of a crash if it came at most this long before the process ended.
constexpr Duration early_notice_window = 10s;

void add_notice(Incident& incident, Notice notice) {
  const auto place = std::ranges::upper_bound(incident.notices, notice.at, {}, &Notice::at);
  incident.witnesses.insert(notice.by);
  incident.notices.insert(place, std::move(notice));
}

}  // namespace

std::optional<Duration> Incident::time_to_notice() const {
  if (notices.empty()) return std::nullopt;
  return notices.front().at - at;
}

std::optional<Duration> Incident::time_to_heal() const {
  if (!healed_at || !undone_at) return std::nullopt;
  return *healed_at - *undone_at;
}

Timeline::Timeline(int first_rank, int ranks, Time start, std::optional<Duration> patience)
    : start_(start), patience_(patience) {
  for (int rank = 0; rank < ranks; ++rank) ranks_[first_rank + rank];
}

Duration Timeline::elapsed(Time now) {
  length_ = std::max(length_, now - start_);
  return now - start_;
}

void Timeline::started(int rank, int pid, Time now) {
  RankState& state = ranks_.at(rank);
  state.processes.push_back({.pid = pid, .from = elapsed(now)});
  state.early_notices.clear();
  thawed(rank, now);
}

void Timeline::thawed(int rank, Time now) {
  for (const std::size_t index : open_) {
    Incident& incident = incidents_[index];
    if (incident.rank == rank && !incident.undone_at) incident.undone_at = elapsed(now);
  }
}

void Timeline::add_event(int rank, const EventRecord& event) {
  owners_[event.incarnation] = latest_process(rank);
  if (const auto name = detail::replica_named_by(event.world); name && event.rank != 0) {
    ranks_.at(rank).processes.back().replica = *name;
  }
  std::vector<SessionRecord>& sessions = ranks_.at(rank).sessions;
  const auto of_this_world = [&](const SessionRecord& one) { return one.own == event.incarnation; };
  if (event.kind == EventKind::peer_joined) {
    sessions.push_back({event.incarnation, event.peer_incarnation, event.time - start_});
    if (RankState* other = state_of_owner(event.peer_incarnation)) other->early_notices.erase(rank);
  } else if (event.kind == EventKind::closed) {
    std::erase_if(sessions, of_this_world);
  } else if (event.kind != EventKind::formed) {
    const auto session = std::ranges::find_if(sessions, [&](const SessionRecord& one) {
      return of_this_world(one) && one.other == event.peer_incarnation;
    });
    if (session != sessions.end()) sessions.erase(session);
    record_loss(rank, event);
  }
}

void Timeline::heard_from(int witness, int rank, std::uint64_t incarnation, Time now) {
  owners_[incarnation] = latest_process(rank);
  add_event(witness,
            {.time = now, .kind = EventKind::peer_joined, .peer_incarnation = incarnation});
}

void Timeline::lost(int witness, std::uint64_t incarnation, Time now) {
  add_event(witness, {.time = now, .kind = EventKind::peer_lost, .peer_incarnation = incarnation});
}

void Timeline::record_loss(int witness, const EventRecord& event) {
  const auto owner = owners_.find(event.peer_incarnation);
  if (owner == owners_.end() || owner->second.first == witness) return;
  Notice notice{event.time - start_, witness, event.world, event.cause};
  const auto latest = latest_incident_.find(owner->second);
  if (latest != latest_incident_.end() && open_.contains(latest->second)) {
    Incident& incident = incidents_[latest->second];
    // Nobody knows just when a crash happened, so take the earliest sign of it.
    if (!incident.fault) incident.at = std::min(incident.at, notice.at);
    if (notice.at >= incident.at) add_notice(incident, std::move(notice));
  } else if (RankState* state = state_of_owner(event.peer_incarnation)) {
    state->early_notices.insert_or_assign(witness, std::move(notice));
  }
}

Timeline::RankState* Timeline::state_of_owner(std::uint64_t incarnation) {
  const auto owner = owners_.find(incarnation);
  if (owner == owners_.end() || owner->second != latest_process(owner->second.first))
    return nullptr;
  return &ranks_.at(owner->second.first);
}

std::optional<Duration> Timeline::connected_since(int witness, int rank) {
  std::optional<Duration> newest;
  for (const SessionRecord& session : ranks_.at(witness).sessions) {
    if (state_of_owner(session.other) != &ranks_.at(rank)) continue;
    newest = std::max(newest.value_or(session.since), session.since);
  }
  return newest;
}

Incident& Timeline::open_incident(Incident incident) {
  for (int other = first_rank(); other <= last_rank(); ++other) {
    if (other != incident.rank && connected_since(other, incident.rank)) {
      incident.witnesses.insert(other);
    }
  }
  incident.replica = processes(incident.rank).back().replica;
  latest_incident_[latest_process(incident.rank)] = incidents_.size();
  open_.insert(incidents_.size());
  return incidents_.emplace_back(std::move(incident));
}

void Timeline::fault_injected(int rank, FaultKind kind, Time now) {
  open_incident(
      {.rank = rank, .fault = kind, .what = std::string(to_string(kind)), .at = elapsed(now)});
}

void Timeline::failed(int rank, ExitStatus status, Time now) {
  Incident& incident = open_incident({.rank = rank, .what = to_string(status), .at = elapsed(now)});
  for (const auto& [witness, notice] : ranks_.at(rank).early_notices) {
    if (elapsed(now) - notice.at > early_notice_window) continue;
    incident.at = std::min(incident.at, notice.at);
    add_notice(incident, notice);
  }
}

void Timeline::ended(int rank, ExitStatus status, bool comes_back, Time now) {
  RankState& state = ranks_.at(rank);
  state.processes.back().until = elapsed(now);
  state.processes.back().status = status;
  state.sessions.clear();
  state.gone = !comes_back;
}

void Timeline::decide(Incident& incident, Duration now) {
  const auto gone = [this](int rank) { return ranks_.at(rank).gone; };
  if (incident.witnesses.empty()) {
    if (incident.undone_at || gone(incident.rank)) incident.outcome = Outcome::not_observed;
    return;
  }
  // If the victim will not be restarted, the incident stays open until somebody has noticed.
  if (std::ranges::all_of(incident.witnesses, gone) ||
      (gone(incident.rank) && !incident.notices.empty())) {
    incident.outcome = Outcome::cut_short;
    return;
  }
  if (!incident.undone_at) return;

  bool reconnected = !processes(incident.rank).back().until;
  Duration healed_at = *incident.undone_at;
  for (const int witness : incident.witnesses) {
    if (gone(witness)) continue;
    const std::optional<Duration> since = connected_since(witness, incident.rank);
    const auto notice = std::ranges::find(incident.notices, witness, &Notice::by);
    reconnected =
        reconnected && since && (notice == incident.notices.end() || *since >= notice->at);
    healed_at = std::max(healed_at, since.value_or(healed_at));
  }
  if (reconnected && incident.notices.empty() && incident.fault == FaultKind::freeze) {
    if (now >= *incident.undone_at + late_notice_window) incident.outcome = Outcome::within_timeout;
  } else if (reconnected) {
    incident.healed_at = healed_at;
    incident.outcome = Outcome::healed;
  } else if (patience_ && now >= *incident.undone_at + *patience_) {
    incident.outcome = Outcome::never_healed;
  }
}

void Timeline::update_outcomes(Time now) {
  const Duration time = elapsed(now);
  for (const std::size_t index : open_) decide(incidents_[index], time);
  std::erase_if(open_, [this](std::size_t i) { return incidents_[i].outcome != Outcome::open; });
}

bool Timeline::all_connected() const {
  return std::ranges::none_of(ranks_,
                              [](const auto& state) { return state.second.sessions.empty(); });
}

void Timeline::close(Time now) {
  update_outcomes(now);
  for (const std::size_t index : std::exchange(open_, {})) {
    Incident& incident = incidents_[index];
    incident.outcome = incident.witnesses.empty() ? Outcome::not_observed : Outcome::cut_short;
  }
}

}  // namespace manyworld::tools
