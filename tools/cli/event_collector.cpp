// Feeds the timeline from the ranks' event files, and prints notices and outcomes.
#include "cli/event_collector.hpp"

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "chaos/html_report.hpp"
#include "chaos/summary.hpp"
#include "core/environment.hpp"
#include "core/text.hpp"
#include "text/arguments.hpp"

namespace manyworld::cli {
namespace {

using namespace std::chrono_literals;
using detail::cat;
using tools::Incident;
using Outcome = Incident::Outcome;

/// Throws unless `path` can be written. It neither changes an existing file nor leaves a new one.
void check_writable(const std::string& path) {
  std::error_code ignored;
  const bool existed = std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
  if (!std::ofstream(path, std::ios::app)) {
    tools::refuse("--report", path, "cannot write it: " + detail::errno_text(errno));
  }
  if (!existed) std::filesystem::remove(path, ignored);
}

std::string outcome_in_words(const Incident& incident) {
  switch (incident.outcome) {
    case Outcome::healed:
      return cat("healed ", describe_healing(incident), " after the ",
                 incident.fault == tools::FaultKind::freeze ? "thaw" : "restart");
    case Outcome::within_timeout:
      return "ended within the watchdog's timeout, and no session broke";
    case Outcome::not_observed:
      return "not observed: no other rank has told of a Manyworld session with that one";
    case Outcome::never_healed:
      return "did not heal within --patience";
    default:
      return "cut short";
  }
}

}  // namespace

EventCollector::EventCollector(const RunOptions& options, Output& output)
    : options_(options), output_(output) {
  if (!options.report.empty()) check_writable(options.report);
  if (!options.chaos && options.report.empty()) return;
  timeline_.emplace(options.global_rank(0), options.ranks, start_, options.patience);
  try {
    directory_.emplace();
  } catch (const std::system_error& error) {
    const std::string folder = detail::variable("TMPDIR");
    tools::fail(error.code().value(),
                "cannot keep the ranks' events in " +
                    (folder.empty() ? "/tmp" : "TMPDIR, which is " + detail::quoted(folder)));
  }
}

void EventCollector::print_untimed(std::string line) const {
  output_.print(Output::Stream::errors, std::move(line));
}

void EventCollector::print(const std::string& text) const {
  const auto tenths = elapsed() / 100ms;
  const std::string total = options_.duration ? cat(" of ", *options_.duration) : "";
  print_untimed(cat("[manyworld ", tenths / 10, ".", tenths % 10, " s", total, "] ",
                    detail::printable(text)));
}

void EventCollector::prepare(int rank, std::map<std::string, std::string>& environment) {
  if (!directory_) return;
  const auto file =
      event_files_.try_emplace(rank, cat(directory_->path(), "/events-", files_made_++));
  environment["MANYWORLD_EVENT_FILE"] = file.first->second.path();
}

void EventCollector::started(int rank, int pid, Clock::time_point when) {
  if (timeline_) timeline_->started(options_.global_rank(rank), pid, when);
}

void EventCollector::fault_injected(const tools::Fault& fault) {
  if (!timeline_) return;
  const int rank = options_.global_rank(fault.rank);
  const std::size_t index = timeline_->incidents().size();
  read_events();
  const std::string& replica = timeline_->processes(rank).back().replica;
  print(cat("fault ", index + 1, ": ", to_string(fault.kind), " rank ", rank,
            replica.empty() ? "" : ", replica " + detail::quoted(replica)));
  unreported_[index] = false;
  timeline_->fault_injected(rank, fault.kind, Clock::now());
}

void EventCollector::thawed(int rank) {
  if (timeline_) timeline_->thawed(options_.global_rank(rank), Clock::now());
}

void EventCollector::failed(int rank, tools::ExitStatus status) {
  if (timeline_) timeline_->failed(options_.global_rank(rank), status, Clock::now());
}

void EventCollector::ended(int rank, tools::ExitStatus status, bool comes_back) {
  if (timeline_) timeline_->ended(options_.global_rank(rank), status, comes_back, Clock::now());
  event_files_.erase(rank);
}

void EventCollector::read_events() {
  if (!timeline_) return;
  std::vector<std::pair<int, tools::EventRecord>> events;
  for (auto& [rank, file] : event_files_) {
    for (tools::EventRecord& event : file.read()) events.emplace_back(rank, std::move(event));
  }
  std::ranges::stable_sort(events, {}, [](const auto& one) { return one.second.time; });
  for (const auto& [rank, event] : events) timeline_->add_event(options_.global_rank(rank), event);
}

void EventCollector::update_outcomes() {
  if (!timeline_) return;
  timeline_->update_outcomes(Clock::now());
  for (auto next = unreported_.begin(); next != unreported_.end();) {
    const Incident& incident = timeline_->incidents()[next->first];
    const std::string name = cat("fault ", next->first + 1, ": ");
    if (!incident.notices.empty() && !std::exchange(next->second, true)) {
      const tools::Notice& first = incident.notices.front();
      print(cat(name, "noticed after ", describe_notice(incident), " by rank ", first.by, " in ",
                tools::serving_world_in_words(first.world)
                    .value_or("world " + detail::quoted(first.world))));
    }
    if (incident.outcome == Outcome::open) {
      ++next;
    } else {
      print(name + outcome_in_words(incident));
      next = unreported_.erase(next);
    }
  }
}

bool EventCollector::fault_is_open() const { return !unreported_.empty(); }

void EventCollector::close() {
  if (!timeline_) return;
  read_events();
  timeline_->close(Clock::now());
  update_outcomes();
}

bool EventCollector::report() {
  if (!timeline_ || timeline_->processes(options_.global_rank(0)).empty()) return true;
  close();
  const tools::Verdict verdict = judge(*timeline_);
  if (!timeline_->incidents().empty()) {
    print_untimed("");
    for (const std::string& line : tools::align_columns(rows_by_kind(*timeline_), 1))
      print_untimed(line);
    print_untimed("");
  }
  if (options_.chaos) {
    for (const std::string& reason : verdict.reasons) print_untimed(verdict.word + ": " + reason);
    print_untimed("To repeat it: " + options_.command);
  }
  if (!options_.report.empty()) {
    std::ofstream file(options_.report);
    if (!(file << render_html_report(*timeline_, options_.command) << std::flush)) {
      tools::fail(errno, "cannot write the report " + options_.report);
    }
    print_untimed("The report is in " + detail::printable(options_.report));
  }
  return !options_.chaos || !verdict.failed();
}

}  // namespace manyworld::cli
