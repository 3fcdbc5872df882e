// Matches the ranks' sightings to faults by incarnation, so worlds and their ranks can be anything.
#include "chaos/timeline.hpp"

#include <algorithm>
#include <utility>

namespace manyworld::tools {
namespace {

using namespace std::chrono_literals;
using Outcome = Incident::Outcome;

/// A watchdog can fire just as its victim thaws, and the news takes a moment to come.
constexpr Duration late_notice = 500ms;
/// A loss is taken for the sign of a crash if it came at most this long before the process's end.
constexpr Duration early_notice = 10s;

void add_notice(Incident& incident, Notice notice) {
  const auto place = std::ranges::upper_bound(incident.notices, notice.at, {}, &Notice::at);
  incident.witnesses.insert(notice.by);
  incident.notices.insert(place, std::move(notice));
}

}  // namespace

Timeline::Timeline(int first_rank, int ranks, Time start, Duration patience)
    : start_(start), patience_(patience) {
  for (int rank = 0; rank < ranks; ++rank) lanes_[first_rank + rank];
}

Duration Timeline::elapsed(Time now) {
  length_ = std::max(length_, now - start_);
  return now - start_;
}

void Timeline::started(int rank, int pid, Time now) {
  Lane& lane = lanes_.at(rank);
  lane.lives.push_back({.pid = pid, .from = elapsed(now)});
  lane.early_notices.clear();
  thawed(rank, now);
}

void Timeline::thawed(int rank, Time now) {
  for (const std::size_t index : open_) {
    Incident& incident = incidents_[index];
    if (incident.rank == rank && !incident.undone_at) incident.undone_at = elapsed(now);
  }
}

void Timeline::saw(int rank, const Sighting& sighting) {
  owners_[sighting.incarnation] = latest_life(rank);
  std::vector<Session>& sessions = lanes_.at(rank).sessions;
  const auto of_this_world = [&](const Session& one) { return one.own == sighting.incarnation; };
  if (sighting.kind == EventKind::peer_joined) {
    sessions.push_back({sighting.incarnation, sighting.peer_incarnation, sighting.time - start_});
    if (Lane* other = lane_of(sighting.peer_incarnation)) other->early_notices.erase(rank);
  } else if (sighting.kind == EventKind::closed) {
    std::erase_if(sessions, of_this_world);
  } else if (sighting.kind != EventKind::formed) {
    const auto session = std::ranges::find_if(sessions, [&](const Session& one) {
      return of_this_world(one) && one.other == sighting.peer_incarnation;
    });
    if (session != sessions.end()) sessions.erase(session);
    note_loss(rank, sighting);
  }
}

void Timeline::note_loss(int witness, const Sighting& sighting) {
  const auto owner = owners_.find(sighting.peer_incarnation);
  if (owner == owners_.end() || owner->second.first == witness) return;
  Notice notice{sighting.time - start_, witness, sighting.world, sighting.cause};
  const auto latest = latest_incident_.find(owner->second);
  if (latest != latest_incident_.end() && open_.contains(latest->second)) {
    Incident& incident = incidents_[latest->second];
    // The moment of a crash is known only from its signs.
    if (!incident.fault) incident.at = std::min(incident.at, notice.at);
    if (notice.at >= incident.at) add_notice(incident, std::move(notice));
  } else if (Lane* lane = lane_of(sighting.peer_incarnation)) {
    lane->early_notices.insert_or_assign(witness, std::move(notice));
  }
}

Timeline::Lane* Timeline::lane_of(std::uint64_t incarnation) {
  const auto owner = owners_.find(incarnation);
  if (owner == owners_.end() || owner->second != latest_life(owner->second.first)) return nullptr;
  return &lanes_.at(owner->second.first);
}

std::optional<Duration> Timeline::connected_since(int witness, int rank) {
  std::optional<Duration> newest;
  for (const Session& session : lanes_.at(witness).sessions) {
    if (lane_of(session.other) != &lanes_.at(rank)) continue;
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
  latest_incident_[latest_life(incident.rank)] = incidents_.size();
  open_.insert(incidents_.size());
  return incidents_.emplace_back(std::move(incident));
}

void Timeline::struck(int rank, FaultKind kind, Time now) {
  open_incident(
      {.rank = rank, .fault = kind, .what = std::string(to_string(kind)), .at = elapsed(now)});
}

void Timeline::failed(int rank, ExitStatus status, Time now) {
  Incident& incident = open_incident({.rank = rank, .what = to_string(status), .at = elapsed(now)});
  for (const auto& [witness, notice] : lanes_.at(rank).early_notices) {
    if (elapsed(now) - notice.at > early_notice) continue;
    incident.at = std::min(incident.at, notice.at);
    add_notice(incident, notice);
  }
}

void Timeline::ended(int rank, ExitStatus status, bool comes_back, Time now) {
  Lane& lane = lanes_.at(rank);
  lane.lives.back().until = elapsed(now);
  lane.lives.back().status = status;
  lane.sessions.clear();
  lane.gone = !comes_back;
}

void Timeline::decide(Incident& incident, Duration now) {
  const auto gone = [this](int rank) { return lanes_.at(rank).gone; };
  if (incident.witnesses.empty()) {
    if (incident.undone_at || gone(incident.rank)) incident.outcome = Outcome::not_observed;
    return;
  }
  // A victim that is gone for good still waits for its notice.
  if (std::ranges::all_of(incident.witnesses, gone) ||
      (gone(incident.rank) && !incident.notices.empty())) {
    incident.outcome = Outcome::cut_short;
    return;
  }
  if (!incident.undone_at) return;

  bool whole = !lives(incident.rank).back().until;
  Duration healed_at = *incident.undone_at;
  for (const int witness : incident.witnesses) {
    if (gone(witness)) continue;
    const std::optional<Duration> since = connected_since(witness, incident.rank);
    const auto notice = std::ranges::find(incident.notices, witness, &Notice::by);
    whole = whole && since && (notice == incident.notices.end() || *since >= notice->at);
    healed_at = std::max(healed_at, since.value_or(healed_at));
  }
  if (whole && incident.notices.empty() && incident.fault == FaultKind::freeze) {
    if (now >= *incident.undone_at + late_notice) incident.outcome = Outcome::outlasted;
  } else if (whole) {
    incident.healed_at = healed_at;
    incident.outcome = Outcome::healed;
  } else if (now >= *incident.undone_at + patience_) {
    incident.outcome = Outcome::never_healed;
  }
}

void Timeline::review(Time now) {
  const Duration time = elapsed(now);
  for (const std::size_t index : open_) decide(incidents_[index], time);
  std::erase_if(open_, [this](std::size_t i) { return incidents_[i].outcome != Outcome::open; });
}

bool Timeline::all_connected() const {
  return std::ranges::none_of(lanes_,
                              [](const auto& lane) { return lane.second.sessions.empty(); });
}

void Timeline::close(Time now) {
  review(now);
  for (const std::size_t index : std::exchange(open_, {})) {
    Incident& incident = incidents_[index];
    incident.outcome = incident.witnesses.empty() ? Outcome::not_observed : Outcome::cut_short;
  }
}

}  // namespace manyworld::tools
