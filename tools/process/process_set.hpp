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

  /// Waits up to `timeout` for output and hands it to `on_line`. Returns the ranks that have ended,
  /// after their last lines.
  std::map<int, ExitStatus> poll(Child::Clock::duration timeout);

 private:
  /// Returns whether it stopped at `byte_limit`, so that whole lines may be left.
  bool forward_lines(int rank, Child& child, Child::Clock::time_point deadline,
                     std::size_t byte_limit);

  OnLine on_line_;
  std::map<int, Child> running_;
  bool lines_left_ = false;
};

}  // namespace manyworld::tools
