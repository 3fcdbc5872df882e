// LossLedger: for one rank, which of its sessions' ends the program has been told of.
//
// It is the one owner of the promise that no loss goes unseen. A report is an error that names the
// loss, from a send, a receive, an inbox or a collective. It counts from the moment that it is
// handed out, and is withdrawn if the program drops it unread.
#pragma once

#include <cstdint>
#include <map>

#include "core/time_point.hpp"

namespace manyworld::detail {

/// Numbers the sessions with one rank, from 1.
using SessionNumber = std::uint64_t;

class LossLedger {
 public:
  /// A collective can hear of a loss from another rank before the session has ended here. That
  /// report counts if the session ends within `early_report_lifetime`. A later end has a new cause.
  explicit LossLedger(Duration early_report_lifetime) : lifetime_(early_report_lifetime) {}

  /// The session has ended. `tell_inbox` is false if the inbox hears of it in another way.
  void record(SessionNumber session, bool tell_inbox, TimePoint now);
  /// The rank was lost again before anything else happened, so one error covers both losses. With
  /// `keep_for_inbox`, the inbox still hears of each.
  void merge_into_next(SessionNumber session, bool keep_for_inbox);
  /// From now on it counts as reported.
  void forget(SessionNumber session) { entries_.erase(session); }

  void add_report(SessionNumber session);
  /// The same from a collective, for a session that may not have ended yet.
  void add_early_report(SessionNumber session, TimePoint now);
  void withdraw_report(SessionNumber session);
  void add_inbox_report(SessionNumber session);
  /// False if the loss has been forgotten, and so will not be handed to the inbox again.
  bool withdraw_inbox_report(SessionNumber session);

  [[nodiscard]] bool reported(SessionNumber session) const;
  [[nodiscard]] bool owed_to_inbox(SessionNumber session) const;
  /// Whether a report that is withdrawn could still make it unreported.
  [[nodiscard]] bool stands_alone(SessionNumber session) const;

 private:
  struct Entry {
    int reports = 0;
    /// When the first early report was made; `never` once the session has ended.
    TimePoint early_since = never;
    bool owed_to_inbox = false;
    bool merged = false;
  };

  Entry* find(SessionNumber session);
  [[nodiscard]] const Entry* find(SessionNumber session) const;

  Duration lifetime_;
  std::map<SessionNumber, Entry> entries_;
};

}  // namespace manyworld::detail
