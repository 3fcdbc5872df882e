// Timeline: the processes of a run's ranks, their faults, and when each was noticed and healed.
// The caller gives the time.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "chaos/event_file.hpp"
#include "chaos/schedule.hpp"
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
struct RankProcess {
  int pid = 0;
  Duration from{};
  std::optional<Duration> until{};
  ExitStatus status{};
  /// Its name in a pool; empty unless it is a replica.
  std::string replica{};
};

/// One injected fault, or one failure of a rank by itself.
struct Incident {
  enum class Outcome {
    open,
    healed,
    /// A freeze that ended before any watchdog fired.
    within_timeout,
    /// No other rank had reported a session with the victim, so nobody could notice.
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
  /// The victim's RankProcess::replica.
  std::string replica{};

  /// From the fault to the first notice; nothing if nobody has noticed.
  [[nodiscard]] std::optional<Duration> time_to_notice() const;
  /// From the restart or the thaw to the healing; nothing if it has not healed.
  [[nodiscard]] std::optional<Duration> time_to_heal() const;
};

/// Add the events that a process has written so far before you call `ended` for it, and before
/// you call `fault_injected` for any rank.
class Timeline {
 public:
  using Time = std::chrono::steady_clock::time_point;

  /// For `ranks` ranks from `first_rank` on. An incident that has not healed within `patience` of
  /// its restart or thaw is `never_healed`. With no `patience`, it can heal until `close`.
  Timeline(int first_rank, int ranks, Time start, std::optional<Duration> patience);

  void started(int rank, int pid, Time now);
  void add_event(int rank, const EventRecord& event);
  /// In place of `add_event`, for a witness that has no event file and judges by messages: it has
  /// had its first message from `incarnation`, which is the latest process of `rank`.
  void heard_from(int witness, int rank, std::uint64_t incarnation, Time now);
  /// That witness has been told of the loss of `incarnation`.
  void lost(int witness, std::uint64_t incarnation, Time now);
  void fault_injected(int rank, FaultKind kind, Time now);
  void thawed(int rank, Time now);
  /// The rank's process ended, and nobody had asked it to.
  void failed(int rank, ExitStatus status, Time now);
  /// Call it whenever a process ends. If it failed by itself, call `failed` first.
  void ended(int rank, ExitStatus status, bool comes_back, Time now);
  /// Decides the outcomes that are due.
  void update_outcomes(Time now);
  /// Cuts the open incidents short.
  void close(Time now);

  /// Whether every rank has reported a session that has not ended.
  [[nodiscard]] bool all_connected() const;
  [[nodiscard]] const std::vector<Incident>& incidents() const { return incidents_; }
  [[nodiscard]] const std::vector<RankProcess>& processes(int rank) const {
    return ranks_.at(rank).processes;
  }
  [[nodiscard]] int first_rank() const { return ranks_.begin()->first; }
  [[nodiscard]] int last_rank() const { return ranks_.rbegin()->first; }
  /// From the start of the run to the latest time that any call has given as `now`.
  [[nodiscard]] Duration length() const { return length_; }

 private:
  struct SessionRecord {
    /// The incarnations of the two ends.
    std::uint64_t own = 0;
    std::uint64_t other = 0;
    Duration since{};
  };

  struct RankState {
    std::vector<RankProcess> processes;
    /// The rank has ended, and will not be restarted.
    bool gone = false;
    /// The open sessions that the latest process has reported.
    std::vector<SessionRecord> sessions;
    /// By witness, reports of the latest process's loss that match no incident yet. Other ranks can
    /// see a crash before the supervisor does. A report is dropped when its witness reconnects.
    std::map<int, Notice> early_notices;
  };

  /// A rank, and the number of one of its processes, counting from 1.
  using ProcessId = std::pair<int, std::size_t>;

  Duration elapsed(Time now);
  [[nodiscard]] ProcessId latest_process(int rank) const { return {rank, processes(rank).size()}; }
  /// Null unless the incarnation belongs to a rank's latest process.
  RankState* state_of_owner(std::uint64_t incarnation);
  /// When `witness` began its newest session with the latest process of `rank`.
  std::optional<Duration> connected_since(int witness, int rank);
  Incident& open_incident(Incident incident);
  void record_loss(int witness, const EventRecord& event);
  void decide(Incident& incident, Duration now);

  Time start_;
  std::optional<Duration> patience_;
  Duration length_{};
  std::map<int, RankState> ranks_;
  /// The process that each incarnation belongs to.
  std::map<std::uint64_t, ProcessId> owners_;
  std::vector<Incident> incidents_;
  /// Indices into `incidents_`: each process's latest, and those that have no outcome yet.
  std::map<ProcessId, std::size_t> latest_incident_;
  std::set<std::size_t> open_;
};

}  // namespace manyworld::tools
