// Counts a stream's messages and times its outages and pauses.
#include "chaos/ledger.hpp"

#include <algorithm>
#include <utility>

namespace manyworld::tools {

Ledger::Ledger(std::string world, std::uint64_t stream, Duration interval)
    : tally_{.world = std::move(world)}, stream_(stream), interval_(interval) {}

void Ledger::received(const std::optional<Stamp>& stamp, Time now) {
  ++tally_.messages;
  note_pause(now);
  last_message_ = now;
  if (!stamp || stamp->stream != stream_) {
    ++tally_.corrupt;
    ++next_sequence_;  // It is not missing as well.
    return;
  }
  if (stamp->sequence < next_sequence_) {
    ++tally_.corrupt;
    return;
  }
  tally_.missing += stamp->sequence - next_sequence_;
  next_sequence_ = stamp->sequence + 1;

  // What a struck sender had already sent is no sign of health.
  if (phase_ == Phase::struck || phase_ == Phase::ended) return;
  if (restarted_at_) tally_.outages.back().time_to_heal = now - *restarted_at_;
  restarted_at_.reset();
  phase_ = stamp->last ? Phase::ended : Phase::healthy;
}

void Ledger::struck(FaultKind kind, Time now) {
  note_pause(now);
  tally_.outages.push_back({.kind = kind});
  struck_at_ = now;
  restarted_at_.reset();
  phase_ = Phase::struck;
}

void Ledger::lost(Time now) {
  next_sequence_ = 0;
  if (phase_ == Phase::ended) return;
  note_pause(now);
  if (phase_ == Phase::struck) {
    tally_.outages.back().time_to_notice = now - struck_at_;
  } else {
    ++tally_.unprovoked_losses;
  }
  phase_ = Phase::down;
}

void Ledger::restarted(Time now) {
  if (!tally_.outages.empty()) restarted_at_ = now;
}

void Ledger::excuse(Time from, Time until) {
  excused_from_ = from;
  excused_until_ = until;
}

void Ledger::close(Time now) {
  note_pause(now);
  if (phase_ == Phase::healthy) ++tally_.missing;
  phase_ = Phase::ended;
}

void Ledger::note_pause(Time now) {
  if (phase_ != Phase::healthy) return;
  const Time due = last_message_ + interval_;
  Duration pause = now - due;
  const Duration excused = std::min(now, excused_until_) - std::max(due, excused_from_);
  if (excused > Duration::zero()) {
    tally_.longest_excused_pause = std::max(tally_.longest_excused_pause, pause);
    pause -= excused;
  }
  tally_.longest_pause = std::max(tally_.longest_pause, pause);
}

}  // namespace manyworld::tools
