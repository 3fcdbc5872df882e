// Prints medians, as JSON lines or as a table that holds them against their targets.
#include "report.hpp"

#include <algorithm>
#include <array>
#include <cstdio>
#include <iomanip>
#include <optional>
#include <sstream>
#include <string>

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

std::string format_size(std::size_t bytes) {
  if (bytes % mib == 0) return std::to_string(bytes / mib) + " MiB";
  if (bytes % kib == 0) return std::to_string(bytes / kib) + " KiB";
  return std::to_string(bytes) + " B";
}

std::string format_target(const Target& target, const Case& measured, double median,
                          std::optional<double> times_better) {
  const auto verdict = [](bool met) { return met ? ": met" : ": MISSED"; };
  if (target.limit) {
    const bool floor = measured.higher_is_better;
    return (floor ? "at least " : "at most ") + format_number(*target.limit) + " " + measured.unit +
           verdict(floor ? median >= *target.limit : median <= *target.limit);
  }
  if (!target.times_better || !times_better) return "";
  return "at least " + format_number(*target.times_better) + "x" +
         verdict(*times_better >= *target.times_better);
}

void print_row(const std::array<std::string, 9>& cells) {
  // Negative widths align to the left.
  constexpr std::array widths{-12, 7, -9, -8, 9, -10, 19, 8, 0};
  std::ostringstream row;
  for (std::size_t i = 0; i < cells.size(); ++i) {
    row << (widths[i] < 0 ? std::left : std::right) << std::setw(std::abs(widths[i])) << cells[i]
        << "  ";
  }
  const std::string text = row.str();
  std::puts(text.substr(0, text.find_last_not_of(' ') + 1).c_str());
  std::fflush(stdout);
}

}  // namespace

void print_json(const Case& measured, std::size_t bytes, const std::vector<Series>& all) {
  for (const Series& series : all) {
    const Summary summary = summarize(series.samples);
    std::printf(R"({"case": "%s", "system": "%s", "route": "%s", "bytes": %zu, "value": %.9g, )"
                R"("unit": "%s", "min": %.9g, "max": %.9g, "samples": %zu})"
                "\n",
                measured.name.c_str(), series.contender.system.c_str(),
                series.contender.route.c_str(), bytes, summary.median, measured.unit.c_str(),
                summary.min, summary.max, series.samples.size());
  }
  std::fflush(stdout);
}

void print_table_heading(const std::string& baseline) {
  std::printf("Medians of alternating runs. \"vs %s\" is how many times better than raw %s.\n\n",
              baseline.c_str(), baseline.c_str());
  print_row(
      {"case", "size", "system", "route", "median", "unit", "range", "vs " + baseline, "target"});
}

void print_table_rows(const Case& measured, std::size_t bytes, const std::vector<Series>& all) {
  const auto baseline = std::find_if(
      all.begin(), all.end(), [](const Series& series) { return series.contender.baseline; });
  std::puts("");
  for (const Series& series : all) {
    const Contender& contender = series.contender;
    const Summary summary = summarize(series.samples);

    std::optional<double> times_better;
    if (baseline != all.end() && !contender.baseline) {
      const double ratio = summary.median / summarize(baseline->samples).median;
      times_better = measured.higher_is_better ? ratio : 1 / ratio;
    }
    std::string target_text;
    for (const Target& target : measured.targets) {
      if (contender.system == "manyworld" && target.route == contender.route &&
          target.bytes == bytes) {
        target_text = format_target(target, measured, summary.median, times_better);
      }
    }
    print_row({measured.name, format_size(bytes), contender.system, contender.route,
               format_number(summary.median), measured.unit,
               format_number(summary.min) + " - " + format_number(summary.max),
               times_better ? format_number(*times_better) + "x" : "", target_text});
  }
}

}  // namespace manyworld::bench
