// The referee: it sees every process, and throws a Violation at the moment that a promise breaks.
//
// It judges by its own records and by the faults that really happened, never by asking a core.
#pragma once

#include <array>
#include <vector>

#include "collectives.hpp"
#include "worlds/membership/roster.hpp"

namespace manyworld::detail::sim {

class Referee {
 public:
  /// Incarnations by rank, where 0 is none.
  using Holders = std::array<std::uint64_t, max_ranks>;

  explicit Referee(Scene& scene) : scene_(scene) {}

  // Membership and liveness.

  /// The host's directory has changed, and it has sessions with `holders`.
  void on_directory(const Node& host, const Holders& holders);
  void on_rank_taken(Node& host, const Node& claimant);
  void on_roster(Node& node, const Roster& roster);
  void after_roster(Node& node);
  void on_connecting(Node& node, const Node& peer);
  void on_parted(Node& node);
  void on_formed(Node& node);
  void on_eviction(const Node& victim) { evicted_.push_back(&victim); }
  void on_closing(const Node& node, Errc code);
  void on_inspected(const Session& session);
  void on_ending(const Session& session, Session::End why);

  // Messages.

  void on_posted(Letter& letter);
  void on_arriving(const Letter& letter);
  void on_matched(Letter& letter, const std::optional<Tag>& filter);
  void on_delivered(Letter& letter);
  void on_put_back(Letter& letter);
  /// It was cancelled, withdrawn or discarded.
  void on_given_up(Letter& letter);
  /// Its session has ended, and has dropped it.
  void on_lost(const Letter& letter);

  // Collectives.

  void on_called(const Call& call);
  /// It is the first unfinished call, after the gate has heard of the end of `lost`.
  void on_call_outlived(const Call& call, const Session& lost);
  void on_call_ended(Call& call);
  /// Every process has ended.
  void on_curtain();

 private:
  struct Issued {
    Epoch epoch;
    Holders holders;
  };

  [[nodiscard]] const Holders* holders_in(const Epoch& epoch) const;
  /// Whether a fault has kept the peer from being heard at some time since `since`.
  [[nodiscard]] bool hindered(const Session& session, TimePoint since) const;
  void judge_accusation(const Session& session, const Session::Mark& since, Duration limit,
                        bool has_cause);

  Scene& scene_;
  std::vector<Issued> epochs_;
  std::vector<const Node*> evicted_;
  std::vector<const Node*> found_rank_taken_;
};

}  // namespace manyworld::detail::sim
