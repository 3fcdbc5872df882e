// The report's style, chart and tables.
#include "chaos/html_report.hpp"

#include <algorithm>
#include <utility>

#include "chaos/summary.hpp"
#include "core/text.hpp"

namespace manyworld::tools {
namespace {

using namespace std::chrono_literals;
using detail::cat;

// Marks differ in shape and in height, so that they need no colour, and so that a notice that
// comes a millisecond after its fault does not hide it.
constexpr std::string_view head = R"css(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Manyworld chaos report</title>
<style>
:root { color-scheme: light dark; --page: #fff; --ink: #1c2430; --dim: #5b6675; --line: #dde2e8;
  --panel: #f4f6f8; --up: #bcc8d6; --kill: #c62f2f; --freeze: #1f6fd1; --notice: #b86a00;
  --heal: #14814a; }
@media (prefers-color-scheme: dark) { :root { --page: #14181e; --ink: #e4e9ef; --dim: #9aa6b5;
  --line: #2c343f; --panel: #1d232b; --up: #46546a; --kill: #ff6f6f; --freeze: #63a8ff;
  --notice: #f2b04c; --heal: #4cd08c; } }
body { background: var(--page); color: var(--ink); font: 15px/1.45 system-ui, sans-serif;
  max-width: 76rem; margin: 2rem auto; padding: 0 1.25rem; }
h1 { font-size: 1.5rem; margin: 0 0 .75rem; } h2 { font-size: 1.1rem; margin: 2rem 0 .5rem; }
pre { background: var(--panel); padding: .6rem .8rem; border-radius: 4px; font-size: .85rem;
  white-space: pre-wrap; overflow-wrap: anywhere; }
.verdict { border-left: 4px solid var(--dim); padding-left: .75rem; margin: .3rem 0; }
.good { border-color: var(--heal); } .bad { border-color: var(--kill); }
.note, th, .axis { color: var(--dim); font-size: .85rem; }
.scroll { overflow-x: auto; }
.row { display: flex; align-items: center; padding-right: 1.5rem; }
.name { flex: 0 0 5rem; position: sticky; left: 0; z-index: 1; background: var(--page); }
.scroll:has(.name .note) .name { flex-basis: 10rem; min-width: 0; }
.name .note { overflow: hidden; text-overflow: ellipsis; white-space: nowrap; }
.lane { flex: 1; position: relative; height: 56px; border-bottom: 1px solid var(--line); }
.lane > * { position: absolute; }
.axis .lane { height: 24px; border: 0; } .axis span { translate: -50% 3px; white-space: nowrap; }
.grid { top: 0; bottom: 0; border-left: 1px solid var(--line); }
.up, .frozen, .outage { top: 22px; height: 14px; min-width: 2px; }
.up { background: var(--up); }
.frozen { background: repeating-linear-gradient(135deg, var(--freeze) 0 1px, var(--page) 1px 5px); }
.outage { top: 45px; height: 2px; background: var(--dim); }
.kill, .freeze, .crash, .noticed, .healed { width: 12px; height: 12px; margin-left: -6px; }
.kill, .freeze, .crash { top: 8px; clip-path: polygon(0 0, 100% 0, 50% 100%); }
.kill { background: var(--kill); }
.freeze { background: var(--freeze); clip-path: none; }
.crash { background: var(--kill); clip-path: polygon(20% 0, 50% 30%, 80% 0, 100% 20%, 70% 50%,
  100% 80%, 80% 100%, 50% 70%, 20% 100%, 0 80%, 30% 50%, 0 20%); }
.noticed { top: 23px; background: var(--notice); clip-path: polygon(50% 0, 100% 50%, 50% 100%, 0 50%); }
.healed { top: 40px; background: var(--heal); border-radius: 50%; }
.number { top: 4px; margin-left: 9px; font-size: .75rem; color: var(--dim); text-decoration: none; }
.legend span { margin-right: 1.1rem; white-space: nowrap; display: inline-block; }
.legend i { display: inline-block; margin: 0 .35rem 0 0; vertical-align: middle; min-width: 12px; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: .3rem 1.2rem .3rem 0; white-space: nowrap;
  border-bottom: 1px solid var(--line); }
.long td:last-child { white-space: normal; overflow-wrap: anywhere; min-width: 18rem; width: 100%; }
tr:target { background: var(--panel); }
</style></head><body>
<h1>Manyworld chaos report</h1>
)css";

constexpr std::string_view legend = R"(<p class="legend note">
<span><i class="up"></i>running</span><span><i class="frozen"></i>frozen</span>
<span><i class="kill"></i>kill</span><span><i class="freeze"></i>freeze</span>
<span><i class="crash"></i>own failure</span><span><i class="noticed"></i>noticed</span>
<span><i class="healed"></i>healed</span></p>
)";

std::string escaped(std::string_view text) {
  std::string html;
  for (const char byte : detail::printable(text)) {
    const bool special = std::string_view("&<>\"'").find(byte) != std::string_view::npos;
    html += special ? cat("&#", static_cast<int>(byte), ";") : std::string(1, byte);
  }
  return html;
}

/// Wrapped in <bdi>, so that a name that is written from right to left does not reorder its
/// neighbours.
std::string isolated(std::string_view text) { return cat("<bdi>", escaped(text), "</bdi>"); }

/// A line to put under a rank's number.
std::string replica_note(const std::string& replica) {
  if (replica.empty()) return {};
  return cat("<div class=\"note\" title=\"", escaped(replica), "\">", isolated(replica), "</div>");
}

std::string table_row(std::string_view tag, const Row& cells, const std::string& id = {}) {
  std::string html = id.empty() ? "<tr>" : cat("<tr id=\"", id, "\">");
  for (const std::string& cell : cells) html += cat("<", tag, ">", cell, "</", tag, ">");
  return html + "</tr>\n";
}

class Chart {
 public:
  explicit Chart(const Timeline& timeline)
      : timeline_(timeline), length_(std::max<Duration>(timeline.length(), 1ms)) {
    // A long run scrolls sideways, and its marks stay apart.
    width_px_ = std::clamp<std::int64_t>(std::ssize(timeline.incidents()) * 40, 560, 1'000'000);
    for (const Duration unit :
         std::initializer_list<Duration>{10ms, 100ms, 1s, 10s, 1min, 10min, 1h, 10h}) {
      for (const int times : {1, 2, 5}) {
        if (length_ / step_ > width_px_ / 60) step_ = unit * times;
      }
    }
  }

  [[nodiscard]] std::string html() const {
    std::string text = cat("<div class=\"scroll\"><div style=\"min-width:", width_px_, "px\">\n");
    for (int rank = timeline_.first_rank(); rank <= timeline_.last_rank(); ++rank) {
      text +=
          cat("<div class=\"row\"><div class=\"name\">rank ", rank, replica_note(replica_of(rank)),
              "</div><div class=\"lane\">\n", row_of(rank), "</div></div>\n");
    }
    text += R"(<div class="row axis"><div class="name"></div><div class="lane">)";
    for (Duration time{}; time <= length_; time += step_) {
      text += cat("<span style=\"left:", percent(time), "\">", tick_label(time), "</span>");
    }
    return text + "</div></div></div></div>\n";
  }

 private:
  /// The latest name that any of the rank's processes has had.
  [[nodiscard]] std::string replica_of(int rank) const {
    std::string name;
    for (const RankProcess& process : timeline_.processes(rank)) {
      if (!process.replica.empty()) name = process.replica;
    }
    return name;
  }

  [[nodiscard]] std::string percent(Duration time) const {
    const std::chrono::duration<double> within = std::clamp<Duration>(time, 0s, length_);
    return std::to_string(100 * (within / length_)) + "%";
  }

  [[nodiscard]] std::string tick_label(Duration time) const {
    if (step_ >= 1min) return cat(time / 1min, " min");
    return step_ >= 1s ? cat(time / 1s, " s") : cat(time / 1ms, " ms");
  }

  /// A point, or a bar if it has an end.
  [[nodiscard]] std::string mark(std::string_view kind, const std::string& title, Duration from,
                                 std::optional<Duration> until = {}) const {
    return cat("<div class=\"", kind, "\" style=\"left:", percent(from),
               until ? ";width:" + percent(*until - from) : "", "\"",
               title.empty() ? "" : cat(" title=\"", escaped(title), "\""), "></div>\n");
  }

  [[nodiscard]] std::string row_of(int rank) const {
    std::string text;
    for (Duration time{}; time <= length_; time += step_) text += mark("grid", {}, time);
    for (const RankProcess& process : timeline_.processes(rank)) {
      if (process.pid == 0) continue;  // It could not be started.
      text +=
          mark("up", cat("pid ", process.pid, process.until ? " " + to_string(process.status) : ""),
               process.from, process.until.value_or(length_));
    }
    std::size_t number = 0;
    for (const Incident& incident : timeline_.incidents()) {
      ++number;
      if (incident.rank == rank) text += marks_of(incident, number);
    }
    return text;
  }

  [[nodiscard]] std::string marks_of(const Incident& incident, std::size_t number) const {
    std::string text;
    if (incident.fault == FaultKind::freeze) {
      text += mark("frozen", "frozen", incident.at, incident.undone_at.value_or(length_));
    }
    text += mark(incident.fault ? to_string(*incident.fault) : "crash",
                 incident.what + " at " + format_duration(incident.at), incident.at);
    text += cat("<a class=\"number\" href=\"#fault", number,
                "\" style=\"left:", percent(incident.at), "\">", number, "</a>\n");
    if (!incident.notices.empty()) {
      const Notice& first = incident.notices.front();
      text += mark(
          "noticed",
          cat("noticed by rank ", first.by, " at ", format_duration(first.at), ": ", first.cause),
          first.at);
    }
    if (incident.healed_at) {
      text += mark("outage", "from the fault to the healing", incident.at, incident.healed_at);
      text +=
          mark("healed", "healed at " + format_duration(*incident.healed_at), *incident.healed_at);
    }
    return text;
  }

  const Timeline& timeline_;
  Duration length_;
  std::int64_t width_px_ = 0;
  Duration step_ = 1ms;
};

std::string notices_of(const Incident& incident) {
  constexpr std::size_t max_listed = 4;
  std::string html;
  for (std::size_t i = 0; i < std::min(incident.notices.size(), max_listed); ++i) {
    const Notice& notice = incident.notices[i];
    html += cat("<div>rank ", notice.by, " in <b>",
                isolated(serving_world_in_words(notice.world).value_or(notice.world)),
                "</b> <span class=\"note\">", isolated(notice.cause), "</span></div>");
  }
  if (incident.notices.size() <= max_listed) return html;
  return html + cat("and ", incident.notices.size() - max_listed, " more");
}

std::string tables_of(const Timeline& timeline) {
  std::string html = "<h2>Summary</h2>\n<div class=\"scroll\"><table>\n";
  std::string_view tag = "th";
  for (const Row& row : rows_by_kind(timeline)) html += table_row(std::exchange(tag, "td"), row);
  html += R"(</table></div>
<p class="note">The time to notice runs from the fault to another rank's first report of the loss.
The time to heal runs from the restart or the thaw until every rank that had a session with the
victim has one again.</p>
<h2>Faults</h2>
<div class="scroll"><table class="long">
)";
  html += table_row("th", {"#", "at", "rank", "fault", "to notice", "to heal", "noticed by"});
  std::size_t number = 0;
  for (const Incident& incident : timeline.incidents()) {
    ++number;
    html += table_row("td",
                      {cat(number), format_duration(incident.at),
                       cat(incident.rank, replica_note(incident.replica)), escaped(incident.what),
                       describe_notice(incident), describe_healing(incident), notices_of(incident)},
                      cat("fault", number));
  }
  return html + "</table></div>\n";
}

}  // namespace

std::string render_html_report(const Timeline& timeline, const std::string& command) {
  std::string html(head);
  const Verdict verdict = judge(timeline);
  std::string_view style = verdict.word == "PASSED" ? " good" : "";
  if (verdict.failed()) style = " bad";
  for (const std::string& reason : verdict.reasons) {
    html += cat("<p class=\"verdict", style, "\"><b>", verdict.word, ":</b> ", escaped(reason),
                "</p>\n");
  }
  html +=
      cat("<pre>", escaped(command), "</pre>\n<h2>Timeline</h2>\n", legend, Chart(timeline).html());
  if (!timeline.incidents().empty()) html += tables_of(timeline);
  return html + "</body></html>\n";
}

}  // namespace manyworld::tools
