// Prefetcher: spends the manager's budget for one session, on fetching ahead and on its window.
#include "worlds/runtime/prefetcher.hpp"

namespace manyworld::detail {

bool Prefetcher::fetch_ahead(const Backlog& leftovers, bool others_wait) {
  while (const std::optional<Fetchable> offer = core_.next_to_fetch(leftovers)) {
    settle();
    if (others_wait || !claim_.try_to_fetch(offer->bytes)) return offer->next_for_inbox;
    core_.fetch_ahead();
  }
  return false;
}

FetchOutcome Prefetcher::fetch_in_turn(const Backlog& leftovers, bool may_overdraw) {
  using Kind = FetchOutcome::Kind;
  const std::optional<Fetchable> offer = core_.next_to_fetch(leftovers);
  if (!offer || !offer->next_for_inbox) return {Kind::served};
  settle();
  const bool fits = claim_.try_to_fetch(offer->bytes);
  if (!fits && !may_overdraw) return {Kind::refused};
  core_.fetch_ahead();
  return {fits ? Kind::served : Kind::overdrawn, offer->sequence};
}

void Prefetcher::grow_window(const Backlog& leftovers) {
  const std::size_t wish = core_.take_window_wish(leftovers);
  if (wish == 0) return;
  const std::size_t granted = std::min(wish, claim_.grow_window(wish));
  if (granted <= core_.window_extension()) return;
  core_.resize_window(granted);
  // It has had no chance to be used yet.
  next_review_ = {};
}

void Prefetcher::review_window(TimePoint now) {
  settle();
  const std::size_t extension = core_.window_extension();
  if (extension == 0 || now < next_review_) return;
  const bool is_new = std::exchange(next_review_, now + std::chrono::seconds(1)) == TimePoint{};
  const std::uint64_t spent = core_.credit_spent();
  const std::uint64_t used = spent - std::exchange(spent_at_review_, spent);
  if (is_new || !claim_.windows_are_scarce()) return;
  const std::size_t kept = used < extension / 4 ? 0 : claim_.fair_window();
  if (kept < extension) core_.resize_window(kept);
}

}  // namespace manyworld::detail
