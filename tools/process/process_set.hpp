// ProcessSet: the processes of a run's ranks, polled from one thread.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>

#include "process/child.hpp"

namespace manyworld::tools {

class ProcessSet {
 public:
  enum class Stream { output, errors };
  using OnLine = std::function<void(int rank, Stream stream, const std::string& line)>;

  /// `on_line` is needed if any child's output is captured.
  explicit ProcessSet(OnLine on_line = {}) : on_line_(std::move(on_line)) {}
  ProcessSet(const ProcessSet&) = delete;
  ProcessSet& operator=(const ProcessSet&) = delete;
  /// All are stopped before any is killed, so that none reports the others' deaths.
  ~ProcessSet();

  /// The rank must not be running.
  Child& add(int rank, Child child);
  /// Null unless the rank has been added and `poll` has not yet reported its end.
  [[nodiscard]] Child* find(int rank);
  [[nodiscard]] bool empty() const { return running_.empty(); }

  void signal_all(int number);
  void thaw_all();
  /// As Child's, for every rank.
  void pass_on_to_all(int number);
  void ask_all_to_stop(int number);
  /// Reaps this process's children that have ended, belong to no rank, and were only adopted.
  void reap_orphans() const;

  /// Waits up to `timeout` for output and hands it to `on_line`. Returns the ranks that have ended,
  /// after their last lines. With `hold_output`, that of running ranks stays in their pipes.
  std::map<int, ExitStatus> poll(Child::Clock::duration timeout, bool hold_output = false);

 private:
  /// What is left of the wait for an ended rank's last lines.
  struct LastLines {
    Child::Clock::time_point deadline;
    std::size_t bytes_left;
  };

  /// Returns the bytes that it handed on. From `byte_limit` on, whole lines may be left.
  std::size_t forward_lines(int rank, Child& child, std::size_t byte_limit);
  /// Returns whether there are no more to wait for.
  bool forward_last_lines(int rank, Child& child);

  OnLine on_line_;
  std::map<int, Child> running_;
  std::map<int, LastLines> ending_;
  bool lines_left_ = false;
};

}  // namespace manyworld::tools
