// Pure: ChannelTrial decides when a channel that may not work is tried, used and given up.
//
// Payloads are staged until the trial has passed. Each side ends an attempt by telling the other
// either that it has connected or that it has given up. The channel is used once both have
// connected, so an attempt that is given up has carried nothing.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "core/time.hpp"

namespace manyworld::detail {

class ChannelTrial {
 public:
  static constexpr std::chrono::seconds connect_limit{30};
  /// NCCL frees nothing of a communicator that is aborted before it has connected. So the attempts
  /// are few, and the pauses between them grow from a second to over an hour.
  static constexpr std::uint8_t max_attempts = 6;

  /// The number of the current attempt, or else of the next. Both sides count alike.
  [[nodiscard]] std::uint8_t attempt() const noexcept { return attempt_; }
  [[nodiscard]] bool may_start(TimePoint now) const noexcept {
    return attempt_ < max_attempts && now >= paused_until_;
  }
  /// The peer has started this attempt, so this side joins it whatever its own clock says.
  void on_peer_started() noexcept { paused_until_ = {}; }
  void start(TimePoint now) noexcept { current_ = Attempt{.deadline = now + connect_limit}; }
  void postpone(TimePoint now) noexcept { current_.deadline = now + connect_limit; }
  void on_connected() noexcept { current_.connected = true; }
  /// False if that breaks the protocol.
  bool on_peer_connected() noexcept {
    return current_.deadline != never && !std::exchange(current_.peer_connected, true);
  }

  [[nodiscard]] bool passed() const noexcept {
    return current_.connected && current_.peer_connected;
  }
  /// Once a side has said that it has connected, the other may be using the channel.
  [[nodiscard]] bool may_give_up() const noexcept { return !current_.connected; }
  [[nodiscard]] bool peer_may_give_up() const noexcept {
    return attempt_ < max_attempts && !current_.peer_connected;
  }
  [[nodiscard]] bool overdue(TimePoint now) const noexcept {
    return may_give_up() && now >= current_.deadline;
  }

  /// Either side has given up. Returns the pause until the next attempt; unset if there is none.
  std::optional<Duration> fail(std::string why, TimePoint now) {
    const std::chrono::seconds pause(1U << (3U * attempt_++));
    current_ = {};
    paused_until_ = now + pause;
    failure_ = std::move(why);
    if (attempt_ == max_attempts) return {};
    return pause;
  }
  /// Why the last attempt that has failed did so; empty if none has.
  [[nodiscard]] const std::string& failure() const noexcept { return failure_; }

 private:
  struct Attempt {
    /// `never` until it starts.
    TimePoint deadline = never;
    bool connected = false;
    bool peer_connected = false;
  };

  std::uint8_t attempt_ = 0;
  Attempt current_;
  TimePoint paused_until_{};
  std::string failure_;
};

}  // namespace manyworld::detail
