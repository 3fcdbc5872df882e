// Pure core: one rank's view of its world. Whom to dial and when, and whether the world has formed.
//
// Each pair of ranks reconnects without the host's help: the higher rank dials the lower.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "core/time.hpp"
#include "link/handshake.hpp"
#include "worlds/membership/roster.hpp"

namespace manyworld::detail {

class MembershipView {
 public:
  struct Action {
    enum class Kind {
      dial,         ///< In place of any dial to `rank` that is under way. `text` is the address.
      end_session,  ///< Another incarnation now holds `rank`.
      formed,
      close,  ///< With `code`. `text` is the cause.
    };

    Kind kind;
    int rank = -1;
    std::uint64_t incarnation = 0;
    std::string text{};
    Errc code = Errc::internal;
  };
  using Actions = std::vector<Action>;

  static constexpr Duration first_backoff = std::chrono::milliseconds(1);
  static constexpr Duration longest_backoff = std::chrono::milliseconds(100);
  /// For a member that is full. Each refusal costs it most of a handshake.
  static constexpr Duration longest_backoff_if_busy = std::chrono::seconds(1);

  MembershipView(int rank, int size, std::string host_address);

  /// Starts the dials that are due. Call it first, after every input, and at `next_tick`.
  void tick(TimePoint now, Actions& actions);
  [[nodiscard]] TimePoint next_tick() const;

  void on_roster(const Roster& roster, Actions& actions);
  void on_connected(int rank, std::uint64_t incarnation, TimePoint now);
  void on_disconnected(int rank, bool said_goodbye, TimePoint now);
  void on_dial_failed(int rank, const Refusal& refusal, TimePoint now, Actions& actions);

  /// Whether the host has named this incarnation as the holder of a higher rank.
  [[nodiscard]] bool expects(int rank, std::uint64_t incarnation) const;
  [[nodiscard]] bool ever_formed() const noexcept { return ever_formed_; }
  [[nodiscard]] const std::optional<Epoch>& epoch() const noexcept { return epoch_; }
  /// How the last dial to `rank` failed; empty if none has since the last session.
  [[nodiscard]] const std::string& dial_failure(int rank) const;

 private:
  struct Other {
    /// Three incarnations, each 0 if there is none: the one that the host last listed, the one in
    /// the last complete roster, and the one that this member last connected to.
    std::uint64_t listed = 0;
    std::uint64_t in_last_complete_roster = 0;
    std::uint64_t met = 0;
    bool connected = false;
    TimePoint connected_at{};
    std::string address;
    TimePoint dial_at = never;
    Duration backoff{};
    std::string dial_failure;
  };

  Other& other(int rank) { return others_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] bool met_complete_roster() const;
  static void dial_again(Other& target, TimePoint now, Duration longest = longest_backoff);

  int rank_;
  std::vector<Other> others_;
  std::size_t missing_;
  std::optional<Epoch> epoch_;
  bool held_rank_ = false;
  bool whole_ = false;
  bool ever_formed_ = false;
};

}  // namespace manyworld::detail
