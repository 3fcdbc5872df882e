// Pure core: one rank's view of its world's collectives. Which epoch is open, whether all ranks
// have entered the same call, and why not.
//
// The host opens an epoch once every rank has asked with the same roster. In an epoch, each rank
// sends its entry into each collective to every other, and passes once it has all of theirs. So a
// rank is at most one collective ahead of another, and two entries per rank are all that wait here.
#pragma once

#include <array>
#include <vector>

#include "collective/entry_frame.hpp"

namespace manyworld::detail {

class Gate {
 public:
  enum class State {
    fresh,   ///< This member has not made a collective, and nothing has gone wrong.
    asking,  ///< It waits for the host to open an epoch.
    open,
    broken,  ///< Collectives fail with `cause` until `regroup`.
  };
  /// A note for the current session with a rank.
  struct Action {
    int to_rank;
    GateNote note;
  };
  using Actions = std::vector<Action>;
  /// What passes between this rank and one other. The sizes are for an all_to_all.
  struct Share {
    ConstBytes payload{};
    std::uint64_t sends = 0;
    std::uint64_t expects = 0;
  };

  Gate(int rank, int size, std::uint64_t incarnation);

  /// A session's notes come between these two.
  void on_joined(int rank, std::uint64_t incarnation, Actions& actions);
  void on_parted(int rank, Cause cause, Actions& actions);
  /// False if the note breaks the protocol. `group` and `shrink` notes are not for the gate.
  bool on_note(int rank, const GateNote& note, Actions& actions);

  /// Call it before each collective. Before the first one, it asks the host for an epoch. That ask
  /// fails if a rank is lost, while `regroup` would go on waiting.
  void begin(Actions& actions);
  /// Ends any open epoch, and asks until the next one opens or `stop` is called.
  void regroup(Actions& actions);
  /// For a cancel, a timeout, a failure or a leave on this rank. It ends the open epoch on all
  /// ranks, or withdraws the ask for one.
  void stop(Cause cause, Actions& actions);

  // The steps of one collective, while the gate is open.

  /// `shares` are by rank, and their payloads must last until the actions have been carried out.
  void enter(const Signature& signature, RouteOptions route_options, std::span<const Share> shares,
             Actions& actions);
  /// Set once every rank has entered the same call: the options that all of them offer.
  [[nodiscard]] std::optional<RouteOptions> passed() const;
  /// What came with that rank's entry.
  [[nodiscard]] ConstBytes payload(int rank) const;
  /// A group has run the collective on this rank. It succeeds once every rank has confirmed that.
  void confirm(Actions& actions);
  [[nodiscard]] bool confirmed() const;
  /// Moves on to the next collective. The gate breaks if another rank has said that it will not
  /// make that one.
  void finish(Actions& actions);

  // The short cuts for `enter` and `on_note`, for entries that are an EntryFrame.

  /// It is open, and no other rank has entered the current collective or left the epoch.
  [[nodiscard]] bool can_enter_at_once() const noexcept;
  /// The caller sends `entry_frame` to every other rank.
  void enter_at_once(const Signature& signature) noexcept;
  [[nodiscard]] EntryFrame entry_frame(const Signature& signature) const noexcept {
    return {epoch_, finished_, signature};
  }
  [[nodiscard]] bool has_entered(int rank) const noexcept { return entry_from(rank) != nullptr; }
  /// Memory for the payload of a rank that has not entered yet.
  Bytes room_for_payload(int rank, std::size_t bytes);
  /// That rank's next note was the same entry as this rank's, and its payload is in that memory.
  void on_same_entry(int rank) noexcept;

  [[nodiscard]] State state() const noexcept { return state_; }
  /// The open epoch, or else the last one; 0 before the first.
  [[nodiscard]] std::uint64_t epoch() const noexcept { return epoch_; }
  [[nodiscard]] const Cause& cause() const noexcept { return cause_; }
  /// The ranks that are known to hold up the asking or the current collective.
  [[nodiscard]] std::vector<int> awaited() const;

 private:
  struct Position {
    std::uint64_t epoch = 0;
    std::uint64_t number = 0;

    friend bool operator==(Position, Position) = default;
  };
  struct ReceivedEntry {
    Position position;
    GateEntry entry;
    std::vector<std::byte> payload;
  };
  struct Other {
    /// 0 while there is no session.
    std::uint64_t incarnation = 0;
    /// Its session is the one that it had when the epoch opened.
    bool in_epoch = false;
    /// Between the host and a member: the losses that the member has reported over this session.
    std::uint32_t losses = 0;
    /// The last epoch that the host opened over this session.
    std::uint64_t last_opened = 0;
    /// At the host: the roster with which this rank is asking for an epoch, if it is.
    std::optional<std::uint64_t> asked;
    /// Its last two entries, indexed by the collective's number modulo 2.
    std::array<ReceivedEntry, 2> received_entries;
    Position confirmed;
    /// The first collective that it will not finish.
    Position ended;
    Cause cause;
    /// This rank's share with it in the current collective.
    Share share;
  };

  Other& other(int rank) { return others_[static_cast<std::size_t>(rank)]; }
  [[nodiscard]] const Other& other(int rank) const {
    return others_[static_cast<std::size_t>(rank)];
  }
  [[nodiscard]] int size() const noexcept { return static_cast<int>(others_.size()); }
  [[nodiscard]] Position position() const noexcept { return {epoch_, finished_}; }
  /// Null until that rank has entered the current collective.
  [[nodiscard]] const ReceivedEntry* entry_from(int rank) const;
  /// It has not had an epoch, and has not called `regroup`.
  [[nodiscard]] bool newcomer() const noexcept;

  void ask(Actions& actions);
  void withdraw(Actions& actions);
  void on_open(const GateNote& note, Actions& actions);
  void open(std::uint64_t epoch, Actions& actions);
  void compare(int rank, Actions& actions);
  void apply_peer_ends(Actions& actions);
  void tell_epoch(const GateNote& note, Actions& actions) const;

  const int rank_;
  const std::uint64_t incarnation_;
  /// By rank; this member's own is unused.
  std::vector<Other> others_;
  int missing_;
  /// A digest of the incarnations that this member has sessions with, and its own.
  std::uint64_t roster_;

  State state_ = State::fresh;
  bool regrouping_ = false;
  Cause cause_;
  /// The last session to end.
  Cause last_loss_;
  std::uint64_t epochs_opened_ = 0;
  std::uint64_t epoch_ = 0;
  std::uint64_t finished_ = 0;
  std::optional<GateEntry> entry_;
  bool confirming_ = false;
};

}  // namespace manyworld::detail
