// The checks on who is in a world, and on why its sessions end.
//
// They judge by their own records and by the faults that really happened, not by what the library
// believes.
#pragma once

#include <array>
#include <vector>

#include "plan.hpp"
#include "records.hpp"
#include "worlds/membership/roster.hpp"

namespace manyworld::detail::sim {

/// For one world.
class MembershipChecks {
 public:
  /// Incarnations by rank, where 0 is none.
  using Holders = std::array<std::uint64_t, max_ranks>;

  /// The host's directory has changed, and it has sessions with `holders`.
  void on_directory(const Participant& host, const Holders& holders);
  void on_rank_taken(Participant& host, const Participant& claimant);
  void on_roster(Participant& member, const Roster& roster);
  void after_roster(Participant& member);
  /// The MembershipView has asked for this session to be ended.
  void on_fenced(const SessionRecord& session);
  void on_connecting(Participant& member, const Participant& peer);
  void on_parted(Participant& member);
  void on_formed(Participant& member);
  void on_eviction(const Participant& victim) { evicted_.push_back(&victim); }
  void on_closing(const Participant& member, Errc code);

 private:
  struct IssuedEpoch {
    Epoch epoch;
    Holders holders;
  };

  [[nodiscard]] const Holders* holders_in(const Epoch& epoch) const;

  std::vector<IssuedEpoch> epochs_;
  std::vector<const Participant*> evicted_;
  std::vector<const Participant*> found_rank_taken_;
};

/// Each session that has ended must have had a reason to, and none may outlast its timeout.
void check_sessions(Process& process);

}  // namespace manyworld::detail::sim
