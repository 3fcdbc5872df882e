// A timeline in words: the table of its faults, and the verdict.
#pragma once

#include <string>
#include <vector>

#include "chaos/timeline.hpp"
#include "text/format.hpp"

namespace manyworld::tools {

/// The time from the fault to its first notice, or why there is none.
std::string time_to_notice(const Incident& incident);
/// The time from the restart or the thaw to the healing, or why there is none.
std::string time_to_heal(const Incident& incident);

/// The heading, and a row for each kind of fault: counts, and median and worst times.
std::vector<Row> rows_by_kind(const Timeline& timeline);

struct Verdict {
  /// "PASSED", "FAILED", or "NOT OBSERVED" if no fault was seen to heal and none went wrong.
  std::string word;
  std::vector<std::string> reasons;

  [[nodiscard]] bool failed() const { return word == "FAILED"; }
};

/// A run fails if a fault never healed, or a rank failed that was not struck.
Verdict judge(const Timeline& timeline);

}  // namespace manyworld::tools
