// Chronicle: tells the user what happens in a run, and ends it with the summary and the report.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "chaos/timeline.hpp"
#include "cli/flags.hpp"
#include "process/scratch.hpp"

namespace manyworld::cli {

/// It keeps a timeline only with `--chaos` or `--report`, so a plain run can last for ever in
/// constant memory. Ranks count from 0 on this node.
class Chronicle {
 public:
  using Clock = std::chrono::steady_clock;

  /// Throws if the report could not be written, so that a long run is not wasted.
  explicit Chronicle(const RunOptions& options);

  [[nodiscard]] Duration elapsed() const { return Clock::now() - start_; }
  /// One line on standard error, with the time.
  void tell(const std::string& text) const;

  /// Adds the variable through which a new process of `rank` tells what it sees.
  void prepare(int rank, std::map<std::string, std::string>& environment);
  void started(int rank, int pid, Clock::time_point when);
  void struck(const tools::Fault& fault);
  void thawed(int rank);
  void failed(int rank, tools::ExitStatus status);
  void ended(int rank, tools::ExitStatus status, bool comes_back);

  /// Reads what the ranks have seen.
  void listen();
  /// Tells of the notices and the outcomes that are new.
  void review();
  [[nodiscard]] bool all_connected() const { return timeline_ && timeline_->all_connected(); }
  /// Whether an injected fault still waits for its outcome.
  [[nodiscard]] bool fault_is_open() const;

  /// The ranks are being stopped, so nothing heals from here on.
  void close();
  /// Prints the summary and writes the report. False if a run with `--chaos` has failed.
  bool conclude();

 private:
  const RunOptions& options_;
  Clock::time_point start_ = Clock::now();
  std::optional<tools::Timeline> timeline_;
  std::optional<tools::TemporaryDirectory> directory_;
  std::map<int, tools::EventFile> event_files_;
  int files_made_ = 0;
  /// The incidents whose outcome has not been told, and whether their notice has.
  std::map<std::size_t, bool> untold_;
};

}  // namespace manyworld::cli
