// One meeting of a group's ranks. Every rank runs the same steps, and starts again if one fails.
#include <array>

#include "replica/group.hpp"

namespace manyworld::serving {
namespace {

/// How often a waiting rank looks at what no operation reports.
constexpr Duration look_interval = std::chrono::milliseconds(50);

/// The words of the ranks' Union, after the identity and its complement.
enum Word : std::uint8_t {
  meeting_number = 2,
  with_states,
  without_states,
  met_before,
  word_count = 9
};

constexpr std::uint64_t word_of(bool flag) noexcept { return flag ? 1 : 0; }

}  // namespace

Group::Meeting Group::meet(Roster roster, bool has_states, std::uint64_t identity) {
  Work<void> regrouping = world_.regroup();
  // A rank that joins meanwhile may have an `end` to say.
  while (!await(regrouping, roster, Clock::now() + look_interval, true)) listen_for_ends();
  if (const Result<void> regrouped = regrouping.wait(); !regrouped) {
    const Error& error = regrouped.error();
    const bool has_closed = error.code == Errc::closed || world_.status().closed;
    const Lock lock(mutex_);
    if (has_closed && !outcome_) {
      outcome_ = Error{error.code, error.world, error.rank,
                       "the world of the replica's group has closed: " + error.cause};
    }
    return error.code == Errc::cancelled ? Meeting::failed : Meeting::refused;
  }
  listen_for_ends();
  for (int rank = 0; !has_states && rank < world_.size(); ++rank) {
    roster.peers.push_back(rank != world_.rank() ? world_.peer(rank) : Peer());
  }

  const std::array<std::uint64_t, word_count> own{identity,
                                                  ~identity,
                                                  leads() ? random_id() : 0,
                                                  word_of(has_states),
                                                  word_of(!has_states),
                                                  word_of(has_met_)};
  Union all(world_, own);
  await(all.work, roster);
  if (!all.work.wait()) return Meeting::failed;
  if (all[with_states] != 0 && all[without_states] != 0) {
    if (has_states) lose("a rank has started again");
    return Meeting::failed;
  }
  if (!all.is_unanimous()) {
    const std::string refusal =
        "the ranks of the replica's group differ in model, version or stage, or only some of them "
        "run batches";
    Lock lock(mutex_);
    const bool is_news = std::exchange(refusal_, refusal).empty();
    lock.unlock();
    if (is_news) hooks_.warn(refusal);
    return Meeting::refused;
  }

  // Before the first meeting, unread messages are the program's own.
  if (!reach_replacements(roster) ||
      !clear_messages(roster, all[meeting_number], all[met_before] != 0) ||
      (!has_states && !adopt(roster))) {
    interrupt();
    return Meeting::failed;
  }
  has_met_ = true;
  Work<void> barrier = world_.barrier();
  await(barrier, roster);
  const Result<void> passed = barrier.wait();
  // The others may have passed it.
  if (!passed && holds(roster)) lose(passed.error().cause);
  return passed ? Meeting::succeeded : Meeting::failed;
}

bool Group::reach_replacements(const Roster& roster) {
  reached_.resize(roster.peers.size());
  for (std::size_t rank = 0; rank < roster.peers.size(); ++rank) {
    // The first send by rank may fail with an earlier loss, which the handler would get otherwise.
    for (int tries = 0; reached_[rank] != roster.peers[rank]; ++tries) {
      if (tries == 2) return false;
      Work<void> sent = world_.send({}, static_cast<int>(rank), {.tag = tag_of(GroupTag::marker)});
      await(sent, roster);
      if (sent.wait()) reached_[rank] = roster.peers[rank];
    }
  }
  return true;
}

bool Group::clear_messages(const Roster& roster, std::uint64_t meeting, bool all_tags) {
  constexpr Tag marker_tag = tag_of(GroupTag::marker);
  const std::string marker = std::to_string(meeting);
  for (const Peer& peer : roster.peers) {
    if (peer.connected()) peer.send({}, {.tag = marker_tag, .metadata = marker}).detach();
  }
  for (const Peer& peer : roster.peers) {
    if (!peer) continue;
    for (bool found = false; !found;) {
      Work<Message> next = peer.recv({.tag = all_tags ? any_tag : marker_tag});
      while (!await(next, roster, Clock::now() + look_interval)) {
        if (!world_.status().collectives_reason.empty()) next.cancel();
      }
      const Result<Message> message = next.wait();
      if (!message) return false;
      found = message->tag == marker_tag && message->metadata == marker;
    }
    if (all_tags) continue;
    peer.discard(tag_of(GroupTag::turn));
    peer.discard(tag_of(GroupTag::out));
  }
  return true;
}

}  // namespace manyworld::serving
