// Finds the first real cause among the ranks' failures.
#include "replica/verdict.hpp"

#include <algorithm>

namespace manyworld::serving {
namespace {

std::string rank_name(std::size_t rank) { return "rank " + std::to_string(rank); }

std::string what_it_did(Progress::Kind kind) {
  switch (kind) {
    case Progress::Kind::answer:
      return " returned an answer";
    case Progress::Kind::generator:
      return " returned a generator";
    case Progress::Kind::output:
      return " yielded an output";
    default:
      return " ended its generator";
  }
}

/// The lowest rank that has a result for `item` and for which `matches` holds.
template <class F>
std::optional<std::size_t> first_rank(std::span<const RankReport> reports, std::size_t item,
                                      const F& matches) {
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    const RankReport& report = reports[rank];
    if (item < report.kinds.size() && matches(report, report.kinds[item])) return rank;
  }
  return {};
}

std::optional<Progress> own_failure(std::span<const RankReport> reports, std::size_t item) {
  for (const Progress::Kind wanted :
       {Progress::Kind::unhealthy, Progress::Kind::failed, Progress::Kind::batch_failed}) {
    const auto rank = first_rank(reports, item, [&](const RankReport& report, Progress::Kind kind) {
      return kind == wanted && (report.failed_first || report.out_of_step.empty());
    });
    if (rank)
      return Progress::failure(wanted, rank_name(*rank) + ": " + reports[*rank].causes[item]);
  }
  return {};
}

/// Empty if all ranks have made the same collectives, and have the same kind of result.
std::string disagreement(std::span<const RankReport> reports, std::size_t item) {
  const auto done = first_rank(
      reports, item, [](const RankReport&, Progress::Kind kind) { return !is_failure(kind); });
  const auto failed = first_rank(
      reports, item, [](const RankReport&, Progress::Kind kind) { return is_failure(kind); });
  const std::string failure =
      failed ? rank_name(*failed) + ": " + reports[*failed].causes[item] : "";
  if (!done) return failed ? failure : "the ranks wait for each other's messages";

  const Progress::Kind its_kind = reports[*done].kinds[item];
  const std::string begin = "the ranks disagree: " + rank_name(*done) + what_it_did(its_kind);
  if (failed) return begin + ", but not " + failure;
  if (const auto other = first_rank(reports, item, [&](const RankReport&, Progress::Kind kind) {
        return kind != its_kind;
      })) {
    return begin + ", but " + rank_name(*other) + what_it_did(reports[*other].kinds[item]);
  }
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    if (reports[rank].stuck) return begin + ", but " + rank_name(rank) + " waits for a message";
    if (!reports[rank].out_of_step.empty()) {
      return rank_name(rank) + ": " + reports[rank].out_of_step;
    }
  }
  return {};
}

}  // namespace

void apply_verdict(std::span<const RankReport> reports, std::vector<Progress>& results) {
  // Which request of a batch put the ranks out of step shows when each runs alone.
  const Progress::Kind shared =
      results.size() > 1 ? Progress::Kind::batch_failed : Progress::Kind::failed;
  for (std::size_t item = 0; item < results.size(); ++item) {
    if (std::optional<Progress> failure = own_failure(reports, item)) {
      results[item] = std::move(*failure);
    } else if (std::string cause = disagreement(reports, item); !cause.empty()) {
      results[item] = Progress::failure(shared, std::move(cause));
    }
  }
}

}  // namespace manyworld::serving
