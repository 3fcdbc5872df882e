// Pure core: pairs a session's arrivals with its receives, and keeps the sender's credit.
#include "protocol/matcher.hpp"

#include <algorithm>

namespace manyworld::detail {

bool Matcher::arrive(Arrival& arrival, std::uint64_t want) {
  if (want == 0 ? credit_ <= 0 : ++wants_used_ > wants_made_) return false;
  if (want != 0) {
    // An earlier receive may take this message, so the want's owner must be free to ask again.
    if (const auto owner = want_owners_.extract(want)) {
      owner.mapped()->want = 0;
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
  queued_.insert(arrival);
  queued_cost_ += arrival.cost;
}

void Matcher::remove_queued(Arrival& arrival) noexcept {
  queued_.remove(arrival);
  queued_cost_ -= arrival.cost;
}

void Matcher::wait(Receive& receive) {
  receive.sequence = ++receives_;
  waiting_.push_back(receive);
  ++unannounced_;
}

void Matcher::stop_waiting(Receive& receive) {
  waiting_.remove(receive);
  if (receive.want == 0) {
    --unannounced_;
  } else {
    want_owners_.erase(receive.want);
    stale_wants_.push_back(receive.want);
  }
}

Receive* Matcher::first_waiting_for(Tag tag) const {
  Receive* oldest = waiting().first();
  if (oldest == nullptr || takes(oldest->tag, tag)) return oldest;
  Receive* exact = waiting_.first_of(tag);
  Receive* any = waiting_.first_of(any_tag);
  return any == nullptr || (exact != nullptr && exact->sequence < any->sequence) ? exact : any;
}

Arrival* Matcher::first_queued_for(const std::optional<Tag>& filter) const {
  return filter ? queued_.first_of(*filter) : queued().first();
}

void Matcher::match(Arrival& arrival, Receive& receive) {
  remove_queued(arrival);
  arrival.receive = &receive;
  receive.matched = true;
  receive.sequence = arrival.sequence;
  matched_.insert(arrival);
}

void Matcher::swap_receives(Arrival& one, Arrival& other) noexcept {
  std::swap(one.receive, other.receive);
  std::swap(one.receive->sequence, other.receive->sequence);
}

Arrival* Matcher::find(std::uint64_t sequence) const {
  Arrival* found = matched_.find(sequence);
  return found != nullptr ? found : queued_.find(sequence);
}

Arrival* Matcher::matched_with(const Receive& receive) const {
  Arrival* found = matched_.find(receive.sequence);
  return found != nullptr && found->receive == &receive ? found : nullptr;
}

bool Matcher::in_turn(const Arrival& arrival) const {
  const Arrival* first = matched_.first_of(arrival.tag);
  return first == nullptr || first->sequence >= arrival.sequence;
}

void Matcher::cut(List<Arrival>& lost) {
  const auto note_gap = [&](const Arrival& arrival) {
    if (arrival.whole) return;
    std::uint64_t& gap = first_gap_.try_emplace(arrival.tag, arrival.sequence).first->second;
    gap = std::min(gap, arrival.sequence);
  };
  matched().for_each(note_gap);
  queued().for_each(note_gap);

  const auto take_if_lost = [&](Arrival& arrival) {
    if (!is_cut_off(arrival.tag, arrival.sequence)) return;
    if (arrival.receive != nullptr) {
      finish(arrival);
    } else {
      remove_queued(arrival);
    }
    lost.push_back(arrival);
  };
  matched().for_each(take_if_lost);
  queued().for_each(take_if_lost);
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
    granted_ += granted;
  }
  if (credit_ > 0 || unannounced_ == 0) return;
  // They are the newest as a rule, so the search for the oldest of them starts at the end.
  Receive* receive = waiting().last();
  while (receive->want != 0 || --unannounced_ != 0) receive = receive->previous;
  for (; receive != nullptr; receive = receive->next) {
    if (receive->want != 0) continue;
    receive->want = ++wants_made_;
    want_owners_.emplace(receive->want, receive);
    actions.push_back({Kind::want, receive->want, receive->tag});
  }
}

void Matcher::resize_window(std::size_t base, std::size_t extension) noexcept {
  window_ = static_cast<std::int64_t>(base + extension);
  // Credit that is saved up is missing from the extension, which alone lets large messages go.
  const std::size_t saved_up = std::max<std::size_t>((extension != 0 ? extension : base) / 4, 2);
  if (least_grant_ != 1) least_grant_ = static_cast<std::int64_t>(saved_up);
}

bool Matcher::take_back(std::uint64_t bytes) noexcept {
  if (bytes > static_cast<std::uint64_t>(std::max<std::int64_t>(credit_, 0))) return false;
  credit_ -= static_cast<std::int64_t>(bytes);
  granted_ -= static_cast<std::int64_t>(bytes);
  return true;
}

}  // namespace manyworld::detail
