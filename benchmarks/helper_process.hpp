// HelperProcess: another process of the benchmark, which is given a role and then commands.
#pragma once

#include <string>
#include <vector>

#include "case.hpp"
#include "process/child.hpp"

namespace manyworld::bench {

/// Runs the case's `in_child`, which reads its role with `read_word`. It is killed with this
/// object.
class HelperProcess {
 public:
  HelperProcess(const Trial& trial, const std::string& role);

  /// Sends words, separated by spaces, for `read_word`.
  void send_words(const std::string& words);
  /// What the helper next gives to `answer`. Throws if it fails or hangs instead.
  std::vector<double> await_answer();
  /// Ends the helper's input, and throws unless it then exits with success. One that has helpers of
  /// its own must end this way, so that it reaps them.
  void finish();
  /// Sends SIGKILL, and does not wait.
  void kill();

 private:
  std::string role_;
  tools::Child child_;
};

/// In a helper: the next word from `send_words`, or an empty one after `finish`.
std::string read_word();

/// In a helper. An answer without values says that a step is done.
void answer(const std::vector<double>& values = {});

}  // namespace manyworld::bench
