// EventCollector: gathers the ranks' events into a timeline, and prints what happens to each fault.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "chaos/timeline.hpp"
#include "cli/flags.hpp"
#include "cli/output_queue.hpp"
#include "process/scratch.hpp"

namespace manyworld::cli {

/// It keeps a timeline only with `--chaos` or `--report`, so a plain run can last for ever in
/// constant memory. Ranks count from 0 on this node.
class EventCollector {
 public:
  using Clock = std::chrono::steady_clock;

  /// Throws if the report could not be written, so that a long run is not wasted.
  EventCollector(const RunOptions& options, Output& output);

  [[nodiscard]] Duration elapsed() const { return Clock::now() - start_; }
  /// Prints one line to standard error, with the time.
  void print(const std::string& text) const;

  /// Adds the variable that makes a new process of `rank` write its events to a file.
  void prepare(int rank, std::map<std::string, std::string>& environment);
  void started(int rank, int pid, Clock::time_point when);
  void fault_injected(const tools::Fault& fault);
  void thawed(int rank);
  void failed(int rank, tools::ExitStatus status);
  void ended(int rank, tools::ExitStatus status, bool comes_back);

  /// Adds the new lines of the ranks' event files to the timeline.
  void read_events();
  /// Also prints the notices and the outcomes that are new.
  void update_outcomes();
  [[nodiscard]] bool all_connected() const { return timeline_ && timeline_->all_connected(); }
  /// Whether an injected fault still waits for its outcome.
  [[nodiscard]] bool fault_is_open() const;

  /// Call it when the ranks are being stopped: faults that are still open count as cut short.
  void close();
  /// Prints the summary and writes the report. False if a run with `--chaos` has failed.
  bool report();

 private:
  void print_untimed(std::string line) const;

  const RunOptions& options_;
  Output& output_;
  Clock::time_point start_ = Clock::now();
  std::optional<tools::Timeline> timeline_;
  std::optional<tools::TemporaryDirectory> directory_;
  std::map<int, tools::EventFile> event_files_;
  int files_made_ = 0;
  /// By index, the incidents whose outcome has not been printed; true once their notice has been.
  std::map<std::size_t, bool> unreported_;
};

}  // namespace manyworld::cli
