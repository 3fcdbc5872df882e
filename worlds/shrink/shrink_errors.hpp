// Checks the options of a shrink, and words its errors, in the ranks of the world that was called.
#pragma once

#include "worlds/runtime/context.hpp"
#include "worlds/shrink/agreement.hpp"

namespace manyworld::detail {

class ShrinkErrors {
 public:
  /// `original_ranks` has each rank's number in the original world. Both must outlive this.
  ShrinkErrors(const Context& context, const std::vector<int>& original_ranks, int original_size)
      : context_(context), original_ranks_(original_ranks), original_size_(original_size) {}

  [[nodiscard]] Result<ShrinkTerms> check(const ShrinkOptions& options) const;

  [[nodiscard]] Error too_few(const Agreement& agreement, const ShrinkTerms& terms) const;
  [[nodiscard]] Error timed_out(const Agreement& agreement, Duration timeout) const;
  [[nodiscard]] Error mismatch(const Agreement& agreement, const ShrinkTerms& terms) const;
  [[nodiscard]] Error left_out(const Agreement& agreement) const;

 private:
  /// This world's numbers for those that are in `ranks`, or with `inside` false, for the others.
  [[nodiscard]] std::vector<int> select(const RankSet& ranks, bool inside = true) const;
  [[nodiscard]] std::string describe(const ShrinkTerms& terms) const;

  const Context& context_;
  const std::vector<int>& original_ranks_;
  const int original_size_;
};

}  // namespace manyworld::detail
