// Child: a process that this one starts, talks to, signals and never leaves behind.
#pragma once

#include <sys/types.h>

#include <array>
#include <chrono>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace manyworld::tools {

/// The path of the running program.
std::string own_executable();

/// Makes this process the parent of its descendants whose own parents end. It must reap them.
void adopt_orphans();

struct ExitStatus {
  /// The exit code, or -1 if a signal ended the process.
  int code = -1;
  /// The signal that ended the process, or 0.
  int signal = 0;
  /// The signal that was passed on and ended a wrapper in front of the process, or 0.
  int wrapper_signal = 0;

  [[nodiscard]] bool success() const noexcept { return code == 0; }
  friend bool operator==(const ExitStatus&, const ExitStatus&) = default;
};

/// Such as "exited with status 1" or "was killed by signal 9".
std::string to_string(ExitStatus status);

/// What the child writes to `Child::read_line`. The rest goes where this process's own output goes.
/// `separately` keeps standard error for `Child::read_error_line`.
enum class Capture { nothing, output, output_and_errors, separately };

struct ChildOptions {
  /// The program and its arguments. A program without a slash is looked for on PATH.
  std::vector<std::string> argv{};
  /// Variables to set on top of this process's environment.
  std::map<std::string, std::string> environment{};
  Capture capture = Capture::output;
  /// Makes the child lead a new process group, as a shell does with a job.
  bool own_process_group = false;
  /// The same, and the whole group is treated as the child: every signal reaches its descendants
  /// too, and they are killed when it ends or this process dies. See also SideGroups.
  bool whole_group = false;
};

/// The child is killed and reaped by the destructor, and killed by the kernel if this process dies
/// first, even while it is frozen. It starts with no signal blocked, and its standard input is what
/// `write` sends. Any thread may start a child, and every call is thread-safe. A Child that was
/// moved from can only be assigned to or destroyed.
class Child {
 public:
  using Clock = std::chrono::steady_clock;

  /// Returns once the program runs. Throws std::system_error if it cannot be started.
  explicit Child(const ChildOptions& options);
  Child(Child&& other) noexcept;
  Child& operator=(Child&& other) noexcept;
  ~Child();

  [[nodiscard]] pid_t pid() const noexcept;
  /// For a `whole_group`: whether the members of `group` that this process adopts count as the
  /// child's, so that nobody else may reap them.
  [[nodiscard]] bool reaps_group(pid_t group) const;

  /// Does nothing once the child is reaped, so it never hits a process that reuses the id.
  void signal(int number);
  /// The same for the child's own process group, as a terminal does for Ctrl-C.
  void signal_group(int number);
  /// For a `whole_group`, after `adopt_orphans`: a signal that a wrapper may die of while the
  /// program behind it goes on. The child then ends with the last of its group, and has that one's
  /// status.
  void pass_on(int number);
  /// The same, but the group is waited for however the wrapper ends.
  void ask_to_stop(int number);
  /// Sends SIGKILL and returns once the child is gone. `signal(SIGKILL)` does not wait.
  ExitStatus kill();
  /// Sends SIGSTOP and returns once all of the child's threads have stopped, or it has ended.
  void freeze();
  /// Sends SIGCONT if the child is stopped, whoever stopped it.
  void thaw();

  /// How the child ended, or nothing if it still runs after `timeout`, which may be zero. Output is
  /// kept for `read_line` meanwhile, so that a full pipe cannot hold the child up.
  std::optional<ExitStatus> wait_for(Clock::duration timeout);

  /// The next line of output, without its newline. Nothing if `deadline` passes or the output ends.
  /// A child whose captured output is not read blocks once the pipe is full.
  std::optional<std::string> read_line(Clock::time_point deadline);
  std::optional<std::string> read_line(Clock::duration timeout) {
    return read_line(Clock::now() + timeout);
  }
  std::optional<std::string> read_error_line(Clock::time_point deadline);
  /// To poll for standard output and error; -1 where there is nothing more to read.
  [[nodiscard]] std::array<int, 2> output_descriptors() const;
  /// True once the captured streams are closed and all of them has been read.
  [[nodiscard]] bool output_ended() const;
  /// Closes the reading end, as `head` does when it has had enough.
  void close_output();

  /// Writes all of `text` to the child's input. False if that is closed; it raises no SIGPIPE.
  bool write(std::string_view text);
  /// Lets the child read the end of its input.
  void close_input();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace manyworld::tools
