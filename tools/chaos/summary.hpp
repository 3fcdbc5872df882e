// The end of a chaos run in words: its tables and its verdict.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "chaos/stream_checker.hpp"
#include "chaos/timeline.hpp"
#include "text/format.hpp"

namespace manyworld::tools {

/// What to call a pool's world, whose name is partly random. Nothing for any other world.
std::optional<std::string> serving_world_in_words(std::string_view world);

/// The time from the fault to its first notice, or why there is none.
std::string describe_notice(const Incident& incident);
/// The time from the restart or the thaw to the healing, or why there is none.
std::string describe_healing(const Incident& incident);

/// The heading, and a row for each kind of fault: counts, and median and worst times.
std::vector<Row> rows_by_kind(const Timeline& timeline);

struct Verdict {
  /// "PASSED", "FAILED", or "NOT OBSERVED" if no fault was seen to heal and none went wrong.
  std::string word;
  std::vector<std::string> reasons;

  [[nodiscard]] bool failed() const { return word == "FAILED"; }
};

/// A run fails if a fault never healed, or a rank failed without a fault.
Verdict judge(const Timeline& timeline);

// These two are for a run that also checks messages. The id of a stream is the rank of its sender.

/// The heading and then a line for each stream's world, in aligned columns.
std::vector<std::string> format_stream_table(std::span<const StreamTotals> streams,
                                             const Timeline& timeline);

/// A sentence for each promise that was broken; none if the run passed. Every fault must be noticed
/// and heal, and a healthy world must not pause for half of `watchdog_timeout`.
std::vector<std::string> find_stream_failures(std::span<const StreamTotals> streams,
                                              const Timeline& timeline, Duration watchdog_timeout);

}  // namespace manyworld::tools
