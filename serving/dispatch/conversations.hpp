// Conversations: where each one's state is, how far that has got, and whether it can be rebuilt.
//
// A state has an id of its own. Once it is in doubt, it is forgotten on every stage and never used
// again. The next step gets a new route and a new id, and first replays the steps that succeeded.
#pragma once

#include <list>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "dispatch/action.hpp"
#include "dispatch/fleet.hpp"

namespace manyworld::serving {

struct ConversationSettings {
  std::string model{};
  bool replay = true;
  std::size_t max_replay_bytes = 0;
  bool compacts = false;
};

class Conversations {
  struct Idle {
    Id conversation = 0;
    /// `never` until the next `expire_idle`, which knows the time.
    TimePoint since = never;
  };

 public:
  struct Entry {
    Id id = 0;
    ConversationSettings settings{};
    /// The unfinished steps, in order. Only the first can leave the leader.
    std::list<Id> steps{};
    /// Empty while it has no state.
    RouteIds route{};
    Id state = 0;
    /// Of its last route.
    std::optional<std::string> version{};
    /// The inputs that make its state, and how many of them the present state has seen.
    std::uint64_t inputs = 0;
    std::uint64_t seen = 0;
    std::size_t input_bytes = 0;
    /// The leader has all of those inputs.
    bool replayable = true;
    /// They have been merged since the last one was added, or are being merged.
    bool compacted = false;
    bool compacting = false;
    /// `inputs` and `input_bytes` before the merge. The leader keeps those until the next step.
    std::optional<std::pair<std::uint64_t, std::size_t>> unmerged{};
    /// Since its last step.
    int costly_replays = 0;
    /// A step has been refused, so those that follow it are too, until no earlier one is left.
    bool has_gap = false;
    bool closed = false;
    /// Why it cannot go on; empty if it can.
    std::string lost{};
    std::optional<std::list<Idle>::iterator> idle{};
  };

  Conversations(Fleet& fleet, std::vector<Action>& actions, Duration idle_timeout) noexcept
      : fleet_(fleet), actions_(actions), idle_timeout_(idle_timeout) {}

  void open(Id id, ConversationSettings settings);
  [[nodiscard]] Entry* find(Id id) noexcept;
  /// Forgets every state, step and compaction, and the conversations that are closed. It needs no
  /// memory, and takes entries that an exception has left half changed.
  void start_over() noexcept;

  void add_step(Entry& entry, Id request);
  /// Call it when it may have no step left. It forgets a closed one, and times an open one.
  void rest(Entry& entry);
  /// Gives it a new, empty state on `route`.
  void pin(Entry& entry, const RouteIds& route);
  /// Its state has taken a new step, whose input has this size.
  void record(Entry& entry, std::size_t bytes);
  /// Forgets its state. It is lost, because of `reason`, unless it can be replayed.
  void unpin(Entry& entry, std::string_view reason);
  /// A handler has failed on a kept input, or has hung or died on it, which is `costly`. It goes
  /// back to its unmerged inputs. If it has none, the second costly failure ends it.
  void on_replay_failed(Entry& entry, bool costly);
  /// Unpins it if a replica of its route is gone, or if it can move and had better. No step may be
  /// in flight.
  void check_route(Entry& entry);
  /// Whether its inputs must be merged before the next step can start. It asks for that once.
  bool awaits_compaction(Entry& entry);

  /// Unpins those that have had no step for the timeout, and returns when that is next due.
  TimePoint expire_idle(TimePoint now);
  /// Whether a conversation that is open has been opened, or has ended a step, after `time`.
  [[nodiscard]] bool any_used_after(TimePoint time) const noexcept;
  [[nodiscard]] bool empty() const noexcept { return entries_.empty() && idle_.empty(); }
  [[nodiscard]] std::size_t size() const noexcept { return entries_.size(); }

 private:
  void stop_timing(Entry& entry) noexcept;

  Fleet& fleet_;
  std::vector<Action>& actions_;
  Duration idle_timeout_;
  std::unordered_map<Id, Entry> entries_;
  /// Longest idle first.
  std::list<Idle> idle_;
  Id last_state_ = 0;
};

}  // namespace manyworld::serving
