// What becomes of a turn's requests when a rank has failed, or the ranks disagree. It is pure.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "replica/executor.hpp"

namespace manyworld::serving {

/// What one rank says about such a turn.
struct RankReport {
  /// Its handler has not returned, since it waits for a rank that has given up. Nothing else is
  /// set.
  bool stuck = false;
  /// The collectives still worked when its handler returned, so no other rank caused its failures.
  bool failed_first = false;
  /// Why the ranks could not compare their results; empty if they could.
  std::string out_of_step{};
  /// One of each for every result.
  std::vector<Progress::Kind> kinds{};
  std::vector<std::string> causes{};
};

[[nodiscard]] constexpr bool is_failure(Progress::Kind kind) noexcept {
  return kind >= Progress::Kind::failed;
}

/// Replaces each of rank 0's `results` that cannot stand by a failure. `reports` are by rank.
void apply_verdict(std::span<const RankReport> reports, std::vector<Progress>& results);

}  // namespace manyworld::serving
