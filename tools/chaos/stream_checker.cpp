// Counts a stream's messages and times its pauses.
#include "chaos/stream_checker.hpp"

#include <algorithm>
#include <utility>

namespace manyworld::tools {

bool ends_a_session(const Error& error) {
  return error.code == Errc::peer_lost || error.code == Errc::peer_left;
}

StreamChecker::StreamChecker(std::string world, std::uint64_t stream, Duration interval)
    : totals_{.world = std::move(world), .stream = stream}, interval_(interval) {}

bool StreamChecker::received(const std::optional<Stamp>& stamp, Time now) {
  ++totals_.messages;
  measure_pause(now);
  last_message_ = now;
  if (!stamp || stamp->stream != totals_.stream) {
    ++totals_.corrupt;
    ++next_sequence_;  // So that the same message does not also count as missing.
    return false;
  }
  if (stamp->sequence < next_sequence_) {
    ++totals_.corrupt;
    return false;
  }
  totals_.missing += stamp->sequence - next_sequence_;
  next_sequence_ = stamp->sequence + 1;

  // Messages that were sent before the fault may still arrive, and do not show a healthy sender.
  if (phase_ == Phase::faulty || phase_ == Phase::ended) return false;
  return std::exchange(phase_, stamp->last ? Phase::ended : Phase::healthy) != Phase::healthy;
}

void StreamChecker::fault_injected(Time now) {
  measure_pause(now);
  phase_ = Phase::faulty;
}

void StreamChecker::lost(Time now) {
  next_sequence_ = 0;
  if (phase_ == Phase::ended) return;
  measure_pause(now);
  if (phase_ != Phase::faulty) ++totals_.unexpected_losses;
  phase_ = Phase::down;
}

void StreamChecker::excuse(Time from, Time until) {
  excused_from_ = from;
  excused_until_ = until;
}

void StreamChecker::close(Time now) {
  measure_pause(now);
  if (phase_ == Phase::healthy) ++totals_.missing;
  phase_ = Phase::ended;
}

void StreamChecker::measure_pause(Time now) {
  if (phase_ != Phase::healthy) return;
  const Time due = last_message_ + interval_;
  Duration pause = now - due;
  const Duration excused = std::min(now, excused_until_) - std::max(due, excused_from_);
  if (excused > Duration::zero()) {
    totals_.longest_excused_pause = std::max(totals_.longest_excused_pause, pause);
    pause -= excused;
  }
  totals_.longest_pause = std::max(totals_.longest_pause, pause);
}

}  // namespace manyworld::tools
