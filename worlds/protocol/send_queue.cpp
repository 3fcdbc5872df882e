// Pure core: which of a session's sends may go next, given the receiver's credit and wants.
#include "protocol/send_queue.hpp"

#include <unordered_set>
#include <utility>

namespace manyworld::detail {

void SendQueue::push(Send& send) {
  queued_.push_back(send);
  held_ += send.held ? 1 : 0;
  reconsider(send.tag);
}

void SendQueue::remove(Send& send) noexcept {
  unhold(send);
  queued_.remove(send);
}

void SendQueue::unhold(Send& send) noexcept {
  if (!std::exchange(send.held, false)) return;
  --held_;
  reconsider(send.tag);
}

void SendQueue::reconsider(Tag tag) noexcept {
  stuck_ = false;
  for (Want& want : wants_) want.dry = want.dry && !takes(want.tag, tag);
}

Send* SendQueue::first_ready(const std::optional<Tag>& filter) const {
  if (held_ == 0) return queued_.find([&](const Send& send) { return takes(filter, send.tag); });
  std::unordered_set<Tag> held_tags;
  return queued_.find([&](const Send& send) {
    if (send.held) held_tags.insert(send.tag);
    return takes(filter, send.tag) && !held_tags.contains(send.tag);
  });
}

SendQueue::Turn SendQueue::next() {
  if (queued_.empty() || stuck_) return {};
  const Turn turn = blocked() ? next_wanted() : Turn{first_ready(any_tag), 0};
  stuck_ = turn.send == nullptr && !blocked();
  if (turn.send != nullptr) {
    queued_.remove(*turn.send);
    charge(turn.send->cost);
  }
  return turn;
}

SendQueue::Turn SendQueue::next_wanted() {
  for (auto want = wants_.begin(); want != wants_.end(); ++want) {
    if (want->dry) continue;
    Send* send = first_ready(want->tag);
    if (send != nullptr) {
      const Turn turn{send, want->id};
      wants_.erase(want);
      return turn;
    }
    want->dry = true;
  }
  return {};
}

void SendQueue::unwant(std::uint64_t id) {
  std::erase_if(wants_, [&](const Want& want) { return want.id == id; });
}

}  // namespace manyworld::detail
