// Counts and judges a run's incidents and streams.
#include "chaos/summary.hpp"

#include <algorithm>
#include <map>

#include "core/text.hpp"
#include "manyworld/detail/serving_worlds.hpp"

namespace manyworld::tools {
namespace {

using detail::cat;
using Outcome = Incident::Outcome;

std::string median_and_worst(std::vector<Duration> times) {
  if (times.empty()) return "-";
  std::ranges::sort(times);
  return format_duration(times[(times.size() - 1) / 2]) + " / " + format_duration(times.back());
}

std::vector<Incident> incidents_of(const StreamTotals& stream, const Timeline& timeline) {
  std::vector<Incident> incidents = timeline.incidents();
  std::erase_if(incidents, [&](const Incident& incident) {
    return static_cast<std::uint64_t>(incident.rank) != stream.stream;
  });
  return incidents;
}

/// A stream's row lists this many faults one by one, and sums up more.
constexpr std::size_t max_listed_faults = 2;

std::string faults_cell(const std::vector<Incident>& incidents) {
  if (incidents.size() > max_listed_faults) {
    const auto kills = static_cast<std::size_t>(
        std::ranges::count(incidents, std::optional(FaultKind::kill), &Incident::fault));
    return count_of(kills, "kill") + ", " + count_of(incidents.size() - kills, "freeze");
  }
  std::string cell;
  for (const Incident& incident : incidents) cell += (cell.empty() ? "" : ", ") + incident.what;
  return cell.empty() ? "-" : cell;
}

std::string times_cell(const std::vector<Incident>& incidents,
                       std::optional<Duration> (Incident::*time_of)() const) {
  const bool listed = incidents.size() <= max_listed_faults;
  std::string cell;
  Duration worst{};
  for (const Incident& incident : incidents) {
    const std::optional<Duration> time = (incident.*time_of)();
    if (!time && !listed) return "never";
    worst = std::max(worst, time.value_or(worst));
    cell += (cell.empty() ? "" : ", ") + (time ? format_duration(*time) : "never");
  }
  if (!listed) return "up to " + format_duration(worst);
  return cell.empty() ? "-" : cell;
}

}  // namespace

std::optional<std::string> serving_world_in_words(std::string_view world) {
  if (const auto name = detail::replica_named_by(world)) {
    return cat("the world of replica ", detail::quoted(*name));
  }
  if (detail::is_link_world(world)) return "a world between two stages";
  return {};
}

std::string describe_notice(const Incident& incident) {
  if (const auto time = incident.time_to_notice()) {
    return incident.fault ? format_duration(*time) : "yes";
  }
  if (incident.outcome == Outcome::not_observed) return "not observed";
  if (incident.outcome == Outcome::within_timeout) return "within the timeout";
  return incident.outcome == Outcome::cut_short ? "cut short" : "never";
}

std::string describe_healing(const Incident& incident) {
  if (const auto time = incident.time_to_heal()) return format_duration(*time);
  if (incident.outcome == Outcome::not_observed) return "not observed";
  if (incident.outcome == Outcome::within_timeout) return "nothing broke";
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
    if (const auto time = incident.time_to_notice()) {
      ++totals.noticed;
      if (incident.fault) totals.to_notice.push_back(*time);
    }
    if (const auto time = incident.time_to_heal()) totals.to_heal.push_back(*time);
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
        {Outcome::within_timeout, " ended within the watchdog's timeout"},
        {Outcome::cut_short, " cut short by the end of the run"},
        {Outcome::not_observed, " struck a rank with no Manyworld session that others told of"}}) {
    if (counts[outcome] != 0) text += count_of(counts[outcome], "fault") + words + ", ";
  }
  const bool proven = counts[Outcome::healed] + counts[Outcome::within_timeout] != 0;
  return {proven ? "PASSED" : "NOT OBSERVED", {text + "and no other rank failed"}};
}

std::vector<std::string> format_stream_table(std::span<const StreamTotals> streams,
                                             const Timeline& timeline) {
  std::vector<Row> rows{{"world", "fault", "messages", "corrupt", "missing", "time to notice",
                         "time to heal", "longest pause while healthy"}};
  for (const StreamTotals& stream : streams) {
    const std::vector<Incident> incidents = incidents_of(stream, timeline);
    rows.push_back({stream.world, faults_cell(incidents), cat(stream.messages), cat(stream.corrupt),
                    cat(stream.missing), times_cell(incidents, &Incident::time_to_notice),
                    times_cell(incidents, &Incident::time_to_heal),
                    format_duration(stream.longest_pause)});
  }
  return align_columns(rows, /*first_number_column=*/2);
}

std::vector<std::string> find_stream_failures(std::span<const StreamTotals> streams,
                                              const Timeline& timeline, Duration watchdog_timeout) {
  std::vector<std::string> failures;
  for (const StreamTotals& stream : streams) {
    const auto fail = [&](const std::string& what) { failures.push_back(stream.world + what); };
    if (stream.messages == 0) fail(" received nothing");
    if (stream.corrupt > 0) fail(" had " + count_of(stream.corrupt, "corrupt message"));
    if (stream.missing > 0) fail(" had " + count_of(stream.missing, "missing message"));
    if (stream.unexpected_losses > 0) {
      fail(" lost a healthy sender " + count_of(stream.unexpected_losses, "time"));
    }
    for (const Incident& incident : incidents_of(stream, timeline)) {
      if (!incident.time_to_notice()) fail(" did not notice the " + incident.what);
      if (!incident.time_to_heal()) fail(" did not heal after the " + incident.what);
    }
    if (stream.longest_pause >= watchdog_timeout / 2) {
      fail(" paused for " + format_duration(stream.longest_pause) +
           " while healthy; the limit is half the watchdog's timeout, " +
           format_duration(watchdog_timeout / 2));
    }
  }
  return failures;
}

}  // namespace manyworld::tools
