// Prints medians, as JSON lines or as a table that compares them with their targets.
#include "report.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <iomanip>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

namespace manyworld::bench {
namespace {

struct Summary {
  double median = 0;
  double min = 0;
  double max = 0;
};

Summary summarize(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  const double median = (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
  return {.median = median, .min = samples.front(), .max = samples.back()};
}

/// At least three significant digits, and no exponent.
std::string format_number(double value) {
  const int decimals = value < 1 ? 3 : value < 10 ? 2 : value < 100 ? 1 : 0;
  std::ostringstream text;
  text << std::fixed << std::setprecision(decimals) << value;
  return text.str();
}

std::string format_ratio(const Summary& ratio) {
  return format_number(ratio.median) + "x (" + format_number(ratio.min) + " - " +
         format_number(ratio.max) + ")";
}

std::string format_size(std::size_t bytes) {
  if (bytes % mib == 0) return std::to_string(bytes / mib) + " MiB";
  if (bytes % kib == 0) return std::to_string(bytes / kib) + " KiB";
  return std::to_string(bytes) + " B";
}

std::string format_name(const Quantity& measured) {
  std::string name = measured.name;
  if (measured.worlds != 0) name += " " + std::to_string(measured.worlds);
  if (measured.ranks != 2) name += " " + std::to_string(measured.ranks) + " ranks";
  if (measured.round_trip.count() != 0)
    name += " " + std::to_string(measured.round_trip.count()) + " ms";
  if (!measured.figure.empty()) name += " " + measured.figure;
  return name;
}

std::string optional_fields(const Quantity& measured) {
  std::string json;
  if (!measured.figure.empty()) json += R"(, "figure": ")" + measured.figure + '"';
  if (measured.worlds != 0) json += R"(, "worlds": )" + std::to_string(measured.worlds);
  if (measured.ranks != 2) json += R"(, "ranks": )" + std::to_string(measured.ranks);
  if (measured.round_trip.count() != 0)
    json += R"(, "round_trip_ms": )" + std::to_string(measured.round_trip.count());
  return json + R"(, "congestion_control": ")" + measured.congestion_control + '"';
}

/// The series of `system` that `series` is compared with, if it was measured. An empty name means
/// the baseline.
const Series* find_compared(const std::string& system, const Series& series,
                            const std::vector<Series>& all) {
  if (series.contender.baseline) return nullptr;
  const auto found = std::ranges::find_if(all, [&](const Series& other) {
    const Contender& compared = other.contender;
    if (compared.baseline) return system.empty() || compared.system == system;
    return compared.system == system && compared.route == series.contender.route;
  });
  return found == all.end() || &*found == &series ? nullptr : &*found;
}

/// Two samples of one round are close in time, so a change in the machine's speed cancels out.
Summary ratios_by_round(const Series& above, const Series& below) {
  std::vector<double> ratios = above.samples;
  for (std::size_t round = 0; round < ratios.size(); ++round)
    ratios[round] /= below.samples.at(round);
  return summarize(ratios);
}

Summary times_better(const Quantity& measured, const Series& series, const Series& compared) {
  return measured.higher_is_better ? ratios_by_round(series, compared)
                                   : ratios_by_round(compared, series);
}

struct Verdict {
  /// The system that `bound` is a ratio to. Empty if `bound` is a limit in the case's unit.
  std::string compared{};
  double bound = 0;
  bool met = false;
};

/// One for each target of the series, except those whose compared system was not measured.
std::vector<Verdict> judge(const Quantity& measured, const Series& series,
                           const std::vector<Series>& all) {
  std::vector<Verdict> verdicts;
  const double median = summarize(series.samples).median;
  for (const Target& target : measured.targets) {
    if (target.route != series.contender.route || target.bytes != measured.bytes ||
        target.system != series.contender.system || target.ranks != measured.ranks) {
      continue;
    }
    const Series* const compared = find_compared(target.compared, series, all);
    if (target.limit) {
      verdicts.push_back(
          {.bound = *target.limit,
           .met = measured.higher_is_better ? median >= *target.limit : median <= *target.limit});
    } else if (target.times_better && compared != nullptr) {
      verdicts.push_back(
          {.compared = compared->contender.system,
           .bound = *target.times_better,
           .met = times_better(measured, series, *compared).median >= *target.times_better});
    }
  }
  return verdicts;
}

std::string format_verdicts(const Quantity& measured, const std::vector<Verdict>& verdicts) {
  std::ostringstream text;
  for (const Verdict& verdict : verdicts) {
    const bool is_ratio = !verdict.compared.empty();
    text << (&verdict == verdicts.data() ? "" : "; ")
         << (is_ratio || measured.higher_is_better ? "at least " : "at most ")
         << format_number(verdict.bound)
         << (is_ratio ? "x " + verdict.compared : " " + measured.unit)
         << (verdict.met ? ": met" : ": MISSED");
  }
  return text.str();
}

std::string verdicts_as_json(const std::vector<Verdict>& verdicts) {
  std::ostringstream text;
  text << std::boolalpha << std::setprecision(9) << '[';
  for (const Verdict& verdict : verdicts) {
    text << (&verdict == verdicts.data() ? "{" : ", {");
    if (verdict.compared.empty()) {
      text << R"("limit": )";
    } else {
      text << R"("peer": ")" << verdict.compared << R"(", "times_better": )";
    }
    text << verdict.bound << R"(, "met": )" << verdict.met << '}';
  }
  text << ']';
  return text.str();
}

std::string ratios_as_json(const std::vector<std::string>& compared_systems, const Series& series,
                           const std::vector<Series>& all) {
  std::ostringstream text;
  text << std::setprecision(9) << '[';
  const char* separator = "";
  for (const std::string& system : compared_systems) {
    const Series* const compared = find_compared(system, series, all);
    if (compared == nullptr) continue;
    const Summary ratio = ratios_by_round(series, *compared);
    text << std::exchange(separator, ", ") << R"({"peer": ")" << system << R"(", "value": )"
         << ratio.median << R"(, "min": )" << ratio.min << R"(, "max": )" << ratio.max << '}';
  }
  text << ']';
  return text.str();
}

void print_row(const std::array<std::string, 7>& cells, const std::vector<std::string>& ratios,
               const std::string& targets) {
  // Negative widths align to the left.
  constexpr std::array widths{-26, 7, -9, -7, 9, -13, 19};
  constexpr int ratio_width = 21;
  std::ostringstream row;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    row << (widths[i] < 0 ? std::left : std::right) << std::setw(std::abs(widths[i])) << cells[i]
        << "  ";
  }
  for (const std::string& ratio : ratios)
    row << std::right << std::setw(ratio_width) << ratio << "  ";
  const std::string text = row.str() + targets;
  std::puts(text.substr(0, text.find_last_not_of(' ') + 1).c_str());
  std::fflush(stdout);
}

}  // namespace

void print_json(const std::vector<std::string>& compared_systems, const Quantity& measured,
                const std::vector<Series>& all) {
  for (const Series& series : all) {
    const Summary summary = summarize(series.samples);
    std::printf(
        R"({"case": "%s", "system": "%s", "route": "%s", "bytes": %zu, "value": %.9g, )"
        R"("unit": "%s", "min": %.9g, "max": %.9g, "samples": %zu, )"
        R"("higher_is_better": %s, "ratios": %s, "targets": %s%s})"
        "\n",
        measured.name.c_str(), series.contender.system.c_str(), series.contender.route.c_str(),
        measured.bytes, summary.median, measured.unit.c_str(), summary.min, summary.max,
        series.samples.size(), measured.higher_is_better ? "true" : "false",
        ratios_as_json(compared_systems, series, all).c_str(),
        verdicts_as_json(judge(measured, series, all)).c_str(), optional_fields(measured).c_str());
  }
  std::fflush(stdout);
}

void print_table_heading(const std::vector<std::string>& compared_systems) {
  std::puts(
      "Medians of alternating runs. \"vs\" is how many times better than that system, which is\n"
      "on the same route if it has several: the median and the range of the rounds' own ratios.\n");
  std::vector<std::string> ratios;
  ratios.reserve(compared_systems.size());
  for (const std::string& compared : compared_systems) ratios.push_back("vs " + compared);
  print_row({"case", "size", "system", "route", "median", "unit", "range"}, ratios, "target");
}

void print_table_rows(const std::vector<std::string>& compared_systems, const Quantity& measured,
                      const std::vector<Series>& all) {
  std::puts("");
  for (const Series& series : all) {
    std::vector<std::string> ratios;
    for (const std::string& system : compared_systems) {
      const Series* const compared = find_compared(system, series, all);
      ratios.push_back(compared != nullptr ? format_ratio(times_better(measured, series, *compared))
                                           : "");
    }
    const Summary summary = summarize(series.samples);
    print_row({format_name(measured), format_size(measured.bytes), series.contender.system,
               series.contender.route, format_number(summary.median), measured.unit,
               format_number(summary.min) + " - " + format_number(summary.max)},
              ratios, format_verdicts(measured, judge(measured, series, all)));
  }
}

}  // namespace manyworld::bench
