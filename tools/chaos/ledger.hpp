// Ledger: the account of one world's stream through its faults. It owns no clock.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "chaos/payload.hpp"
#include "chaos/schedule.hpp"

namespace manyworld::tools {

struct Outage {
  FaultKind kind = FaultKind::kill;
  /// From the fault to the report of the loss.
  std::optional<Duration> time_to_notice{};
  /// From the restart to the replacement's first intact message.
  std::optional<Duration> time_to_heal{};
};

struct Tally {
  std::string world{};
  std::uint64_t messages = 0;
  /// Damaged, from another stream, repeated or out of order.
  std::uint64_t corrupt = 0;
  std::uint64_t missing = 0;
  /// Sessions that ended although no fault had struck them.
  std::uint64_t unprovoked_losses = 0;
  std::vector<Outage> outages{};
  /// The longest wait for a message while the sender was healthy, less the sender's interval
  /// and any time that was excused.
  Duration longest_pause{};
  /// The longest such wait of which some was excused, in full.
  Duration longest_excused_pause{};
};

/// Feed it in the order that an inbox gives: a session's messages, its loss, then its successor's.
class Ledger {
 public:
  using Time = std::chrono::steady_clock::time_point;

  enum class Phase {
    starting,  ///< No intact message has come yet.
    healthy,
    struck,  ///< A fault has been injected, and not noticed yet.
    down,    ///< The loss has been reported, and no replacement has been heard yet.
    ended,   ///< The stream's last message has come, or `close` gave up on it.
  };

  /// `interval` is how long the sender rests between messages.
  Ledger(std::string world, std::uint64_t stream, Duration interval);

  /// `stamp` is what `verify_payload` said.
  void received(const std::optional<Stamp>& stamp, Time now);
  void struck(FaultKind kind, Time now);
  void lost(Time now);
  void restarted(Time now);
  /// Does not count a pause between these times. It replaces the previous excuse.
  void excuse(Time from, Time until);
  /// Ends the account. A healthy stream whose last message has not come is missing at least that.
  void close(Time now);

  [[nodiscard]] Phase phase() const noexcept { return phase_; }
  [[nodiscard]] const Tally& tally() const noexcept { return tally_; }

 private:
  void note_pause(Time now);

  Tally tally_;
  std::uint64_t stream_;
  Duration interval_;
  Phase phase_ = Phase::starting;
  std::uint64_t next_sequence_ = 0;
  Time last_message_{};
  Time struck_at_{};
  Time excused_from_{};
  Time excused_until_{};
  /// Set while the latest outage waits to heal.
  std::optional<Time> restarted_at_;
};

}  // namespace manyworld::tools
