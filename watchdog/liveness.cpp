// Pure core: decides from the time alone whether a session's peer is frozen or its transfer
// stalled.
#include "watchdog/liveness.hpp"

#include <utility>

namespace manyworld::detail {

Liveness::Liveness(const Limits& limits, TimePoint now)
    : limits_(limits), heard_(now), looked_(now), transferred_(now) {
  schedule_heartbeat(now);
}

void Liveness::looked(std::optional<TimePoint> claimed, TimePoint now) noexcept {
  if (claimed) heard(std::min(std::max(*claimed, looked_), now));
  looked_ = now;
}

// Whatever has changed did so after the last look, which is all that is known of its time.
void Liveness::saw_path(const PathReport& path, TimePoint process_heard, TimePoint now) noexcept {
  const bool retransmitted = path_seen_ > heard_ && path.retransmissions != path_.retransmissions;
  if (path.has_hole || retransmitted) loss_seen_ = now;
  if (path.packets_received != path_.packets_received) heard(path_seen_);
  path_ = path;
  path_seen_ = now;

  const TimePoint answered = now - path.unanswered_for;
  // Answers are lost too, so they may be older if the process is known to run.
  const TimePoint explained = std::max(std::min(loss_seen_, answered),
                                       std::min(process_heard, later(answered, limits_.timeout)));
  reprieved_until_ =
      std::min(later(explained, limits_.timeout), later(heard_, limits_.transfer_timeout));
}

void Liveness::saw_link(const LinkProgress& progress, TimePoint now) noexcept {
  if (std::exchange(link_, progress) != progress) transferred(link_seen_);
  link_seen_ = now;
}

void Liveness::excuse(Duration pause, TimePoint now) noexcept {
  heard(std::min(now, later(heard_, pause)));
  transferred(std::min(now, later(transferred_, pause)));
}

Liveness::Health Liveness::health(TimePoint now, bool transferring) const noexcept {
  if (now >= silence_time()) return Health::silent;
  if (transferring && now >= stall_time()) return Health::stalled;
  return Health::alive;
}

bool Liveness::take_heartbeat(TimePoint now) noexcept {
  if (now < heartbeat_) return false;
  schedule_heartbeat(now);
  return true;
}

TimePoint Liveness::next_check(bool transferring) const noexcept {
  return std::min({heartbeat_, silence_time(), transferring ? stall_time() : never});
}

// Heartbeats fall on multiples of the interval, so that those of many worlds share one wake-up. The
// check at a heartbeat is also the first to notice a new transfer, so the interval is at most a
// second.
void Liveness::schedule_heartbeat(TimePoint now) noexcept {
  const Duration interval =
      std::max<Duration>(std::min({limits_.timeout / 4, limits_.peer_timeout / 4,
                                   limits_.transfer_timeout, Duration(std::chrono::seconds(1))}),
                         std::chrono::milliseconds(1));
  heartbeat_ = later(now - now.time_since_epoch() % interval, interval);
}

}  // namespace manyworld::detail
