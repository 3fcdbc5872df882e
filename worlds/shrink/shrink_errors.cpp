// Checks the options of a shrink, and words its errors.
#include "worlds/shrink/shrink_errors.hpp"

namespace manyworld::detail {
namespace {

/// "rank 2" or "ranks 1, 2".
std::string name_ranks(const std::vector<int>& ranks) {
  constexpr std::size_t max_named = 32;
  if (ranks.empty()) return "no rank";
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0; i < std::min(ranks.size(), max_named); ++i) {
    text += cat(i == 0 ? "" : ", ", ranks[i]);
  }
  return ranks.size() > max_named ? cat(text, " and ", ranks.size() - max_named, " more") : text;
}

int first_of(const std::vector<int>& ranks) { return ranks.empty() ? -1 : ranks.front(); }

}  // namespace

std::vector<int> ShrinkErrors::select(const RankSet& ranks, bool inside) const {
  std::vector<int> selected;
  for (std::size_t rank = 0; rank < original_ranks_.size(); ++rank) {
    if (ranks.has(original_ranks_[rank]) == inside) selected.push_back(static_cast<int>(rank));
  }
  return selected;
}

Result<ShrinkTerms> ShrinkErrors::check(const ShrinkOptions& options) const {
  const WorldOptions& world = context_.settings.options;
  const auto refuse = [&](Errc code, int rank, const auto&... parts) {
    return context_.error(code, rank, "cannot shrink: ", parts...);
  };
  ShrinkTerms terms{RankSet(original_size_), options.min_size.value_or(original_size_ / 2 + 1)};
  if (options.min_size && (terms.min_size < 1 || terms.min_size > world.size)) {
    return refuse(Errc::invalid_argument, -1, "min_size must be from 1 to ", world.size, ", not ",
                  terms.min_size);
  }
  for (const int rank : options.exclude) {
    if (rank < 0 || rank >= world.size) {
      return refuse(Errc::invalid_argument, rank, "exclude has rank ", rank,
                    ", but this world has ranks 0 to ", world.size - 1);
    }
    if (rank == world.rank) {
      return refuse(Errc::invalid_argument, rank, "exclude has rank ", rank,
                    ", which is this member itself; an excluded rank does not call shrink()");
    }
    const int original = original_ranks_[static_cast<std::size_t>(rank)];
    if (terms.excluded.has(original)) {
      return refuse(Errc::invalid_argument, rank, "exclude has rank ", rank, " twice");
    }
    terms.excluded.add(original);
  }
  if (const std::vector<int> kept = select(terms.excluded, false);
      std::ssize(kept) < terms.min_size) {
    return refuse(Errc::too_few_survivors, -1, "it needs ", terms.min_size, " ranks, and only ",
                  name_ranks(kept), " could go on; lower min_size");
  }
  return terms;
}

Error ShrinkErrors::too_few(const Agreement& agreement, const ShrinkTerms& terms) const {
  if (!agreement.latest()) {
    return context_.error(Errc::too_few_survivors, -1,
                          "cannot shrink: this member has not yet met every rank of the world");
  }
  const RankSet survivors = agreement.survivors();
  const std::vector<int> missing = select(survivors, false);
  return context_.error(
      Errc::too_few_survivors, first_of(missing), "cannot shrink: it needs ", terms.min_size,
      " ranks that reach each other, and this member reaches ", name_ranks(select(survivors)),
      "; lost, restarted or left out: ", name_ranks(missing), "; call regroup() or lower min_size");
}

Error ShrinkErrors::timed_out(const Agreement& agreement, Duration timeout) const {
  const std::vector<int> awaited = select(agreement.awaited());
  const std::string_view what = !agreement.all_have_called() ? " to call shrink()"
                                : agreement.candidate()      ? " to connect in the new world"
                                                             : " to agree on the survivors";
  return context_.error(Errc::timeout, first_of(awaited), "the shrink timed out after ", timeout,
                        ", waiting for ", name_ranks(awaited), what);
}

std::string ShrinkErrors::describe(const ShrinkTerms& terms) const {
  return cat("excludes ", name_ranks(select(terms.excluded)), " with min_size ", terms.min_size);
}

Error ShrinkErrors::mismatch(const Agreement& agreement, const ShrinkTerms& terms) const {
  RankSet dissenter(original_size_);
  dissenter.add(agreement.dissenter());
  const int other = first_of(select(dissenter));
  const ShrinkTerms& theirs = agreement.dissenting_terms();
  const std::string how =
      theirs == terms ? cat("and so does rank ", other, ", which found a rank that does not")
                      : cat("but rank ", other, " ", describe(theirs));
  return context_.error(Errc::mismatch, other, "the ranks differ in their shrink: rank ",
                        context_.settings.options.rank, " ", describe(terms), ", ", how);
}

Error ShrinkErrors::left_out(const Agreement& agreement) const {
  const Lineup& latest = *agreement.latest();
  const std::string how = latest.shrunk
                              ? cat("the world has shrunk to ", name_ranks(select(latest.ranks)))
                              : "it has restarted since the world was last whole";
  return context_.error(Errc::left_out, -1, "this member is left out: ", how,
                        "; call regroup() on the original world, and wait for the others");
}

}  // namespace manyworld::detail
