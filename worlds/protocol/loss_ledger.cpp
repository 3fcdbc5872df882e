// LossLedger: for one rank, which of its sessions' ends the program has been told of.
#include "protocol/loss_ledger.hpp"

#include <algorithm>
#include <utility>

namespace manyworld::detail {

LossLedger::Entry* LossLedger::find(SessionNumber session) {
  const auto found = entries_.find(session);
  return found != entries_.end() ? &found->second : nullptr;
}

const LossLedger::Entry* LossLedger::find(SessionNumber session) const {
  const auto found = entries_.find(session);
  return found != entries_.end() ? &found->second : nullptr;
}

void LossLedger::record(SessionNumber session, bool tell_inbox, TimePoint now) {
  Entry& entry = entries_[session];
  if (now > later(std::exchange(entry.early_since, never), lifetime_)) entry.reports = 0;
  entry.owed_to_inbox = tell_inbox;
}

void LossLedger::merge_into_next(SessionNumber session, bool keep_for_inbox) {
  Entry* entry = find(session);
  if (entry == nullptr) return;
  entry->merged = true;
  entry->owed_to_inbox = entry->owed_to_inbox && keep_for_inbox;
}

void LossLedger::add_report(SessionNumber session) {
  if (Entry* entry = find(session)) ++entry->reports;
}

void LossLedger::add_early_report(SessionNumber session, TimePoint now) {
  Entry& entry = entries_[session];
  if (entry.reports++ == 0) entry.early_since = now;
}

void LossLedger::withdraw_report(SessionNumber session) {
  if (Entry* entry = find(session)) entry->reports = std::max(entry->reports - 1, 0);
}

void LossLedger::add_inbox_report(SessionNumber session) {
  Entry& entry = entries_.at(session);
  ++entry.reports;
  entry.owed_to_inbox = false;
}

bool LossLedger::withdraw_inbox_report(SessionNumber session) {
  Entry* entry = find(session);
  if (entry == nullptr) return false;
  withdraw_report(session);
  entry->owed_to_inbox = true;
  return true;
}

bool LossLedger::reported(SessionNumber session) const {
  const Entry* entry = find(session);
  return entry == nullptr || entry->merged || entry->reports > 0;
}

bool LossLedger::owed_to_inbox(SessionNumber session) const {
  const Entry* entry = find(session);
  return entry != nullptr && entry->owed_to_inbox;
}

bool LossLedger::stands_alone(SessionNumber session) const {
  const Entry* entry = find(session);
  return entry != nullptr && !entry->merged;
}

}  // namespace manyworld::detail
