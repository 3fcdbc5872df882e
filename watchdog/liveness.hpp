// Pure core: decides from the time alone whether a session's peer is frozen or its transfer
// stalled.
#pragma once

#include <algorithm>

#include "core/path_report.hpp"
#include "core/time.hpp"

namespace manyworld::detail {

class Liveness {
 public:
  struct Limits {
    /// The silence after which we give the peer up.
    Duration timeout{};
    /// The same on the peer's side, which our heartbeats must also satisfy.
    Duration peer_timeout{};
    Duration transfer_timeout{};
    /// How far behind the real time the times given to `heard` and `transferred` can be.
    Duration clock_lag{};
  };

  struct LinkProgress {
    std::uint64_t traffic = 0;
    std::size_t undelivered_bytes = 0;
    /// Of a frame or a record that has not wholly come. A heartbeat comes in one piece.
    std::size_t partial_bytes = 0;

    friend bool operator==(const LinkProgress&, const LinkProgress&) = default;
  };

  enum class Health { alive, silent, stalled };

  Liveness() = default;
  Liveness(const Limits& limits, TimePoint now);

  /// Something has arrived from the peer. Any byte counts.
  void heard(TimePoint now) noexcept { heard_ = std::max(heard_, now); }
  /// Call it after each check for a heartbeat in shared memory. If there is a new one, `claimed` is
  /// its time on the peer's clock. That is clamped to between the last check and `now`, since the
  /// peer's clock may differ.
  void looked(std::optional<TimePoint> claimed, TimePoint now) noexcept;
  /// An incoming transfer has started or moved.
  void transferred(TimePoint now) noexcept { transferred_ = std::max(transferred_, now); }
  /// A heartbeat is late, so `saw_path` is worth its system calls.
  [[nodiscard]] bool overdue(TimePoint now) const noexcept {
    return silence(now) > limits_.timeout / 3;
  }
  /// Packets that cannot be read yet count as heard. And TCP can say nothing for seconds on a path
  /// that drops many. So while the peer's machine answers, the silence may last up to
  /// `transfer_timeout`, if packets are being lost or if its process was heard in another world, at
  /// `process_heard`.
  void saw_path(const PathReport& path, TimePoint process_heard, TimePoint now) noexcept;
  [[nodiscard]] TimePoint last_heard() const noexcept { return heard_; }
  /// While the link moves anything but heartbeats, in either direction, no transfer on it has
  /// stalled.
  void saw_link(const LinkProgress& progress, TimePoint now) noexcept;
  /// A GPU channel is being set up, which can take many seconds the first time. Until it is, or for
  /// half a minute, transfers cannot stall.
  void connecting(TimePoint now) noexcept { patient_until_ = now + std::chrono::seconds(30); }
  void connected(TimePoint now) noexcept {
    patient_until_ = {};
    transferred(now);
  }
  /// This process itself did not run for `pause`, so that time is not held against the peer.
  void excuse(Duration pause, TimePoint now) noexcept;

  [[nodiscard]] Health health(TimePoint now, bool transferring) const noexcept;
  [[nodiscard]] Duration silence(TimePoint now) const noexcept { return now - heard_; }
  /// True four times per timeout, and at least once a second.
  bool take_heartbeat(TimePoint now) noexcept;
  /// When `health` or `take_heartbeat` could next have news.
  [[nodiscard]] TimePoint next_check(bool transferring) const noexcept;

 private:
  [[nodiscard]] TimePoint expiry(TimePoint since, Duration limit) const noexcept {
    return later(later(since, limit), limits_.clock_lag);
  }
  [[nodiscard]] TimePoint silence_time() const noexcept {
    return std::max(expiry(heard_, limits_.timeout), reprieved_until_);
  }
  [[nodiscard]] TimePoint stall_time() const noexcept {
    return std::max(expiry(transferred_, limits_.transfer_timeout), patient_until_);
  }
  void schedule_heartbeat(TimePoint now) noexcept;

  Limits limits_;
  TimePoint heard_;
  TimePoint looked_;
  TimePoint transferred_;
  TimePoint heartbeat_;
  TimePoint patient_until_{};
  PathReport path_;
  TimePoint path_seen_{};
  TimePoint loss_seen_{};
  TimePoint reprieved_until_{};
  LinkProgress link_;
  TimePoint link_seen_{};
};

}  // namespace manyworld::detail
