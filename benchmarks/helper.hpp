// Helper: another process of the benchmark, which plays a role and is spoken to in lines.
#pragma once

#include <string>
#include <vector>

#include "case.hpp"
#include "process/child.hpp"

namespace manyworld::bench {

/// Runs the case's `in_child`, which reads its role with `hear`. It is killed with this object.
class Helper {
 public:
  Helper(const Trial& trial, const std::string& role);

  /// Sends words, separated by spaces, for `hear`.
  void tell(const std::string& words);
  /// What the helper next gives to `answer`. Throws if it fails or hangs instead.
  std::vector<double> await_answer();
  /// Ends the helper's input, and throws unless it then exits with success. One that has helpers of
  /// its own must end this way, so that it reaps them.
  void dismiss();

 private:
  std::string role_;
  tools::Child child_;
};

/// In a helper: the next word that it was told, or an empty one once it is dismissed.
std::string hear();

/// In a helper. An answer without values says that a step is done.
void answer(const std::vector<double>& values = {});

}  // namespace manyworld::bench
