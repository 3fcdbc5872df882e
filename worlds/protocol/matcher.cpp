// Pure core: pairs a session's arrivals with its receives, and keeps the sender's credit.
#include "protocol/matcher.hpp"

#include <algorithm>

namespace manyworld::detail {

bool Matcher::arrive(Arrival& arrival, std::uint64_t want) {
  if (want == 0 ? credit_ <= 0 : ++wants_used_ > wants_made_) return false;
  if (want != 0) {
    // An earlier receive may take this message, so the want's owner must be free to ask again.
    if (Receive* owner = waiting_.find([&](const Receive& r) { return r.want == want; })) {
      owner->want = 0;
      ++unannounced_;
    }
  }
  credit_ -= static_cast<std::int64_t>(arrival.cost);
  arrival.sequence = ++sequence_;
  queued_.push_back(arrival);
  queued_cost_ += arrival.cost;
  return true;
}

void Matcher::put_back(Arrival& arrival) {
  arrival.receive = nullptr;
  queued_.insert_before(
      queued_.find([&](const Arrival& other) { return other.sequence > arrival.sequence; }),
      arrival);
  queued_cost_ += arrival.cost;
}

void Matcher::remove_queued(Arrival& arrival) noexcept {
  queued_.remove(arrival);
  queued_cost_ -= arrival.cost;
}

void Matcher::wait(Receive& receive) noexcept {
  waiting_.push_back(receive);
  ++unannounced_;
}

void Matcher::stop_waiting(Receive& receive) {
  waiting_.remove(receive);
  if (receive.want == 0) {
    --unannounced_;
  } else {
    stale_wants_.push_back(receive.want);
  }
}

Receive* Matcher::first_waiting_for(Tag tag) const {
  return waiting_.find([&](const Receive& receive) { return takes(receive.tag, tag); });
}

Arrival* Matcher::first_queued_for(const std::optional<Tag>& filter) const {
  return queued_.find([&](const Arrival& arrival) { return takes(filter, arrival.tag); });
}

void Matcher::match(Arrival& arrival, Receive& receive) noexcept {
  remove_queued(arrival);
  arrival.receive = &receive;
  receive.matched = true;
  // In header order, which a message that was put back has to find.
  Arrival* after = nullptr;
  for (Arrival* other = matched_.last(); other != nullptr && other->sequence > arrival.sequence;
       other = other->previous) {
    after = other;
  }
  matched_.insert_before(after, arrival);
}

bool Matcher::in_turn(const Arrival& arrival) const noexcept {
  for (const Arrival* other = matched_.first();
       other != nullptr && other->sequence < arrival.sequence; other = other->next) {
    if (other->tag == arrival.tag) return false;
  }
  return true;
}

Arrival* Matcher::successor(const Arrival& matched) noexcept {
  Arrival* other = matched.next;
  while (other != nullptr && other->tag != matched.tag) other = other->next;
  return other;
}

void Matcher::cut(List<Arrival>& lost) {
  const auto note_gap = [&](const Arrival& arrival) {
    if (arrival.whole) return;
    std::uint64_t& gap = first_gap_.try_emplace(arrival.tag, arrival.sequence).first->second;
    gap = std::min(gap, arrival.sequence);
  };
  matched_.for_each(note_gap);
  queued_.for_each(note_gap);

  const auto take_if_lost = [&](Arrival& arrival) {
    if (!is_cut_off(arrival.tag, arrival.sequence)) return;
    if (arrival.receive != nullptr) {
      finish(arrival);
    } else {
      remove_queued(arrival);
    }
    lost.push_back(arrival);
  };
  matched_.for_each(take_if_lost);
  queued_.for_each(take_if_lost);
}

bool Matcher::is_cut_off(Tag tag, std::uint64_t sequence) const {
  const auto gap = first_gap_.find(tag);
  return gap != first_gap_.end() && sequence >= gap->second;
}

void Matcher::plan(std::size_t leftovers, std::vector<FlowAction>& actions) {
  using Kind = FlowAction::Kind;
  for (const std::uint64_t want : stale_wants_) actions.push_back({Kind::unwant, want});
  stale_wants_.clear();

  if (owed(leftovers) >= least_grant_) {
    const std::int64_t granted = std::min<std::int64_t>(owed(leftovers), UINT32_MAX);
    actions.push_back({Kind::credit, static_cast<std::uint64_t>(granted)});
    credit_ += granted;
  }
  if (credit_ > 0 || unannounced_ == 0) return;
  waiting_.for_each([&](Receive& receive) {
    if (receive.want != 0) return;
    receive.want = ++wants_made_;
    actions.push_back({Kind::want, receive.want, receive.tag});
  });
  unannounced_ = 0;
}

}  // namespace manyworld::detail
