// Attempts: where each request that has left the leader is, and so what each replica has to do.
//
// An attempt gets its whole route at the start. Each of those hops stays open until its replica has
// sent its final report on the attempt, or is lost. So the dispatcher always knows which requests a
// loss may affect, and when a draining replica may go.
#pragma once

#include <map>
#include <vector>

#include "dispatch/fleet.hpp"

namespace manyworld::serving {

/// A bit for each stage.
using Stages = std::uint64_t;
constexpr Stages stage_bit(std::size_t stage) { return Stages{1} << stage; }

struct Attempt {
  /// 0 once nobody wants its result.
  Id request = 0;
  RouteIds route{};
  Duration handler_timeout{};
  /// It repeats a conversation's earlier step.
  bool replaying = false;
  /// Nothing ties it to its replicas, so it can be recalled from one that has not begun it.
  bool movable = false;
  /// A replica of its route had stepped out when it started.
  bool probes = false;
  /// Change these two only through Attempts.
  Stages open = 0;
  /// Its generator waits for the reader.
  bool held_back = false;
  /// The last stage that is known to have it, or to get it from the leader.
  std::size_t reached = 0;
  /// That stage's handler has begun it.
  bool begun = false;
  /// The stages that have been asked to give it back.
  Stages recalled = 0;
  /// When it began there, or last made an output or was allowed one.
  Duration progressed_at{};

  [[nodiscard]] bool is_open(std::size_t stage) const noexcept {
    return stage < route.size() && (open & stage_bit(stage)) != 0;
  }
  [[nodiscard]] bool is_open_on(Id replica, std::size_t stage) const noexcept {
    return is_open(stage) && route[stage] == replica;
  }
  /// Whether what `stage` has sent on may not have arrived.
  [[nodiscard]] bool is_leaving(std::size_t stage) const noexcept {
    return is_open(stage + 1) && reached <= stage;
  }
  [[nodiscard]] bool depends_on(Id replica, std::size_t stage) const noexcept {
    return request != 0 && route[stage] == replica && (is_open(stage) || is_leaving(stage));
  }
  /// The stages that could work on it now.
  [[nodiscard]] Stages holding() const noexcept { return held_back ? 0 : open & ~(open << 1U); }
};

/// It keeps the counts in each KnownReplica in step with the attempts.
class Attempts {
 public:
  using Entry = std::pair<const Id, Attempt>;

  explicit Attempts(Fleet& fleet) noexcept : fleet_(fleet) {}

  /// Opens all its hops.
  Entry& add(Attempt attempt);
  void close_hop(Entry& entry, std::size_t stage);
  /// Replaces its last hops, of which none has begun, by `rest`.
  void reroute(Entry& entry, const RouteIds& rest);
  void set_held_back(Entry& entry, bool held_back);
  void erase_if_closed(const Entry& entry);
  void erase_closed();
  void clear() noexcept;

  /// Makes the replica's handler timeout start anew at the next `restart_clocks`.
  void note_progress(Id replica) { progressed_.push_back(replica); }
  /// The same for an attempt's own. The time of an input is not known before then.
  void note_progress(const Entry& entry) { progressed_attempts_.push_back(entry.first); }
  void restart_clocks(Duration now) noexcept;

  [[nodiscard]] Entry* find(Id attempt) noexcept;
  /// Null unless the replica has yet to report on it.
  [[nodiscard]] Entry* find_open(Id attempt, Id replica) noexcept;
  [[nodiscard]] bool empty() const noexcept { return attempts_.empty(); }
  /// In the order in which they were made.
  auto begin() noexcept { return attempts_.begin(); }
  auto end() noexcept { return attempts_.end(); }

 private:
  void open_hops(Entry& entry, std::size_t first);
  void update_holding(const Attempt& attempt, Stages before);

  Fleet& fleet_;
  std::map<Id, Attempt> attempts_;
  std::vector<Id> progressed_;
  std::vector<Id> progressed_attempts_;
  Id last_attempt_ = 0;
};

}  // namespace manyworld::serving
