// GateDriver: connects a world's Gate to its sessions, and owns the groups of the open epoch.
//
// It knows nothing of operations or threads. Its owner's mutex guards it, and its calls take the
// slots' mutexes. Each call sends the gate notes that it causes before it returns.
#pragma once

#include <functional>
#include <map>

#include "collective/gate.hpp"
#include "collective/plain_call.hpp"
#include "worlds/collectives/link_group.hpp"

namespace manyworld::detail {

struct Branch;

class GateDriver {
 public:
  /// Makes a group's `GroupSetup::send_control`, which must take the owner's mutex and call
  /// `send_group_control`.
  using MakeGroupSender = std::function<GroupSetup::Sender(std::uint64_t epoch, Route route)>;

  /// Why a collective fails while the gate is broken.
  struct Failure {
    Error error;
    /// The session whose end broke the gate, if one did.
    std::shared_ptr<Session> lost;
  };

  GateDriver(std::shared_ptr<Context> context, std::uint64_t incarnation,
             std::shared_ptr<Branch> branch, MakeGroupSender make_group_sender);

  void on_joined(const std::shared_ptr<Session>& session);
  void on_parted(const Error& loss);
  /// Drops every session, when the world closes.
  void forget_sessions();
  /// Hands the gate notes that have arrived to the gate, their groups or the world's family.
  void read_notes();
  /// Does nothing if that epoch is over.
  void send_group_control(std::uint64_t epoch, Route route, int rank, ConstBytes bytes) const;

  // As the Gate's calls of the same names.

  void begin();
  void regroup();
  void stop(Cause cause);
  [[nodiscard]] std::optional<RouteOptions> passed() const { return gate_.passed(); }
  void confirm();
  [[nodiscard]] bool confirmed() const { return gate_.confirmed(); }
  [[nodiscard]] Gate::State state() const noexcept { return gate_.state(); }

  /// The routes that this rank can use for `call`.
  [[nodiscard]] RouteOptions route_options_for(const CollectiveCall& call) const;
  /// `inlined` is the call's host memory if `route_options.inlined`, and otherwise null.
  void enter(const CollectiveCall& call, RouteOptions route_options, const GroupCall* inlined);
  /// Fills the outputs from the payloads that came with the entries. Throws Exception.
  void complete_inline(const GroupCall& memory);
  /// Counts the bytes of a collective that has succeeded, and moves on to the next.
  void finish(const GroupCall& sizes, std::optional<Route> route);
  /// The open epoch's group on `route`, or on the links if that is unset. It is made at first use.
  /// Null if this world has no such route.
  std::shared_ptr<Group> group_on(std::optional<Route> route);
  /// A call on `route` has failed. True if that is because NCCL could not connect, and the backend
  /// is `auto`. This call and the later ones are then staged, until a rank comes or goes.
  bool falls_back(std::optional<Route> route, std::string_view why);
  [[nodiscard]] bool nccl_cannot_connect() const noexcept { return nccl_cannot_connect_; }
  /// As Group's. Zero if that group is gone.
  Duration take_paused_time(std::optional<Route> route);

  // The short cut, which skips the queues of frames and of notes. Whatever it does not expect is
  // left in the link for the long way, and the two can be mixed in one collective.

  /// The most that a call's tensor may hold, if its payloads are to go with its entries.
  [[nodiscard]] std::size_t max_inlined_bytes() const noexcept { return max_inlined_bytes_; }
  [[nodiscard]] bool can_enter_at_once() const noexcept {
    return size_ > 1 && gate_.can_enter_at_once();
  }
  void enter_at_once(const PlainCall& call);
  enum class Entries {
    awaited,       ///< The links that they will come on are empty.
    all_the_same,  ///< The short cut has brought them all, so the call has passed the gate.
    all_in,        ///< Some came the long way, so `passed` must judge them.
    not_possible,
  };
  /// Reads the entries that are missing straight from the links.
  Entries receive_at_once(const PlainCall& call);
  /// `complete_inline` and `finish`.
  void finish_inline(const PlainCall& call);

  /// The current sessions. The list never changes, so it can be polled without the owner's mutex.
  [[nodiscard]] std::shared_ptr<const SessionsByRank> snapshot() const { return sessions_; }
  /// Hands each link back to the control thread.
  void unpark_links() const { unpark_all(*sessions_); }

  [[nodiscard]] Failure failure_of(std::string_view collective) const;
  /// The first rank that is known to hold things up, or -1.
  [[nodiscard]] int first_awaited() const;
  /// Such as ", waiting for rank 2"; empty if nothing is known.
  [[nodiscard]] std::string describe_wait() const;
  /// Why collectives fail or wait; empty if they work.
  [[nodiscard]] std::string obstacle() const;

 private:
  /// Sends the gate's notes, and cleans up if its epoch has ended.
  void carry_out_actions();
  /// False if the note breaks the protocol.
  bool on_note(int rank, ConstBytes bytes);
  void send_note(int rank, const GateNote& note) const;
  void replace_session(int rank, std::shared_ptr<Session> session);
  void find_blamed_session();
  void drop_groups();
  [[nodiscard]] bool was_brought_at_once(int rank) const noexcept {
    return brought_at_once_[static_cast<std::size_t>(rank)] == entered_;
  }
  /// Throws Exception unless what came with that rank's entry has that many bytes.
  [[nodiscard]] const std::byte* checked_payload(int rank, std::size_t bytes) const;

  const std::shared_ptr<Context> context_;
  const std::shared_ptr<Branch> branch_;
  const int rank_;
  const int size_;
  const std::size_t max_inlined_bytes_;
  const MakeGroupSender make_group_sender_;

  Gate gate_;
  /// The last epoch that the family was told of.
  std::uint64_t reported_epoch_ = 0;
  std::shared_ptr<const SessionsByRank> sessions_;
  std::map<std::optional<Route>, std::shared_ptr<Group>> groups_;
  bool nccl_cannot_connect_ = false;
  /// The session whose end broke the gate, if one did. It is looked up once for each epoch.
  std::shared_ptr<Session> blamed_;
  std::uint64_t blame_epoch_ = 0;
  bool blame_found_ = false;

  /// By rank: the last collective whose entry the short cut brought, and whose bytes it counted.
  std::vector<std::uint64_t> brought_at_once_;
  /// Numbers the collectives that this rank enters, across all epochs.
  std::uint64_t entered_ = 0;

  // These are fields only so that their memory is reused.
  Gate::Actions actions_;
  ByteWriter notes_;
  std::vector<Gate::Share> shares_;
  std::vector<const std::byte*> payloads_;
};

}  // namespace manyworld::detail
