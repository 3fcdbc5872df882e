// The referee's rules.
#include "referee.hpp"

#include "scene.hpp"

namespace manyworld::detail::sim {
namespace {

template <class T>
bool contains(const std::vector<T>& items, const std::type_identity_t<T>& item) {
  return std::ranges::find(items, item) != items.end();
}

}  // namespace

const Referee::Holders* Referee::holders_in(const Epoch& epoch) const {
  const auto found = std::ranges::find(epochs_, epoch, &Issued::epoch);
  return found != epochs_.end() ? &found->holders : nullptr;
}

void Referee::on_directory(const Node& host, const Holders& holders) {
  const bool complete = std::count(holders.begin(), holders.begin() + scene_.plan.size, 0) == 0;
  const std::optional<Epoch> epoch = host.epoch();
  require(epoch.has_value() == complete, Promise::no_loss_goes_unseen, host.run(),
          complete ? " has no epoch for a complete roster" : " has an epoch with a rank free");
  if (!epoch) return;
  require(holders_in(*epoch) == nullptr, Promise::no_loss_goes_unseen, host.run(), " issued epoch ",
          epoch->counter, ", which was issued before");
  epochs_.push_back({*epoch, holders});
  scene_.stage.count(Seen::epoch);
}

void Referee::on_rank_taken(Node& host, const Node& claimant) {
  const Session* incumbent = host.slot(claimant.rank()).live();
  require(incumbent != nullptr && &incumbent->peer() != &claimant, Promise::healing_is_automatic,
          host.run(), " refused ", claimant.run(), " a rank that no other process holds");
  found_rank_taken_.push_back(&claimant);
  scene_.stage.count(Seen::rank_taken);
}

void Referee::on_roster(Node& node, const Roster& roster) {
  for (const Roster::Entry& entry : roster.entries) {
    node.record.named[entry.rank] = entry.incarnation;
    if (entry.rank != node.rank()) node.log("hears from the host of ", Run{entry.incarnation});
  }
}

void Referee::after_roster(Node& node) {
  const std::optional<Epoch> epoch = node.epoch();
  const Holders* holders = epoch ? holders_in(*epoch) : nullptr;
  for (int rank = 1; rank < scene_.plan.size; ++rank) {
    const Run named{node.record.named[rank]};
    require(!epoch || (holders != nullptr && (*holders)[rank] == named.incarnation),
            Promise::no_loss_goes_unseen, node.run(), " is in an epoch that has no ", named);
    const Session* session = node.slot(rank).live();
    if (session == nullptr) continue;
    require(session->peer().incarnation() == named.incarnation, Promise::no_loss_goes_unseen,
            node.run(), " keeps its session with ", session->peer().run(), ", though it knows of ",
            named);
  }
}

void Referee::on_connecting(Node& node, const Node& peer) {
  if (node.rank() != 0 && peer.rank() != 0) {
    const Run named{node.record.named[peer.rank()]};
    require(named.incarnation == peer.incarnation(), Promise::no_loss_goes_unseen, node.run(),
            " connects with ", peer.run(), ", though the host has named ", named);
  }
  if (const Session* old = node.slot(peer.rank()).live()) {
    require(&old->peer() == &peer, Promise::survivors_carry_on, node.run(), " lets ", peer.run(),
            " push out ", old->peer().run(), ", whose session lives");
  }
  node.record.met.push_back(peer.incarnation());
  node.record.met_a_host = node.record.met_a_host || peer.rank() == 0;
}

void Referee::on_parted(Node& node) {
  node.record.formed = false;
  node.record.has_lost_one = true;
}

void Referee::on_formed(Node& node) {
  bool whole = true;
  for (int rank = 0; rank < scene_.plan.size; ++rank) {
    whole = whole && (rank == node.rank() || node.counts_on(rank));
  }
  const auto met_all_of = [&](const Issued& issued) {
    return std::ranges::all_of(issued.holders, [&](std::uint64_t holder) {
      return holder == 0 || holder == node.incarnation() || contains(node.record.met, holder);
    });
  };
  require(whole || (!node.record.ever_formed && std::ranges::any_of(epochs_, met_all_of)),
          Promise::no_loss_goes_unseen, node.run(),
          " says that the world has formed, with a rank missing");
  scene_.stage.count(Seen::formed_after_a_leave, !whole);
  node.record.ever_formed = true;
  node.record.formed = whole;
}

void Referee::on_closing(const Node& node, Errc code) {
  const bool replaced = node.record.met_a_host && contains(found_rank_taken_, &node);
  require(code == Errc::evicted ? contains(evicted_, &node) : code == Errc::replaced && replaced,
          Promise::healing_is_automatic, node.run(),
          " gave up, though it was neither evicted nor replaced");
  scene_.stage.count(code == Errc::evicted ? Seen::evicted : Seen::replaced);
}

void Referee::on_inspected(const Session& session) {
  const Node& node = session.node();
  const Session::Mark now = node.mark();
  const auto overdue = [&](const Session::Mark& since, Duration limit) {
    return now.awake - since.awake > limit + Stage::wake_jitter * (now.pauses - since.pauses + 1);
  };
  require(!overdue(session.last_heard, node.timeout()), Promise::no_loss_goes_unseen, node.run(),
          " has not heard from ", session.peer().run(), " for ",
          now.awake - session.last_heard.awake, ", and still waits");
  require(
      !session.transferring() || !overdue(session.last_transferred, scene_.plan.transfer_timeout),
      Promise::every_operation_ends, node.run(), " still waits for a stalled transfer from ",
      session.peer().run());
}

bool Referee::hindered(const Session& session, TimePoint since) const {
  const Socket& socket = session.socket();
  const Node& peer = session.peer();
  const TimePoint held = scene_.network.held_until(session.node().machine(), peer.machine());
  return socket.dead || socket.far->dead || std::max(held, peer.idle_until()) >= since;
}

void Referee::judge_accusation(const Session& session, const Session::Mark& since, Duration limit,
                               bool has_cause) {
  const Node& node = session.node();
  require(has_cause || hindered(session, since.time), Promise::survivors_carry_on, node.run(),
          " accused ", session.peer().run(), ", which nothing had hindered");
  // A watchdog cannot tell how much of the time before it was due it spent paused.
  const Session::Mark now = node.mark();
  const Duration unknown = node.timeout() / 4 * (now.pauses - since.pauses);
  require(now.awake - since.awake + unknown >= limit, Promise::survivors_carry_on, node.run(),
          " accused ", session.peer().run(), " after it had itself run for only ",
          now.awake - since.awake);
}

void Referee::on_ending(const Session& session, Session::End why) {
  using End = Session::End;
  const Node& node = session.node();
  if (why == End::silence) judge_accusation(session, session.last_heard, node.timeout(), false);
  if (why == End::stall) {
    const bool stalled = std::ranges::any_of(scene_.letters, [&](const Letter& letter) {
      return letter.stalled && letter.receiver == &session;
    });
    judge_accusation(session, session.last_transferred, scene_.plan.transfer_timeout, stalled);
  }
  if (why == End::fenced) {
    require(
        session.rank() != 0 && node.record.named[session.rank()] != session.peer().incarnation(),
        Promise::survivors_carry_on, node.run(), " ended its session with ", session.peer().run(),
        ", though no host has named another");
  }
  Stage& stage = scene_.stage;
  stage.count(Seen::lost_by_eof, why == End::eof);
  stage.count(Seen::lost_by_silence, why == End::silence);
  stage.count(Seen::lost_by_stall, why == End::stall);
  stage.count(Seen::fenced, why == End::fenced);
  stage.count(Seen::superseded, why == End::superseded);
}

// Messages.

using Fate = Letter::Fate;

void Referee::on_posted(Letter& letter) {
  for (Letter* earlier : letter.sender->letters()) {
    if (earlier->tag == letter.tag) letter.before = earlier;
  }
}

// A want's message and one that was put back each stand for a receive, so they are not counted.
void Referee::on_arriving(const Letter& letter) {
  if (letter.parcel.came_by_want) return;
  Node& node = letter.receiver->node();
  std::size_t held = 0;
  for (const Session* session : node.slot(letter.receiver->rank()).reachable()) {
    session->matcher().queued().for_each([&](const Arrival& arrival) {
      const auto& parcel = static_cast<const Parcel&>(arrival);
      if (!parcel.came_by_want && !parcel.was_put_back) held += parcel.cost;
    });
  }
  require(held < scene_.plan.window, Promise::bounded_memory, "m", letter.id, " came while ",
          node.run(), " held ", held, " unread bytes, in a window of ", scene_.plan.window);
}

void Referee::on_matched(Letter& letter, const std::optional<Tag>& filter) {
  require(letter.fate == Fate::unmatched, Promise::never_wrong_data, "m", letter.id,
          " was matched twice, or after it was given up");
  require(!filter || *filter == letter.tag, Promise::never_wrong_data, "m", letter.id,
          " went to a receive for another tag");
  for (const Letter* earlier = letter.before; earlier != nullptr; earlier = earlier->before) {
    require(earlier->fate != Fate::unmatched, Promise::never_wrong_data, "m", letter.id,
            " was matched ahead of m", earlier->id, ", which has the same tag");
  }
  letter.fate = Fate::matched;
}

void Referee::on_delivered(Letter& letter) {
  require(letter.fate == Fate::matched && letter.chunks_arrived == letter.chunks,
          Promise::never_wrong_data, "m", letter.id, " was delivered twice, or in part");
  for (const Letter* earlier = letter.before; earlier != nullptr; earlier = earlier->before) {
    require(earlier->ever_delivered || earlier->fate == Fate::given_up, Promise::never_wrong_data,
            "m", letter.id, " was delivered ahead of m", earlier->id, ", which has the same tag");
  }
  letter.fate = Fate::delivered;
  if (std::exchange(letter.ever_delivered, true)) return;

  const Session& session = *letter.receiver;
  const bool hostless = session.node().rank() != 0 && session.node().slot(0).live() == nullptr;
  scene_.stage.count(Seen::delivery);
  scene_.stage.count(Seen::delivery_without_host, session.live() && hostless);
  scene_.stage.count(Seen::delivery_of_leftover, !session.live());
  scene_.stage.count(Seen::delivery_by_want, letter.parcel.came_by_want);
}

void Referee::on_put_back(Letter& letter) { letter.fate = Fate::unmatched; }

void Referee::on_given_up(Letter& letter) { letter.fate = Fate::given_up; }

void Referee::on_lost(const Letter& letter) {
  const auto is_gap = [](const Letter& each) {
    return each.fate != Fate::given_up && each.chunks_arrived != each.chunks;
  };
  const Letter* gap = &letter;
  while (gap != nullptr && !is_gap(*gap)) gap = gap->before;
  require(gap != nullptr, Promise::survivors_carry_on, "m", letter.id,
          " was dropped, though it and all before it were whole");
  scene_.stage.count(is_gap(letter) ? Seen::cut_in_transfer : Seen::cut_behind_gap);
}

// Collectives.

void Referee::on_called(const Call& call) {
  require(call.regroup || call.before != nullptr || !call.node->record.has_lost_one || call.ended(),
          Promise::no_loss_goes_unseen, "c", call.id, ", a first collective, waits after a loss");
}

void Referee::on_call_outlived(const Call& call, const Session& lost) {
  if (call.regroup || call.stage == Call::Stage::running) return;
  const Call* theirs = call.used_with[lost.rank()];
  require(theirs != nullptr && theirs->stage == Call::Stage::succeeded,
          Promise::no_loss_goes_unseen, "c", call.id, " waits on after the loss of ",
          lost.peer().run(), ", which had not finished it");
}

void Referee::on_call_ended(Call& call) {
  const bool succeeded = call.stage == Call::Stage::succeeded;
  if (call.regroup) return scene_.stage.count(Seen::regroup, succeeded);
  scene_.stage.count(succeeded ? Seen::collective : Seen::failed_collective);
  if (!succeeded) return;
  require(call.before == nullptr || call.before->stage == Call::Stage::succeeded,
          Promise::no_loss_goes_unseen, "c", call.id,
          " succeeded after a failure, with no regroup");

  const auto opens_epoch = [](const Call& each) {
    return each.before == nullptr || each.before->regroup;
  };
  RouteOptions common{true, true};
  for (int rank = 0; rank < scene_.plan.size; ++rank) {
    Call& other = *call.met[rank];
    const auto check = [&](bool holds, Promise promise, const char* problem) {
      require(holds, promise, "c", call.id, " succeeded with c", other.id, ", which ", problem);
    };
    check(other.node->rank() == rank && other.signature == call.signature,
          Promise::never_wrong_data, "is a different call");
    for (int partner = 0; partner < scene_.plan.size; ++partner) {
      check(other.shares[partner].sends == call.met[partner]->shares[rank].expects,
            Promise::never_wrong_data, "sends a size that is not expected");
    }
    check(other.used_with[0] == nullptr || other.used_with == call.met, Promise::never_wrong_data,
          "is also part of another collective");
    check(opens_epoch(call) ? opens_epoch(other) : call.before->met[rank] == other.before,
          Promise::no_loss_goes_unseen, "belongs to another step");
    other.used_with = call.met;
    common = {common.inlined && other.ways.inlined, common.nccl && other.ways.nccl};
    if (!call.taken.inlined && call.taken.nccl) {
      check(other.stage > Call::Stage::ran, Promise::never_wrong_data, "has not run yet");
    }
  }
  require(common.inlined == call.taken.inlined && common.nccl == call.taken.nccl,
          Promise::never_wrong_data, "c", call.id, " took another route than the ranks share");
  const auto is_gone = [](const Call* other) { return other != nullptr && other->node->ended; };
  scene_.stage.count(Seen::collective_after_a_leave, std::ranges::any_of(call.met, is_gone));
}

void Referee::on_curtain() {
  for (const Letter& letter : scene_.letters) {
    require(letter.stage == Letter::Stage::ended, Promise::every_operation_ends, "the send of m",
            letter.id, " never ended");
  }
  for (const Request& request : scene_.requests) {
    require(request.ended, Promise::every_operation_ends, "receive q", request.id, " never ended");
  }
}

}  // namespace manyworld::detail::sim
