// The checks on who is in a world, and on why its sessions end.
#include "membership_checks.hpp"

#include "simulation.hpp"
#include "worlds/runtime/session.hpp"

namespace manyworld::detail::sim {
namespace {

template <class T>
bool contains(const std::vector<T>& items, const std::type_identity_t<T>& item) {
  return std::ranges::find(items, item) != items.end();
}

/// Whether a fault has kept the peer from being heard at some time since `since`.
bool hindered(const SessionRecord& session, TimePoint since) {
  const Socket& socket = *session.socket;
  const Network& network = simulation().network;
  const TimePoint held = std::max({network.held_until(socket), network.held_until(*socket.far),
                                   session.peer().process().stopped_until()});
  return socket.dead || socket.far->dead || held >= since;
}

void check_silence(const SessionRecord& session) {
  const Participant& member = *session.owner;
  const ProcessTime& since = session.heard_earliest;
  require(hindered(session, since.time), Promise::survivors_carry_on, member.who(), " accused ",
          session.peer().who(), ", which nothing had hindered");
  // A watchdog cannot tell how much of the time before it was due it spent paused.
  const ProcessTime time = member.process().time();
  const Duration unknown = member.timeout() / 4 * (time.pauses - since.pauses);
  require(time.awake - since.awake + unknown >= member.timeout(), Promise::survivors_carry_on,
          member.who(), " accused ", session.peer().who(), " after it had itself run for only ",
          time.awake - since.awake);
  count(Counter::lost_by_silence);
}

void check_stall(const SessionRecord& session) {
  const Process& process = session.owner->process();
  const TimePoint time = process.time().time;
  const Duration ever_paused = time.time_since_epoch() - process.time().awake;
  const TimePoint since = time - plan().transfer_timeout - ever_paused - coarse_clock_tick;
  require(process.transfer_ever_stalled || hindered(session, since), Promise::survivors_carry_on,
          session.owner->who(), " gave up a transfer from ", session.peer().who(),
          ", which nothing had hindered");
  count(Counter::lost_by_stall);
}

void check_end(SessionRecord& session) {
  Participant& member = *session.owner;
  const Error loss = session.session->loss();
  member.log("ends its session with ", session.peer().who(), ": ", loss.cause);
  session.inbox_owes_loss = member.process().inbox_used && loss.code != Errc::evicted;
  const auto says = [&](std::string_view words) {
    return loss.cause.find(words) != std::string::npos;
  };
  if (says("silent for")) return check_silence(session);
  if (says("made no progress")) return check_stall(session);
  require(!says("broke the protocol") && loss.code != Errc::internal, Promise::survivors_carry_on,
          member.who(), " refused what ", session.peer().who(), " sent: ", loss.cause);

  const SessionRecord* other_end = session.other_end();
  const bool by_peer = session.socket->at_eof || session.peer().closing() ||
                       (other_end != nullptr && other_end->ended_on_purpose);
  if (by_peer || session.ended_on_purpose || member.closing()) return;
  if (member.process().failure_just_injected) return count(Counter::lost_by_shortage);
  require(member.with(session.peer().rank()).dropped_risky_send,
          plan().worlds > 1 ? Promise::isolation : Promise::survivors_carry_on, member.who(),
          " ended its session with ", session.peer().who(),
          ", though nothing was wrong with it: ", loss.cause);
  count(Counter::lost_by_gap);
}

}  // namespace

void check_sessions(Process& process) {
  if (process.open_sessions.empty()) return;
  const ProcessTime time = process.time();
  std::erase_if(process.open_sessions, [&](SessionRecord* session) {
    if (!session->session->live()) {
      check_end(*session);
      return true;
    }
    const ProcessTime& since = session->heard_latest;
    const Duration slack =
        coarse_clock_tick + Scheduler::wake_jitter * (time.pauses - since.pauses + 1);
    require(time.awake - since.awake <= session->owner->timeout() + slack,
            Promise::no_loss_goes_unseen, session->owner->who(),
            " has not heard from its peer for ", time.awake - since.awake, ", and still waits");
    return false;
  });
}

const MembershipChecks::Holders* MembershipChecks::holders_in(const Epoch& epoch) const {
  const auto found = std::ranges::find(epochs_, epoch, &IssuedEpoch::epoch);
  return found != epochs_.end() ? &found->holders : nullptr;
}

void MembershipChecks::on_directory(const Participant& host, const Holders& holders) {
  const bool complete = std::count(holders.begin(), holders.begin() + host.size(), 0) == 0;
  const std::optional<Epoch> epoch = host.epoch();
  require(epoch.has_value() == complete, Promise::no_loss_goes_unseen, host.who(),
          complete ? " has no epoch for a complete roster" : " has an epoch with a rank free");
  if (!epoch) return;
  require(holders_in(*epoch) == nullptr, Promise::no_loss_goes_unseen, host.who(), " issued epoch ",
          epoch->counter, ", which was issued before");
  epochs_.push_back({*epoch, holders});
  count(Counter::epoch);
}

void MembershipChecks::on_rank_taken(Participant& host, const Participant& claimant) {
  const SessionRecord* incumbent = host.live_session(claimant.rank());
  require(incumbent != nullptr && &incumbent->peer() != &claimant, Promise::healing_is_automatic,
          host.who(), " refused ", claimant.who(), " a rank that no other process holds");
  found_rank_taken_.push_back(&claimant);
  count(Counter::rank_taken);
}

void MembershipChecks::on_roster(Participant& member, const Roster& roster) {
  for (const Roster::Entry& entry : roster.entries) {
    member.history.named[entry.rank] = entry.incarnation;
    if (entry.rank != member.rank())
      member.log("hears from the host of ", Incarnation{entry.incarnation});
  }
}

void MembershipChecks::after_roster(Participant& member) {
  const std::optional<Epoch> epoch = member.epoch();
  const Holders* holders = epoch ? holders_in(*epoch) : nullptr;
  for (int rank = 1; rank < member.size(); ++rank) {
    const Incarnation named{member.history.named[rank]};
    require(!epoch || (holders != nullptr && (*holders)[rank] == named.id),
            Promise::no_loss_goes_unseen, member.who(), " is in an epoch that has no ", named);
    const SessionRecord* session = member.live_session(rank);
    if (session == nullptr) continue;
    require(session->peer().incarnation() == named.id, Promise::no_loss_goes_unseen, member.who(),
            " keeps its session with ", session->peer().who(), ", though it knows of ", named);
  }
}

void MembershipChecks::on_connecting(Participant& member, const Participant& peer) {
  if (member.rank() != 0 && peer.rank() != 0) {
    const Incarnation named{member.history.named[peer.rank()]};
    require(named.id == peer.incarnation(), Promise::no_loss_goes_unseen, member.who(),
            " connects with ", peer.who(), ", though the host has named ", named);
  }
  if (const SessionRecord* old = member.live_session(peer.rank())) {
    require(&old->peer() == &peer, Promise::survivors_carry_on, member.who(), " lets ", peer.who(),
            " push out ", old->peer().who(), ", whose session lives");
  }
  member.history.met.push_back(peer.incarnation());
  member.history.met_a_host = member.history.met_a_host || peer.rank() == 0;
}

void MembershipChecks::on_parted(Participant& member) {
  member.history.formed = false;
  member.history.has_lost_one = true;
}

void MembershipChecks::on_formed(Participant& member) {
  bool whole = true;
  for (int rank = 0; rank < member.size(); ++rank) {
    whole = whole && (rank == member.rank() || member.counts_on(rank));
  }
  const auto met_all_of = [&](const IssuedEpoch& issued) {
    return std::ranges::all_of(issued.holders, [&](std::uint64_t holder) {
      return holder == 0 || holder == member.incarnation() || contains(member.history.met, holder);
    });
  };
  require(whole || (!member.history.ever_formed && std::ranges::any_of(epochs_, met_all_of)),
          Promise::no_loss_goes_unseen, member.who(),
          " says that the world has formed, with a rank missing");
  count(Counter::formed_after_a_leave, !whole);
  member.history.ever_formed = true;
  member.history.formed = whole;
}

void MembershipChecks::on_closing(const Participant& member, Errc code) {
  const bool replaced = member.history.met_a_host && contains(found_rank_taken_, &member);
  require(code == Errc::evicted ? contains(evicted_, &member) : code == Errc::replaced && replaced,
          Promise::healing_is_automatic, member.who(),
          " gave up, though it was neither evicted nor replaced");
  count(code == Errc::evicted ? Counter::evicted : Counter::replaced);
}

void MembershipChecks::on_fenced(const SessionRecord& session) {
  const Participant& peer = session.peer();
  require(peer.rank() != 0 && session.owner->history.named[peer.rank()] != peer.incarnation(),
          Promise::survivors_carry_on, session.owner->who(), " ended its session with ", peer.who(),
          ", though no host has named another");
  count(Counter::fenced);
}

}  // namespace manyworld::detail::sim
