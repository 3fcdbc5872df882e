// Feeds the timeline from the ranks' event files, and prints its news.
#include "cli/chronicle.hpp"

#include <algorithm>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <system_error>

#include "chaos/page.hpp"
#include "chaos/summary.hpp"
#include "core/text.hpp"
#include "process/output.hpp"
#include "text/arguments.hpp"

namespace manyworld::cli {
namespace {

using namespace std::chrono_literals;
using detail::cat;
using tools::Incident;
using Outcome = Incident::Outcome;

/// Leaves an earlier report as it is, and no empty one behind.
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
      return cat("healed ", time_to_heal(incident), " after the ",
                 incident.fault == tools::FaultKind::freeze ? "thaw" : "restart");
    case Outcome::outlasted:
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

Chronicle::Chronicle(const RunOptions& options) : options_(options) {
  if (!options.report.empty()) check_writable(options.report);
  if (!options.chaos && options.report.empty()) return;
  timeline_.emplace(options.global_rank(0), options.ranks, start_, options.patience);
  try {
    directory_.emplace();
  } catch (const std::system_error& error) {
    tools::fail(error.code().value(), "cannot keep the ranks' events in TMPDIR or /tmp");
  }
}

void Chronicle::tell(const std::string& text) const {
  const auto tenths = elapsed() / 100ms;
  const std::string total = options_.duration ? cat(" of ", *options_.duration) : "";
  tools::remark(cat("[manyworld ", tenths / 10, ".", tenths % 10, " s", total, "] ",
                    detail::printable(text)));
}

void Chronicle::prepare(int rank, std::map<std::string, std::string>& environment) {
  if (!directory_) return;
  const auto file =
      event_files_.try_emplace(rank, cat(directory_->path(), "/events-", files_made_++));
  environment["MANYWORLD_EVENT_FILE"] = file.first->second.path();
}

void Chronicle::started(int rank, int pid, Clock::time_point when) {
  if (timeline_) timeline_->started(options_.global_rank(rank), pid, when);
}

void Chronicle::struck(const tools::Fault& fault) {
  if (!timeline_) return;
  const int rank = options_.global_rank(fault.rank);
  const std::size_t index = timeline_->incidents().size();
  tell(cat("fault ", index + 1, ": ", to_string(fault.kind), " rank ", rank));
  listen();
  untold_[index] = false;
  timeline_->struck(rank, fault.kind, Clock::now());
}

void Chronicle::thawed(int rank) {
  if (timeline_) timeline_->thawed(options_.global_rank(rank), Clock::now());
}

void Chronicle::failed(int rank, tools::ExitStatus status) {
  if (timeline_) timeline_->failed(options_.global_rank(rank), status, Clock::now());
}

void Chronicle::ended(int rank, tools::ExitStatus status, bool comes_back) {
  if (timeline_) timeline_->ended(options_.global_rank(rank), status, comes_back, Clock::now());
  event_files_.erase(rank);
}

void Chronicle::listen() {
  if (!timeline_) return;
  std::vector<std::pair<int, tools::Sighting>> news;
  for (auto& [rank, file] : event_files_) {
    for (tools::Sighting& sighting : file.read()) news.emplace_back(rank, std::move(sighting));
  }
  std::ranges::stable_sort(news, {}, [](const auto& one) { return one.second.time; });
  for (const auto& [rank, sighting] : news) timeline_->saw(options_.global_rank(rank), sighting);
}

void Chronicle::review() {
  if (!timeline_) return;
  timeline_->review(Clock::now());
  for (auto next = untold_.begin(); next != untold_.end();) {
    const Incident& incident = timeline_->incidents()[next->first];
    const std::string name = cat("fault ", next->first + 1, ": ");
    if (!incident.notices.empty() && !std::exchange(next->second, true)) {
      const tools::Notice& first = incident.notices.front();
      tell(cat(name, "noticed after ", time_to_notice(incident), " by rank ", first.by,
               " in world ", detail::quoted(first.world)));
    }
    if (incident.outcome == Outcome::open) {
      ++next;
    } else {
      tell(name + outcome_in_words(incident));
      next = untold_.erase(next);
    }
  }
}

bool Chronicle::fault_is_open() const { return !untold_.empty(); }

void Chronicle::close() {
  if (!timeline_) return;
  listen();
  timeline_->close(Clock::now());
  review();
}

bool Chronicle::conclude() {
  if (!timeline_ || timeline_->lives(options_.global_rank(0)).empty()) return true;
  close();
  const tools::Verdict verdict = judge(*timeline_);
  if (!timeline_->incidents().empty()) {
    tools::remark("");
    for (const std::string& line : tools::align_columns(rows_by_kind(*timeline_), 1))
      tools::remark(line);
    tools::remark("");
  }
  if (options_.chaos) {
    for (const std::string& reason : verdict.reasons) tools::remark(verdict.word + ": " + reason);
    tools::remark("To repeat it: " + options_.command);
  }
  if (!options_.report.empty()) {
    std::ofstream file(options_.report);
    if (!(file << render_page(*timeline_, options_.command) << std::flush)) {
      tools::fail(errno, "cannot write the report " + options_.report);
    }
    tools::remark("The report is in " + detail::printable(options_.report));
  }
  return !options_.chaos || !verdict.failed();
}

}  // namespace manyworld::cli
