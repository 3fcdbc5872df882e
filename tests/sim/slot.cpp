// A simulated slot: one other rank across all its sessions, as in worlds/runtime/slot.cpp.
#include "slot.hpp"

#include "scene.hpp"

namespace manyworld::detail::sim {

Slot::Slot(Node& node, int rank) : reachable_{&node.scene().sessions.emplace_back(node, rank)} {}

Session& Slot::target(const Request* request) {
  const auto found = std::find_if(reachable_.begin(), reachable_.end() - 1, [&](Session* old) {
    return !old->reported ||
           (request != nullptr && old->matcher().first_queued_for(request->tag) != nullptr);
  });
  reachable_.erase(reachable_.begin(), found);
  return *reachable_.front();
}

void Slot::post(Letter& letter) {
  target(nullptr).post(letter);
  settle();
}

void Slot::post(Request& request) {
  target(&request).post(request);
  settle();
}

void Slot::discard(Tag tag) {
  for (Session* session : reachable_) session->discard(tag);
  settle();
}

void Slot::serve_inbox() {
  for (Session* session : reachable_) {
    if (session->matcher().queued().empty()) continue;
    session->serve_inbox();
    return settle();
  }
}

void Slot::settle() {
  Session* session = live();
  if (session == nullptr) return;
  std::size_t leftovers = 0;
  for (const Session* old : reachable_)
    leftovers += old == session ? 0 : old->matcher().queued_cost();
  session->settle(leftovers);
  session->load();
}

Session& Slot::attach(Socket& socket) {
  if (Session* old = live()) old->end(Session::End::superseded);
  if (const Session& last = latest(); last.ending()) {
    reachable_.push_back(&last.node().scene().sessions.emplace_back(last.node(), last.rank()));
  }
  latest().attach(socket);
  settle();
  return latest();
}

}  // namespace manyworld::detail::sim
