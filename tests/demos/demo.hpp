// Demo: a running demo program whose output a test can wait on.
#pragma once

#include <gtest/gtest.h>

#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "process/child.hpp"
#include "support/sockets.hpp"
#include "support/wait.hpp"

namespace manyworld::test {

using Words = std::vector<std::string>;

Words operator+(Words left, const Words& right);
/// As a flag's value.
std::string seconds(Duration duration);

/// One of the two demos, and the lines that it should print.
struct Program {
  std::string name;
  std::string path;
  bool names_worlds = false;

  /// The command line for a run on `port`.
  [[nodiscard]] Words on(const Port& port) const;

  [[nodiscard]] std::string sending(int sender) const;
  [[nodiscard]] std::string sent(int sender) const;
  [[nodiscard]] std::string received(int sender) const;
  /// About `rank`, which is `sender` or its leader.
  [[nodiscard]] std::string aborted(int rank, int sender) const;
  [[nodiscard]] std::string reconnected(int rank, int sender) const;
  [[nodiscard]] std::string left(int rank, int sender) const;
};

const Program& single_world();
const Program& multi_world();
/// The values of `--backend` that this build has.
Words backends();
/// The flags that run one rank.
Words as_rank(int rank);

/// Runs in a process group of its own. Its output is printed if the test fails.
class Demo {
 public:
  /// A position in the output.
  using Mark = std::size_t;

  explicit Demo(const Words& command, tools::Capture capture = tools::Capture::output_and_errors);
  Demo(const Demo&) = delete;
  Demo& operator=(const Demo&) = delete;
  ~Demo();

  [[nodiscard]] tools::Child& process() { return process_; }

  /// Waits for `times` lines equal to `line`, at or after `from`. Returns the place after the last.
  Mark await(const std::string& line, Mark from = 0, int times = 1, Where where = Where::here());
  /// Waits for a line that contains `text`, and returns that line.
  std::string await_text(const std::string& text, Where where = Where::here());
  /// Waits for the first `PID for rank N is P`.
  pid_t pid_of(int rank, Where where = Where::here());
  /// Waits until the program has ended and its output is complete.
  tools::ExitStatus await_exit(Where where = Where::here());

  [[nodiscard]] Mark mark() const;
  [[nodiscard]] Words lines() const;
  [[nodiscard]] std::size_t count(const std::string& line) const;
  [[nodiscard]] std::size_t count_text(std::string_view text) const;

 private:
  void read_output(const std::stop_token& stop);
  Mark await_match(const std::string& text, bool whole, Mark from, Where where);

  Words command_;
  tools::Child process_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Words lines_;
  bool ended_ = false;
  std::jthread reader_;
};

/// The kernel's letter for a process, such as 'T' for stopped or 'Z' for dead; 0 if it is gone.
char state_of(pid_t pid);
/// The processor time that a process has used.
Duration cpu_time_of(pid_t pid);

}  // namespace manyworld::test
