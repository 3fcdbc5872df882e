// DrivenProcess: a rank in a process of its own, which a test commands, freezes and kills.
#pragma once

#include <map>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "process/child.hpp"
#include "support/payloads.hpp"

namespace manyworld::test {

using Environment = std::map<std::string, std::string>;

/// The process acts in the world that it joined last, or that the command "use" named. If it joined
/// with a GPU, its tensors are there. It gets the GPU double unless real GPUs are under test.
///
/// A command that is not answered fails the test. So does one that the library answers with an
/// error, unless it was given through `ask` or `try_join`.
class DrivenProcess {
 public:
  /// The name of a command in driven_process_main.cpp, and the place in the test that gave it.
  struct Command {
    Command(const char* text, Where caller = Where::here()) : name(text), where(caller) {}

    const char* name;
    Where where;
  };

  /// A LD_LIBRARY_PATH in `environment` is searched before the usual one. The words of `prefix`
  /// go before the program, as a command that must become it.
  explicit DrivenProcess(Environment environment = {}, std::vector<std::string> prefix = {});
  /// Starts the process and joins.
  DrivenProcess(const WorldOptions& options, int rank, Where where = Where::here());
  DrivenProcess(DrivenProcess&&) noexcept = default;
  /// This and the destructor call `kill`.
  DrivenProcess& operator=(DrivenProcess&& other) noexcept;
  ~DrivenProcess() { kill(); }

  /// Passes on name, size, address, backend, timeout, transfer_timeout, inline_limit,
  /// shared_memory, connect_early, device and socket_directory. The other options keep their
  /// defaults.
  void join(const WorldOptions& options, int rank, Where where = Where::here());
  Result<int> try_join(const WorldOptions& options, int rank, Where where = Where::here());
  void wait_ready(Where where = Where::here());

  /// Sends `numbered(number, bytes)` and waits for the send to end.
  void send(int dst, int number, std::size_t bytes = small, Tag tag = 0,
            Where where = Where::here());
  /// The same without waiting. The command "finish" waits for all such sends.
  void post(int dst, int number, std::size_t bytes = small, Tag tag = 0,
            Where where = Where::here());
  /// Receives a numbered tensor, checks it and returns its number.
  int receive(int src, Where where = Where::here());
  /// Starts a `recv_into`. The command "received" waits for it and returns the tensor's number. On
  /// the CPU, "arrived" says how many thousandths of the buffer have been written.
  void post_receive(int src, std::size_t bytes, Where where = Where::here());
  /// Waits until its world has closed, and returns why.
  Error await_closed(Where where = Where::here());

  /// Gives any command, and returns its answer or the library's error.
  template <class... Arguments>
  Result<int> ask(Command command, const Arguments&... arguments) {
    std::ostringstream line;
    line << command.name;
    ((line << ' ' << arguments), ...);
    return exchange(line.str(), command.where);
  }
  /// The same for a command that must succeed.
  template <class... Arguments>
  int run(Command command, const Arguments&... arguments) {
    return require_success(ask(command, arguments...), command);
  }

  /// Lets `main` return, or gives the command "exit" or "_exit", and waits for the process to end.
  tools::ExitStatus exit(const std::string& command = {}, Where where = Where::here());
  /// Fails the test if the process has already died by itself, as it does when the GPU double finds
  /// a misuse. Does nothing after `exit` or an earlier `kill`.
  void kill();
  /// How long a command may take, in place of `patience`.
  void allow(Duration per_command) { per_command_ = per_command; }
  void freeze() { process_->freeze(); }
  void thaw() { process_->thaw(); }
  [[nodiscard]] int pid() const { return process_->pid(); }

 private:
  Result<int> exchange(const std::string& line, Where where);
  static int require_success(const Result<int>& answer, Command command);

  /// Kept after the process has ended, so that a child that it forked still has its input open.
  std::unique_ptr<tools::Child> process_;
  bool ended_ = false;
  Duration per_command_ = patience;
};

}  // namespace manyworld::test
