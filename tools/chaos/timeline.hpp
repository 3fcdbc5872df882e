// Timeline: the lives of a run's ranks, their faults, and when each was noticed and healed.
// It owns no clock.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "chaos/schedule.hpp"
#include "chaos/sighting.hpp"
#include "process/child.hpp"

namespace manyworld::tools {

/// One rank's report that it lost another. All times count from the start of the run.
struct Notice {
  Duration at{};
  int by = 0;
  std::string world{};
  std::string cause{};
};

/// One process of one rank.
struct Life {
  int pid = 0;
  Duration from{};
  std::optional<Duration> until{};
  ExitStatus status{};
};

struct Incident {
  enum class Outcome {
    open,
    healed,
    /// A freeze that ended before any watchdog fired.
    outlasted,
    /// No other rank had told of a session with the victim.
    not_observed,
    /// The run, or every rank that could have seen the healing, ended first.
    cut_short,
    never_healed,
  };

  int rank = 0;
  /// Unset if the rank failed by itself.
  std::optional<FaultKind> fault{};
  /// "kill", "freeze", or how the rank ended.
  std::string what{};
  Duration at{};
  /// The restart, or the thaw.
  std::optional<Duration> undone_at{};
  /// The ranks that had a session with the victim.
  std::set<int> witnesses{};
  /// In order of time.
  std::vector<Notice> notices{};
  /// When the last witness had a session with the rank again.
  std::optional<Duration> healed_at{};
  Outcome outcome = Outcome::open;
};

/// Tell it of a life's sightings before that life's end, and before any fault.
class Timeline {
 public:
  using Time = std::chrono::steady_clock::time_point;

  /// For `ranks` ranks from `first_rank` on. An incident that has not healed within `patience` of
  /// its restart or thaw never does.
  Timeline(int first_rank, int ranks, Time start, Duration patience);

  void started(int rank, int pid, Time now);
  void saw(int rank, const Sighting& sighting);
  void struck(int rank, FaultKind kind, Time now);
  void thawed(int rank, Time now);
  /// The rank's process ended, and nobody had asked it to.
  void failed(int rank, ExitStatus status, Time now);
  /// For every end, after `failed` where that applies.
  void ended(int rank, ExitStatus status, bool comes_back, Time now);
  /// Decides the outcomes that are due.
  void review(Time now);
  /// Cuts the open incidents short.
  void close(Time now);

  /// Whether every rank has told of a session that still lives.
  [[nodiscard]] bool all_connected() const;
  [[nodiscard]] const std::vector<Incident>& incidents() const { return incidents_; }
  [[nodiscard]] const std::vector<Life>& lives(int rank) const { return lanes_.at(rank).lives; }
  [[nodiscard]] int first_rank() const { return lanes_.begin()->first; }
  [[nodiscard]] int last_rank() const { return lanes_.rbegin()->first; }
  /// Until the last start, end or review.
  [[nodiscard]] Duration length() const { return length_; }

 private:
  struct Session {
    std::uint64_t own = 0;
    std::uint64_t other = 0;
    Duration since{};
  };

  struct Lane {
    std::vector<Life> lives;
    bool gone = false;
    /// Of the latest life, as it has told of them.
    std::vector<Session> sessions;
    /// Losses of the latest life that no incident explains: others can see a crash before this
    /// process does. By witness, until that one has it back.
    std::map<int, Notice> early_notices;
  };

  /// A rank, and how many lives it had had with that one.
  using LifeId = std::pair<int, std::size_t>;

  Duration elapsed(Time now);
  [[nodiscard]] LifeId latest_life(int rank) const { return {rank, lives(rank).size()}; }
  /// Null unless the incarnation belongs to a rank's latest life.
  Lane* lane_of(std::uint64_t incarnation);
  /// When `witness` began its newest session with the latest life of `rank`.
  std::optional<Duration> connected_since(int witness, int rank);
  Incident& open_incident(Incident incident);
  void note_loss(int witness, const Sighting& sighting);
  void decide(Incident& incident, Duration now);

  Time start_;
  Duration patience_;
  Duration length_{};
  std::map<int, Lane> lanes_;
  std::map<std::uint64_t, LifeId> owners_;
  std::vector<Incident> incidents_;
  /// Indices into `incidents_`: by the life that each struck, and those still undecided.
  std::map<LifeId, std::size_t> latest_incident_;
  std::set<std::size_t> open_;
};

}  // namespace manyworld::tools
