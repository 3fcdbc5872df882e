// Places: who gets a session while descriptors are scarce.
#include "worlds/membership/places.hpp"

namespace manyworld::detail {

void Places::keep(const Holder& holder) {
  release(holder);
  kept_.emplace(holder, std::nullopt);
}

void Places::keep_briefly(const Holder& holder, TimePoint now) {
  release(holder);
  kept_.emplace(holder, expiries_.emplace(expiries_.end(), now + grace, holder));
  if (expiries_.size() > descriptor_limit() / 2) release(Holder(expiries_.front().second));
  expire(now);
}

void Places::release(const Holder& holder) {
  const auto place = kept_.extract(holder);
  if (!place) return;
  if (const auto& expiry = place.mapped()) expiries_.erase(*expiry);
}

void Places::expire(TimePoint now) {
  for (; !expiries_.empty() && expiries_.front().first <= now; expiries_.pop_front()) {
    kept_.erase(expiries_.front().second);
  }
}

bool Places::is_kept(const Holder& holder, TimePoint now) {
  expire(now);
  return kept_.contains(holder);
}

bool Places::has_room_for_newcomer(std::size_t wanted, TimePoint now) {
  expire(now);
  return budget_.has_room(kept_.size() + wanted);
}

std::shared_ptr<void> Places::permit_redial() const {
  if (budget_.has_room(descriptors_per_handshake)) return std::make_shared<int>();
  const auto in_margin = static_cast<std::size_t>(margin_permits_.use_count() - 1);
  return in_margin < DescriptorBudget::handshakes_in_margin() ? margin_permits_ : nullptr;
}

}  // namespace manyworld::detail
