// Pure core: which of a session's sends may go next, given the receiver's credit and wants.
#include "protocol/send_queue.hpp"

#include <algorithm>
#include <unordered_set>
#include <utility>

namespace manyworld::detail {

void SendQueue::push(Send& send) {
  send.sequence = ++sequence_;
  queued_.push_back(send);
  held_ += send.held ? 1 : 0;
  reconsider(send.tag);
}

void SendQueue::remove(Send& send) {
  queued_.remove(send);
  unhold(send);
}

void SendQueue::unhold(Send& send) {
  if (!std::exchange(send.held, false)) return;
  --held_;
  reconsider(send.tag);
}

void SendQueue::reconsider(Tag tag) {
  stuck_ = false;
  if (wants_.empty()) return;
  try_first_want(tag);
  try_first_want(any_tag);
}

void SendQueue::try_first_want(const std::optional<Tag>& filter) {
  const auto first = wants_by_tag_.lower_bound({filter, 0});
  if (first != wants_by_tag_.end() && first->first == filter) wants_to_try_.insert(first->second);
}

Send* SendQueue::first_ready(const std::optional<Tag>& filter) const {
  if (filter) {
    Send* first = queued_.first_of(*filter);
    return first != nullptr && !first->held ? first : nullptr;
  }
  if (held_ == 0) return queued().first();
  std::unordered_set<Tag> held_tags;
  return queued().find([&](const Send& send) {
    if (send.held) held_tags.insert(send.tag);
    return !held_tags.contains(send.tag);
  });
}

SendQueue::Turn SendQueue::next() {
  if (queued().empty() || stuck_) return {};
  const Turn turn = blocked() ? next_wanted() : Turn{first_ready(any_tag), 0};
  stuck_ = turn.send == nullptr && !blocked();
  if (turn.send != nullptr) {
    queued_.remove(*turn.send);
    charge(turn.send->cost);
  }
  return turn;
}

SendQueue::Turn SendQueue::next_wanted() {
  while (!wants_to_try_.empty()) {
    const std::uint64_t id = wants_to_try_.extract(wants_to_try_.begin()).value();
    if (Send* send = first_ready(wants_.at(id))) {
      unwant(id);
      return {send, id};
    }
  }
  return {};
}

std::size_t SendQueue::give_up_above(std::size_t kept) noexcept {
  const std::size_t surplus = spare_above(kept);
  charge(surplus);
  return surplus;
}

void SendQueue::want(std::uint64_t id, std::optional<Tag> tag) {
  if (!wants_.emplace(id, tag).second) return;
  wants_by_tag_.emplace(tag, id);
  try_first_want(tag);
}

void SendQueue::unwant(std::uint64_t id) {
  const auto want = wants_.extract(id);
  if (want.empty()) return;
  wants_by_tag_.erase({want.mapped(), id});
  wants_to_try_.erase(id);
  try_first_want(want.mapped());
}

}  // namespace manyworld::detail
