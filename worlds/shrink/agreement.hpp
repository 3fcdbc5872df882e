// Pure core: one member's part in agreeing on who goes on after a shrink.
//
// One Agreement serves an original world and all that are shrunk from it, in the original's ranks.
//
// Each caller proposes the members of the latest lineup that it can reach, and removes those that
// another's proposal lacks. Once all in a proposal have the same one, its lowest rank opens the new
// world, the *candidate*, and the others join it. A member settles on it when it has formed on all
// of them, or when one of them has settled. A loss before that makes the proposals smaller, and a
// rank that comes back starts a new round with fresh ones.
//
// Two majorities never go on at once, since a collective needs every member of its world, and:
// - a process is in one world at a time. It leaves it before it settles or calls for a regroup;
// - a restarted rank counts only once every rank has met it, and none of those will count the
//   process that it replaced.
#pragma once

#include "worlds/shrink/shrink_note.hpp"

namespace manyworld::detail {

class Agreement {
 public:
  enum class Outcome {
    pending,
    settled,  ///< On `joined`.
    left_out,
    mismatch,  ///< With `dissenter`.
  };

  Agreement(int rank, int size, std::uint64_t incarnation);

  // What happens in the worlds. After any input, call `send_notes`.

  /// A session has started in the original world. Tell the gate afterwards.
  void on_met(int rank, std::uint64_t incarnation);
  /// A session has started in a shrunk world.
  void on_linked(int rank) { other(rank).untold = true; }
  void on_note(int rank, SharedShrinkNote note);
  /// The original's gate has opened an epoch. The host sends its notes before the gate's.
  void on_epoch();
  /// These two do nothing unless `lineup` is the candidate.
  void on_opened(const Lineup& lineup) { reach(lineup, Stage::open); }
  void on_formed(const Lineup& lineup) { reach(lineup, Stage::formed); }

  // A call. The collectives of this member's worlds must have been stopped.

  /// `world` has the ranks of the world that was called, and `reachable` those that have a session
  /// in it, with this member's own.
  void call(ShrinkTerms terms, RankSet world, RankSet reachable);
  /// A session has started or ended in that world.
  void on_reachable(int rank, bool reachable);
  /// For a timeout or a cancel. A candidate that has formed stays, since the others may settle on
  /// it, and the next call then gets it.
  void give_up();
  /// The same, but no candidate stays.
  void withdraw();
  /// Comes before the original's gate asks for an epoch. Gives up `joined` as well.
  void regroup();

  /// Calls `send(rank, note)` for each rank that is to be told. It goes on every session with it.
  template <class Send>
  void send_notes(Send&& send) {
    for (int rank = 0; rank < size_; ++rank) {
      if (!needs_note(rank)) continue;
      other(rank).told = own_.version;
      other(rank).untold = false;
      if (!sent_ || sent_->version != own_.version) sent_ = std::make_shared<ShrinkNote>(own_);
      send(rank, sent_);
    }
    announce_ = false;
  }

  /// The shrunk world that this member is in, and the one that it is to open. Any other must be
  /// closed before an outcome is reported. Each may be null.
  [[nodiscard]] const SharedLineup& joined() const noexcept { return joined_; }
  [[nodiscard]] const SharedLineup& candidate() const noexcept { return candidate_; }
  /// Null until the world has formed, or a member has told of a lineup.
  [[nodiscard]] const SharedLineup& latest() const noexcept { return own_.latest; }
  [[nodiscard]] bool is_left_out() const { return own_.latest && !lists_self(*own_.latest); }

  // About the last call.

  [[nodiscard]] Outcome outcome() const noexcept { return outcome_; }
  /// A caller whose terms differ from this member's, or who found that another's do.
  [[nodiscard]] int dissenter() const noexcept { return dissenter_; }
  [[nodiscard]] const ShrinkTerms& dissenting_terms() const noexcept { return dissenting_terms_; }
  /// It cannot succeed unless a rank comes back.
  [[nodiscard]] bool short_of_ranks() const;
  /// Those that could go on with this member, whether they have called or not.
  [[nodiscard]] RankSet survivors() const;
  /// Those that hold it up: the ranks that have not called, or if all have, the slowest.
  [[nodiscard]] RankSet awaited() const;
  [[nodiscard]] bool all_have_called() const;

 private:
  using Call = ShrinkNote::Call;
  using Stage = ShrinkNote::Stage;

  struct Other {
    /// The last one that had a session in the original world; 0 before the first.
    std::uint64_t incarnation = 0;
    /// Its last few predecessors, oldest first. They count again only if they open an epoch.
    std::vector<std::uint64_t> replaced;
    SharedShrinkNote note;
    /// The version of the last note that it was sent.
    std::uint64_t told = 0;
    /// It has a session that no note has gone on.
    bool untold = false;
  };

  Other& other(int rank) { return others_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] const Other& other(int rank) const {
    return others_[static_cast<std::size_t>(rank)];
  }
  [[nodiscard]] bool lists_self(const Lineup& lineup) const {
    return lineup.lists(rank_, own_.incarnation);
  }
  [[nodiscard]] bool survives(int rank) const;
  /// That rank's note, if it is about this member's round.
  [[nodiscard]] const ShrinkNote* note_in_round(int rank) const;
  /// It has the same proposal, and has reached `stage` with it.
  [[nodiscard]] bool agrees(int rank, Stage stage) const;
  [[nodiscard]] bool all_agree(Stage stage) const;
  [[nodiscard]] bool needs_note(int rank) const;
  [[nodiscard]] std::uint64_t highest_round() const;
  [[nodiscard]] SharedLineup make_lineup(std::uint64_t round, const RankSet* shrunk_to) const;

  /// Draws every conclusion from the notes.
  void step();
  void learn();
  [[nodiscard]] bool believes(int rank, const Lineup& lineup) const;
  void set_latest(SharedLineup lineup);
  [[nodiscard]] bool needs_new_round() const;
  void start_round();
  /// False if that has ended the call.
  bool narrow();
  void propose(RankSet proposal);
  void advance();
  void reach(const Lineup& lineup, Stage stage);
  [[nodiscard]] bool can_settle_late() const;
  void settle();
  void end_call(Outcome outcome);
  /// Every rank is to hear of the change.
  void announce();

  const int rank_;
  const int size_;
  /// By rank. This member's own has only its incarnation.
  std::vector<Other> others_;
  ShrinkNote own_;
  SharedShrinkNote sent_;
  bool announce_ = false;

  SharedLineup joined_;
  SharedLineup candidate_;
  /// The others have been told that it has formed here.
  bool candidate_formed_ = false;

  /// The others hear of it only once this member knows a lineup.
  bool calling_ = false;
  ShrinkTerms terms_;
  RankSet world_;
  RankSet reachable_;
  /// Since the round began: a survivor has come back, and any session has started or ended.
  bool regained_ = false;
  bool sessions_changed_ = false;
  Outcome outcome_ = Outcome::pending;
  int dissenter_ = -1;
  ShrinkTerms dissenting_terms_;
};

}  // namespace manyworld::detail
