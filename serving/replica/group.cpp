// A group's phases, and the notes by which a rank says that it is out, drains or stops.
#include "replica/group.hpp"

#include <algorithm>

#include "fields.hpp"
#include "manyworld/detail/wake_up.hpp"
#include "trailer.hpp"

namespace manyworld::serving {
namespace {

constexpr Duration tick_interval = std::chrono::milliseconds(100);

void tell_rank(const Peer& to, GroupTag tag, const std::string& note = {}) {
  if (to.connected()) to.send({}, {.tag = tag_of(tag), .metadata = note}).detach();
}

std::string out_note(const std::string& reason, bool evicted) {
  FieldWriter writer;
  writer(evicted, reason.substr(0, max_cause_bytes));
  return std::move(writer.bytes);
}

}  // namespace

std::uint64_t digest_of(std::string_view bytes) noexcept {
  // FNV-1a.
  std::uint64_t digest = 0xcbf29ce484222325U;
  for (const char byte : bytes)
    digest = (digest ^ static_cast<std::uint8_t>(byte)) * 0x100000001b3U;
  return digest;
}

Group::Waiter::Waiter(Group& group, std::uint64_t generation, bool stops,
                      std::function<void()> on_cancel)
    : heeds_stop(stops), cancel(std::move(on_cancel)), group_(group) {
  const Lock lock(group_.mutex_);
  group_.waiters_.push_back(this);
  if (generation != group_.roster_.generation || (heeds_stop && group_.outcome_)) cancel();
}

Group::Waiter::~Waiter() {
  const Lock lock(group_.mutex_);
  group_.waiters_.remove(this);
}

void Group::start() {
  ends_.resize(static_cast<std::size_t>(world_.size()));
  // These were meant for an earlier Replica on this world.
  for (int rank = 0; rank < world_.size(); ++rank) {
    if (rank != world_.rank()) world_.peer(rank).discard(tag_of(GroupTag::end));
  }
  worker_.post([self = shared_from_this()] { self->work(); });
}

void Group::work() {
  Lock lock(mutex_);
  while (!closed_) {
    meeting_ = !outcome_ && (phase_ == Phase::forming || phase_ == Phase::mending);
    const bool meets = meeting_;
    const bool has_states = phase_ == Phase::mending;
    const std::uint64_t generation = roster_.generation;
    const std::uint64_t identity = identity_;
    Meeting result = Meeting::refused;
    try {
      const Roster roster = meets ? roster_ : Roster();
      lock.unlock();
      listen_for_ends();
      if (meets) {
        result = meet(roster, has_states, identity);
      } else {
        hooks_.on_tick();
      }
    } catch (const std::bad_alloc&) {
      if (lock) lock.unlock();
      lose("no memory");
    }
    lock.lock();
    meeting_ = false;
    if (result == Meeting::succeeded && generation == roster_.generation) {
      phase_ = Phase::whole;
      refusal_.clear();
    }
    const Phase seen = phase_;
    const bool unchanged = generation == roster_.generation;
    if (meets) {
      lock.unlock();
      hooks_.on_change();
      lock.lock();
    }
    const bool is_due = seen == Phase::forming || seen == Phase::mending;
    if (outcome_ || !is_due || (meets && unchanged && result == Meeting::refused)) {
      changed_.wait_for(lock, tick_interval, [&] { return closed_ || phase_ != seen; });
    }
  }
}

Group::Phase Group::phase() {
  const Lock lock(mutex_);
  return phase_;
}

std::optional<Result<void>> Group::outcome() {
  const Lock lock(mutex_);
  // The program may use the world as soon as `run` has returned.
  return meeting_ ? std::nullopt : outcome_;
}

std::string Group::obstacle() {
  {
    const Lock lock(mutex_);
    if (phase_ == Phase::whole || phase_ == Phase::mending) return {};
    if (identity_ == 0) return "the replica is not running";
    if (!refusal_.empty()) return refusal_;
  }
  const WorldStatus status = world_.status();
  return "the replica's group is not whole: " +
         (status.ready ? "a rank is not running it yet" : status.reason);
}

void Group::form(std::string_view identity) {
  const Lock lock(mutex_);
  identity_ = digest_of(identity) | 1U;
  phase_ = Phase::forming;
  changed_.notify_all();
}

void Group::mend() {
  const Lock lock(mutex_);
  if (phase_ == Phase::whole) phase_ = Phase::mending;
  changed_.notify_all();
}

void Group::lose(const std::string& reason, bool quietly) { break_up(reason, false, quietly); }
void Group::evict(const Error& error) { break_up(error.cause, true, false); }

void Group::break_up(const std::string& reason, bool evicted, bool quietly) {
  {
    const Lock lock(mutex_);
    if (closed_ || phase_ == Phase::lost) return;
    // Under the lock, or it could hit the next meeting.
    drop_roster(out_note(reason, evicted));
    interrupt();
    if (outcome_) return;
  }
  if (!quietly) hooks_.on_change();
  hooks_.warn("the replica is out until its group is whole again: " + reason);
}

void Group::drop_roster(const std::string& note) {
  phase_ = Phase::lost;
  ++roster_.generation;
  for (const Waiter* waiter : waiters_) waiter->cancel();
  for (const Listener& each : std::exchange(outs_, {})) each.note.cancel();
  changed_.notify_all();
  for (const Peer& peer : std::exchange(roster_.peers, {})) {
    if (!note.empty()) tell_rank(peer, GroupTag::out, note);
  }
}

bool Group::holds(const Roster& roster) {
  const auto ended = std::ranges::find_if(
      roster.peers, [](const Peer& peer) { return peer && !peer.connected(); });
  {
    const Lock lock(mutex_);
    if (roster.generation != roster_.generation) return false;
  }
  if (ended != roster.peers.end()) lose("rank " + std::to_string(ended->rank()) + " was lost");
  return ended == roster.peers.end();
}

void Group::interrupt() const {
  if (!world_.status().collectives_reason.empty()) return;
  // Withdrawn at once, or this rank's further collectives would wait behind it.
  Work<void> regrouping = world_.regroup();
  regrouping.cancel();
  static_cast<void>(regrouping.wait());
}

void Group::ask_to_drain() const { tell_rank(world_.peer(0), GroupTag::end); }

void Group::close() noexcept {
  try {
    const Lock lock(mutex_);
    if (!std::exchange(closed_, true)) {
      for (const Listener& each : ends_) each.note.cancel();
      for (int rank = 1; leads() && rank < world_.size(); ++rank) {
        tell_rank(world_.peer(rank), GroupTag::end);
      }
      // An orderly end leaves the world's collectives as they are, for the program.
      const bool is_orderly = leads() || outcome_;
      const bool is_awaited = (busy_ || meeting_) && !outcome_;
      drop_roster(is_orderly
                      ? ""
                      : out_note("rank " + std::to_string(world_.rank()) + " has closed", false));
      if (is_awaited) interrupt();
    }
  } catch (const std::bad_alloc&) {
    // The other ranks learn of it when this one leaves the world.
    changed_.notify_all();
  }
  worker_.flush(brief_leave);
}

std::optional<Group::Roster> Group::roster(bool busy) {
  const Lock lock(mutex_);
  if (phase_ != Phase::whole || outcome_) return {};
  busy_ = busy;
  return roster_;
}

void Group::rest() {
  const Lock lock(mutex_);
  busy_ = false;
}

std::vector<int> Group::ranks_awaited_by_program() {
  const Lock lock(mutex_);
  std::vector<int> ranks;
  for (const PeerStatus& peer : world_.status().peers) {
    const auto is_own = [&](const Listener& each) {
      return each.peer.rank() == peer.rank && !each.note.done();
    };
    const auto own = std::ranges::count_if(outs_, is_own) + std::ranges::count_if(ends_, is_own);
    if (peer.pending_sends + peer.pending_receives > static_cast<std::size_t>(own)) {
      ranks.push_back(peer.rank);
    }
  }
  return ranks;
}

// The world is the program's, whose callbacks must not hold a note up. A wake-up alone will not do,
// since the hooks may block.
void Group::on_note(Work<Message>& note, std::function<void(const Result<Message>&)> handle) const {
  detail::wake_on_done(note, [queue = notes_, handle = std::move(handle)](Result<Message> result) {
    queue.post([handle, result = std::move(result)] { handle(result); });
  });
}

void Group::listen_for_ends() {
  const Lock lock(mutex_);
  for (int rank = leads() ? 1 : 0; !closed_ && rank < (leads() ? world_.size() : 1); ++rank) {
    Listener& listener = ends_[static_cast<std::size_t>(rank)];
    const Peer peer = world_.peer(rank);
    if (!peer || peer == listener.peer) continue;
    listener = {peer, peer.recv({.tag = tag_of(GroupTag::end)})};
    on_note(listener.note, [weak = weak_from_this()](const Result<Message>& note) {
      if (const auto self = weak.lock(); self && note) self->on_end();
    });
  }
}

void Group::on_end() {
  if (leads()) return hooks_.on_drain();
  {
    const Lock lock(mutex_);
    if (!outcome_) outcome_.emplace();
    for (const Waiter* waiter : waiters_) {
      if (waiter->heeds_stop) waiter->cancel();
    }
  }
  hooks_.on_change();
}

bool Group::adopt(const Roster& roster) {
  const Lock lock(mutex_);
  if (roster.generation != roster_.generation) return false;
  roster_ = roster;
  for (const Peer& peer : roster.peers) {
    if (!peer) continue;
    outs_.push_back({peer, peer.recv({.tag = tag_of(GroupTag::out)})});
    on_note(outs_.back().note,
            [weak = weak_from_this(), generation = roster.generation](const Result<Message>& note) {
              if (const auto self = weak.lock()) self->on_out(generation, note);
            });
  }
  return true;
}

void Group::on_out(std::uint64_t generation, const Result<Message>& note) {
  if (!holds({.generation = generation})) return;
  bool evicted = false;
  std::string reason = note ? "" : note.error().cause;
  if (note) FieldReader(note->metadata, {})(evicted, reason);
  // The program hears first, since the group may be whole again right after it has broken up.
  if (evicted && !leads()) hooks_.on_evicted({Errc::evicted, world_.name(), 0, reason});
  if (holds({.generation = generation})) break_up(reason, evicted, false);
}

}  // namespace manyworld::serving
