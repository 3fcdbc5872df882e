// Formats and judges the tallies of a chaos run.
#include "chaos/report.hpp"

#include <algorithm>

namespace manyworld::tools {
namespace {

constexpr std::size_t first_number_column = 2;
constexpr std::size_t max_listed_outages = 2;

void append(std::string& cell, std::string_view text) {
  cell.append(cell.empty() ? "" : ", ").append(text);
}

std::string or_never(const std::optional<Duration>& duration) {
  return duration ? format_duration(*duration) : "never";
}

std::string worst_of(const std::vector<Outage>& outages, std::optional<Duration> Outage::*time) {
  Duration worst{};
  for (const Outage& outage : outages) {
    if (!(outage.*time)) return "never";
    worst = std::max(worst, *(outage.*time));
  }
  return "up to " + format_duration(worst);
}

Row row_of(const Tally& tally) {
  std::string faults;
  std::string noticed;
  std::string healed;
  for (const Outage& outage : tally.outages) {
    append(faults, to_string(outage.kind));
    append(noticed, or_never(outage.time_to_notice));
    append(healed, or_never(outage.time_to_heal));
  }
  if (tally.outages.empty()) faults = noticed = healed = "-";
  if (tally.outages.size() > max_listed_outages) {
    const auto kills =
        static_cast<std::size_t>(std::ranges::count(tally.outages, FaultKind::kill, &Outage::kind));
    faults = count_of(kills, "kill") + ", " + count_of(tally.outages.size() - kills, "freeze");
    noticed = worst_of(tally.outages, &Outage::time_to_notice);
    healed = worst_of(tally.outages, &Outage::time_to_heal);
  }
  return {tally.world,
          faults,
          std::to_string(tally.messages),
          std::to_string(tally.corrupt),
          std::to_string(tally.missing),
          noticed,
          healed,
          format_duration(tally.longest_pause)};
}

}  // namespace

std::vector<std::string> format_table(std::span<const Tally> tallies) {
  std::vector<Row> rows{{"world", "fault", "messages", "corrupt", "missing", "time to notice",
                         "time to heal", "longest pause while healthy"}};
  for (const Tally& tally : tallies) rows.push_back(row_of(tally));
  return align_columns(rows, first_number_column);
}

std::vector<std::string> find_failures(std::span<const Tally> tallies, Duration watchdog_timeout) {
  std::vector<std::string> failures;
  for (const Tally& tally : tallies) {
    const auto fail = [&](const std::string& what) { failures.push_back(tally.world + what); };
    if (tally.messages == 0) fail(" received nothing");
    if (tally.corrupt > 0) fail(" had " + count_of(tally.corrupt, "corrupt message"));
    if (tally.missing > 0) fail(" had " + count_of(tally.missing, "missing message"));
    if (tally.unprovoked_losses > 0) {
      fail(" lost a healthy sender " + count_of(tally.unprovoked_losses, "time"));
    }
    for (const Outage& outage : tally.outages) {
      const std::string fault(to_string(outage.kind));
      if (!outage.time_to_notice) fail(" did not notice the " + fault);
      if (!outage.time_to_heal) fail(" did not heal after the " + fault);
    }
    if (tally.longest_pause >= watchdog_timeout / 2) {
      fail(" paused for " + format_duration(tally.longest_pause) +
           " while healthy; the limit is half the watchdog's timeout, " +
           format_duration(watchdog_timeout / 2));
    }
  }
  return failures;
}

MemoryFloors memory_floors(std::span<const std::size_t> samples) {
  const std::size_t quarter = (samples.size() + 3) / 4;
  return {.early = std::ranges::min(samples.first(quarter)),
          .late = std::ranges::min(samples.last(quarter))};
}

}  // namespace manyworld::tools
