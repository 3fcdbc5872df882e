// Puppet: a member in a process of its own, which a test can drive, freeze and kill.
#pragma once

#include <string>

#include "process/child.hpp"
#include "support/payloads.hpp"

namespace manyworld::test {

/// It acts in the world that it joined last. A command that fails there, or that is not answered,
/// fails the test, unless it is given through `ask`.
class Puppet {
 public:
  Puppet();
  Puppet(const WorldOptions& options, int rank);

  /// Passes on the name, size, address, backend, timeout and inline_limit.
  void join(const WorldOptions& options, int rank, Where where = Where::here());
  void wait_ready(Where where = Where::here());
  /// Sends `numbered(number, bytes)` and waits for the send to end.
  void send(int dst, int number, std::size_t bytes = small, Tag tag = 0,
            Where where = Where::here());
  /// The same without waiting. The command "finish" waits for all of them.
  void post(int dst, int number, std::size_t bytes = small, Tag tag = 0,
            Where where = Where::here());
  /// Receives a numbered tensor, checks it and returns its number.
  int receive(int src, Where where = Where::here());
  /// Posts a receive into a zeroed buffer, whose progress the command "arrived" reports.
  void post_receive(int src, std::size_t bytes, Where where = Where::here());
  /// Waits until its world has closed, and returns why.
  Error await_closed(Where where = Where::here());

  /// Gives any command of puppet_main.cpp.
  Result<int> ask(const std::string& command, Where where = Where::here());
  /// The same for a command that must succeed.
  int run(const std::string& command, Where where = Where::here());

  /// Lets `main` return, or gives a command that exits, and waits for the process to end.
  tools::ExitStatus exit(const std::string& command = {}, Where where = Where::here());

  void kill() { process_.kill(); }
  void freeze() { process_.freeze(); }
  void thaw() { process_.thaw(); }
  [[nodiscard]] int pid() const { return process_.pid(); }

 private:
  tools::Child process_;
};

/// Sends a small and a large message each way, and fails the test unless all arrive whole.
void talk(const World& world, Puppet& puppet, int puppet_rank, Where where = Where::here());

}  // namespace manyworld::test
