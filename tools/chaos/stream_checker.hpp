// StreamChecker: checks the numbered messages from one sender, and times the pauses between them.
// The caller gives the time.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "chaos/payload.hpp"
#include "manyworld/error.hpp"

namespace manyworld::tools {

/// Whether the error is `peer_lost` or `peer_left`, after which a replacement may come.
bool ends_a_session(const Error& error);

struct StreamTotals {
  std::string world{};
  /// The `Stamp::stream` that its messages must have.
  std::uint64_t stream = 0;
  std::uint64_t messages = 0;
  /// Damaged, from another stream, repeated or out of order.
  std::uint64_t corrupt = 0;
  std::uint64_t missing = 0;
  /// Sessions that ended although no fault had been injected.
  std::uint64_t unexpected_losses = 0;
  /// The longest wait for a message while the sender was healthy, less the sender's interval
  /// and any time that was excused.
  Duration longest_pause{};
  /// The longest wait of which any part was excused, with that part included.
  Duration longest_excused_pause{};
};

/// Call it in the order that an inbox gives: a session's messages, its loss, and then the messages
/// of the next session.
class StreamChecker {
 public:
  using Time = std::chrono::steady_clock::time_point;

  enum class Phase {
    starting,  ///< No intact message has come yet.
    healthy,
    faulty,  ///< A fault has been injected, and not noticed yet.
    down,    ///< The loss has been reported, and no replacement has been heard yet.
    ended,   ///< The stream's last message has come, or `close` gave up on it.
  };

  /// `interval` is how long the sender sleeps between messages.
  StreamChecker(std::string world, std::uint64_t stream, Duration interval);

  /// `stamp` is what `verify_payload` returned. Returns true if the stream was `starting` or
  /// `down`, and this message shows that it now flows.
  bool received(const std::optional<Stamp>& stamp, Time now);
  /// The next loss is expected, and pauses do not count until a replacement is heard.
  void fault_injected(Time now);
  void lost(Time now);
  /// Does not count a pause between these times. It replaces the previous excuse.
  void excuse(Time from, Time until);
  /// Ends the check. If a healthy stream's last message has not come, it counts as missing.
  void close(Time now);

  [[nodiscard]] Phase phase() const noexcept { return phase_; }
  [[nodiscard]] const StreamTotals& totals() const noexcept { return totals_; }

 private:
  void measure_pause(Time now);

  StreamTotals totals_;
  Duration interval_;
  Phase phase_ = Phase::starting;
  std::uint64_t next_sequence_ = 0;
  Time last_message_{};
  Time excused_from_{};
  Time excused_until_{};
};

}  // namespace manyworld::tools
