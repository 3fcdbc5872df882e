// Counts and judges a timeline's incidents.
#include "chaos/summary.hpp"

#include <algorithm>
#include <map>

#include "core/text.hpp"

namespace manyworld::tools {
namespace {

using detail::cat;
using Outcome = Incident::Outcome;

std::string median_and_worst(std::vector<Duration> times) {
  if (times.empty()) return "-";
  std::ranges::sort(times);
  return format_duration(times[(times.size() - 1) / 2]) + " / " + format_duration(times.back());
}

}  // namespace

std::string time_to_notice(const Incident& incident) {
  if (!incident.notices.empty()) {
    const Duration time = incident.notices.front().at - incident.at;
    return incident.fault ? format_duration(time) : "yes";
  }
  if (incident.outcome == Outcome::not_observed) return "not observed";
  if (incident.outcome == Outcome::outlasted) return "within the timeout";
  return incident.outcome == Outcome::cut_short ? "cut short" : "never";
}

std::string time_to_heal(const Incident& incident) {
  if (incident.healed_at && incident.undone_at) {
    return format_duration(*incident.healed_at - *incident.undone_at);
  }
  if (incident.outcome == Outcome::not_observed) return "not observed";
  if (incident.outcome == Outcome::outlasted) return "nothing broke";
  return incident.outcome == Outcome::cut_short ? "cut short" : "never";
}

std::vector<Row> rows_by_kind(const Timeline& timeline) {
  struct Totals {
    std::size_t count = 0;
    std::size_t not_observed = 0;
    std::size_t noticed = 0;
    std::vector<Duration> to_notice;
    std::vector<Duration> to_heal;
  };
  std::map<std::string, Totals> kinds;
  for (const Incident& incident : timeline.incidents()) {
    Totals& totals = kinds[incident.fault ? incident.what : "own failure"];
    ++totals.count;
    if (incident.outcome == Outcome::not_observed) ++totals.not_observed;
    if (!incident.notices.empty()) {
      ++totals.noticed;
      if (incident.fault) totals.to_notice.push_back(incident.notices.front().at - incident.at);
    }
    if (incident.healed_at && incident.undone_at) {
      totals.to_heal.push_back(*incident.healed_at - *incident.undone_at);
    }
  }
  std::vector<Row> rows{{"fault", "count", "noticed", "healed", "not observed",
                         "to notice (median / worst)", "to heal (median / worst)"}};
  for (const auto& [kind, totals] : kinds) {
    rows.push_back({kind, cat(totals.count), cat(totals.noticed), cat(totals.to_heal.size()),
                    cat(totals.not_observed), median_and_worst(totals.to_notice),
                    median_and_worst(totals.to_heal)});
  }
  return rows;
}

Verdict judge(const Timeline& timeline) {
  std::vector<std::string> failures;
  std::map<Outcome, std::size_t> counts;
  for (const Incident& incident : timeline.incidents()) {
    ++counts[incident.outcome];
    const std::string when = " at " + format_duration(incident.at);
    if (!incident.fault) {
      failures.push_back(
          cat("rank ", incident.rank, " ", incident.what, when, ", and no fault had ended it"));
    } else if (incident.outcome == Outcome::never_healed) {
      failures.push_back(
          cat("rank ", incident.rank, " did not heal after the ", incident.what, when));
    }
  }
  if (!failures.empty()) return {"FAILED", failures};
  if (timeline.incidents().empty()) return {"NOT OBSERVED", {"the run ended before any fault"}};

  std::string text;
  for (const auto& [outcome, words] :
       {std::pair{Outcome::healed, " healed"},
        {Outcome::outlasted, " ended within the watchdog's timeout"},
        {Outcome::cut_short, " cut short by the end of the run"},
        {Outcome::not_observed, " struck a rank with no Manyworld session that others told of"}}) {
    if (counts[outcome] != 0) text += count_of(counts[outcome], "fault") + words + ", ";
  }
  const bool proven = counts[Outcome::healed] + counts[Outcome::outlasted] != 0;
  return {proven ? "PASSED" : "NOT OBSERVED", {text + "and no other rank failed"}};
}

}  // namespace manyworld::tools
