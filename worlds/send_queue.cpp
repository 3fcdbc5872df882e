// Pure core: which of a session's sends may go next, given the receiver's credit and wants.
#include "worlds/send_queue.hpp"

namespace manyworld::detail {

void SendQueue::push(Send& send) {
  queued_.push_back(send);
  for (Want& want : wants_) want.dry = want.dry && !takes(want.tag, send.tag);
}

SendQueue::Turn SendQueue::next() {
  if (queued_.empty()) return {};
  const Turn turn = blocked() ? next_wanted() : Turn{queued_.first(), 0};
  if (turn.send != nullptr) {
    queued_.remove(*turn.send);
    credit_ -= static_cast<std::int64_t>(turn.send->cost);
  }
  return turn;
}

SendQueue::Turn SendQueue::next_wanted() {
  for (auto want = wants_.begin(); want != wants_.end(); ++want) {
    if (want->dry) continue;
    Send* send = queued_.find([&](const Send& queued) { return takes(want->tag, queued.tag); });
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
