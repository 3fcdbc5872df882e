// Ballot: the votes by which the ranks of a group agree to call NCCL now.
#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <vector>

namespace manyworld::detail {

struct Vote {
  /// Its GPU's gate lets it make the call.
  bool ready = false;
  /// The same for the call's other form, which needs its pieces to lie end to end.
  bool ready_end_to_end = false;
  /// Its GPU is paused.
  bool paused = false;
};

/// A rank votes again only once it has all votes, so it is at most one ballot ahead of another.
class Ballot {
 public:
  explicit Ballot(int size) : votes_(static_cast<std::size_t>(size)) {}

  /// False if that rank is too far ahead.
  bool add(int rank, Vote vote) {
    std::deque<Vote>& votes = votes_[static_cast<std::size_t>(rank)];
    if (votes.size() == 2) return false;
    votes.push_back(vote);
    return true;
  }

  /// Once all have voted: what all are ready for, and whether any is paused.
  std::optional<Vote> take_result() {
    if (std::ranges::any_of(votes_, [](const auto& votes) { return votes.empty(); })) return {};
    Vote all{.ready = true, .ready_end_to_end = true};
    for (std::deque<Vote>& votes : votes_) {
      const Vote vote = votes.front();
      votes.pop_front();
      all = {all.ready && vote.ready, all.ready_end_to_end && vote.ready_end_to_end,
             all.paused || vote.paused};
    }
    return all;
  }

 private:
  std::vector<std::deque<Vote>> votes_;
};

}  // namespace manyworld::detail
