// Pure core: one rank's view of its world's collectives.
#include "collective/gate.hpp"

#include <utility>

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

using Kind = GateNote::Kind;

/// Spreads a number's bits, so that sums of different numbers differ.
std::uint64_t scrambled(std::uint64_t value) {
  for (int round = 0; round < 3; ++round) value = (value ^ (value >> 31U)) * 0x9e3779b97f4a7c15U;
  return value;
}

std::uint64_t weight(int from, int to, std::uint64_t count) {
  return scrambled(scrambled(count) + static_cast<std::uint64_t>(from * 8192 + to));
}

}  // namespace

Gate::Gate(int rank, int size, std::uint64_t incarnation)
    : rank_(rank),
      incarnation_(incarnation),
      others_(static_cast<std::size_t>(size)),
      missing_(size - 1),
      roster_(scrambled(incarnation)) {}

bool Gate::newcomer() const noexcept {
  return state_ == State::fresh || (state_ == State::asking && !regrouping_);
}

void Gate::on_joined(int rank, std::uint64_t incarnation, Actions& actions) {
  other(rank).incarnation = incarnation;
  --missing_;
  roster_ += scrambled(incarnation);
  ask(actions);
}

void Gate::on_parted(int rank, Cause cause, Actions& actions) {
  Other& gone = other(rank);
  roster_ -= scrambled(std::exchange(gone.incarnation, 0));
  gone.in_epoch = false;
  gone.losses = 0;
  gone.last_opened = 0;
  gone.asked.reset();
  cause.witness = rank_;
  last_loss_ = cause;
  // The host may still answer an ask, even one that was withdrawn. If the lost rank has reconnected
  // by then, its first notes of that epoch are gone. So losses are counted, and the host's answer
  // repeats the count that it knew.
  const bool may_be_answered = state_ == State::asking || state_ == State::broken;
  if (++missing_ == 1 && may_be_answered && other(0).incarnation != 0) {
    actions.push_back({0, {Kind::withdraw, 0, ++other(0).losses}});
  }
  // A rank that sent `end` before it went has said which collective it will not finish. The earlier
  // ones can still succeed.
  if (newcomer() || (state_ == State::open && gone.ended.epoch != epoch_)) {
    stop(std::move(cause), actions);
  }
}

bool Gate::on_note(int rank, const GateNote& note, Actions& actions) {
  Other& sender = other(rank);
  const Position named{note.epoch, note.number};
  switch (note.kind) {
    case Kind::ask:
      // Ignore an ask that was sent before the last `open` arrived, since that `open` answers it.
      if (note.epoch == sender.last_opened) sender.asked = note.number;
      if (rank_ == 0) ask(actions);
      return rank_ == 0;
    case Kind::withdraw:
      sender.asked.reset();
      sender.losses = static_cast<std::uint32_t>(note.number);
      return rank_ == 0;
    case Kind::open:
      if (rank != 0 || note.epoch == 0 || state_ == State::open) return false;
      on_open(note, actions);
      return true;
    case Kind::enter: {
      ReceivedEntry& received = sender.received_entries[note.number % 2];
      received.position = named;
      received.entry = note.entry;
      received.payload.assign(note.payload.begin(), note.payload.end());
      compare(rank, actions);
      return true;
    }
    case Kind::confirm:
      sender.confirmed = named;
      return true;
    case Kind::end:
      if (note.epoch == 0) {
        if (newcomer()) stop(note.cause, actions);
      } else if (state_ != State::open || note.epoch == epoch_) {
        sender.ended = named;
        sender.cause = note.cause;
        apply_peer_ends(actions);
      }
      return true;
    case Kind::group:
    case Kind::shrink:
      break;
  }
  return false;
}

void Gate::begin(Actions& actions) {
  if (state_ != State::fresh) return;
  state_ = State::asking;
  ask(actions);
}

void Gate::regroup(Actions& actions) {
  if (state_ == State::open) {
    stop({Errc::mismatch, rank_, cat("rank ", rank_, " called regroup()")}, actions);
  }
  state_ = State::asking;
  regrouping_ = true;
  ask(actions);
}

void Gate::ask(Actions& actions) {
  if (state_ != State::asking || missing_ != 0) return;
  if (rank_ != 0) return actions.push_back({0, {Kind::ask, other(0).last_opened, roster_}});
  for (int rank = 1; rank < size(); ++rank) {
    if (other(rank).asked != roster_) return;
  }
  const std::uint64_t epoch = scrambled(scrambled(incarnation_) + ++epochs_opened_) | 1U;
  for (int rank = 1; rank < size(); ++rank) {
    other(rank).asked.reset();
    other(rank).last_opened = epoch;
    actions.push_back({rank, {Kind::open, epoch, other(rank).losses}});
  }
  open(epoch, actions);
}

void Gate::withdraw(Actions& actions) {
  if (state_ == State::asking && rank_ != 0 && other(0).incarnation != 0) {
    actions.push_back({0, {Kind::withdraw, 0, other(0).losses}});
  }
}

void Gate::on_open(const GateNote& note, Actions& actions) {
  other(0).last_opened = note.epoch;
  // The ask may have been given up meanwhile, or a session lost. The others are in the epoch all
  // the same, and have to hear that it is over.
  std::optional<Cause> trouble;
  if (state_ != State::asking) {
    trouble = cause_;
  } else if (note.number != other(0).losses) {
    trouble = last_loss_;
  }
  open(note.epoch, actions);
  if (trouble) stop(std::move(*trouble), actions);
}

void Gate::open(std::uint64_t epoch, Actions& actions) {
  state_ = State::open;
  epoch_ = epoch;
  finished_ = 0;
  for (Other& each : others_) each.in_epoch = each.incarnation != 0;
  apply_peer_ends(actions);
}

void Gate::stop(Cause cause, Actions& actions) {
  if (state_ == State::broken) return;
  if (cause.witness < 0) cause.witness = rank_;
  if (state_ == State::open) {
    tell_epoch({.kind = Kind::end, .epoch = epoch_, .number = finished_, .cause = cause}, actions);
  } else if (newcomer()) {
    // Other ranks may be waiting in their first collective without ever having connected to the
    // lost rank. They are all connected to the host, so the news goes through it.
    for (int rank = 0; rank < (rank_ == 0 ? size() : 1); ++rank) {
      if (other(rank).incarnation != 0)
        actions.push_back({rank, {.kind = Kind::end, .cause = cause}});
    }
  }
  withdraw(actions);
  state_ = State::broken;
  cause_ = std::move(cause);
  entry_.reset();
  confirming_ = false;
}

void Gate::apply_peer_ends(Actions& actions) {
  for (const Other& each : others_) {
    if (state_ != State::open) return;
    if (each.ended.epoch == epoch_ && each.ended.number <= finished_) stop(each.cause, actions);
  }
}

void Gate::tell_epoch(const GateNote& note, Actions& actions) const {
  for (int rank = 0; rank < size(); ++rank) {
    if (other(rank).in_epoch) actions.push_back({rank, note});
  }
}

void Gate::enter(const Signature& signature, RouteOptions route_options,
                 std::span<const Share> shares, Actions& actions) {
  GateEntry& entry = entry_.emplace(GateEntry{signature, route_options});
  for (int rank = 0; rank < size(); ++rank) {
    const Share& share = other(rank).share = shares[static_cast<std::size_t>(rank)];
    if (signature.kind != CollectiveKind::all_to_all) continue;
    entry.balance += weight(rank_, rank, share.sends) - weight(rank, rank_, share.expects);
  }
  for (int rank = 0; rank < size(); ++rank) {
    if (!other(rank).in_epoch) continue;
    const Share& share = other(rank).share;
    entry.sends = share.sends;
    entry.expects = share.expects;
    actions.push_back({rank, {Kind::enter, epoch_, finished_, entry, {}, {}, share.payload}});
  }
  for (int rank = 0; rank < size(); ++rank) compare(rank, actions);
}

bool Gate::can_enter_at_once() const noexcept {
  for (int rank = 0; rank < size(); ++rank) {
    if (rank != rank_ && (!other(rank).in_epoch || has_entered(rank))) return false;
  }
  return state_ == State::open;
}

void Gate::enter_at_once(const Signature& signature) noexcept {
  entry_.emplace(GateEntry{signature, EntryFrame::route_options});
  for (Other& each : others_) each.share = {};
}

Bytes Gate::room_for_payload(int rank, std::size_t bytes) {
  std::vector<std::byte>& payload = other(rank).received_entries[finished_ % 2].payload;
  if (payload.size() != bytes) payload.resize(bytes);
  return payload;
}

void Gate::on_same_entry(int rank) noexcept {
  ReceivedEntry& received = other(rank).received_entries[finished_ % 2];
  received.position = position();
  received.entry = *entry_;
}

const Gate::ReceivedEntry* Gate::entry_from(int rank) const {
  const ReceivedEntry& received = other(rank).received_entries[finished_ % 2];
  return received.position == position() ? &received : nullptr;
}

void Gate::compare(int rank, Actions& actions) {
  const ReceivedEntry* received = entry_ ? entry_from(rank) : nullptr;
  if (received == nullptr) return;
  const GateEntry& theirs = received->entry;
  const Share& share = other(rank).share;
  const bool same_call = theirs.signature == entry_->signature;
  if (same_call && theirs.sends == share.expects && theirs.expects == share.sends) return;

  const auto call_of = [&](int caller, int partner, const GateEntry& entry) {
    return cat("rank ", caller, " called ", describe(entry.signature),
               same_call ? cat(" with ", entry.sends, " elements for rank ", partner, " and ",
                               entry.expects, " from it")
                         : "");
  };
  const GateEntry own{entry_->signature, {}, share.sends, share.expects};
  stop({Errc::mismatch, rank,
        cat("the ranks differ in collective ", finished_ + 1,
            " of the epoch: ", call_of(rank_, rank, own), ", but ", call_of(rank, rank_, theirs))},
       actions);
}

std::optional<RouteOptions> Gate::passed() const {
  if (!entry_) return {};
  RouteOptions route_options = entry_->route_options;
  std::uint64_t balance = entry_->balance;
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == rank_) continue;
    const ReceivedEntry* received = entry_from(rank);
    if (received == nullptr) return {};
    route_options = {route_options.inlined && received->entry.route_options.inlined,
                     route_options.nccl && received->entry.route_options.nccl};
    balance += received->entry.balance;
  }
  // Two other ranks disagree about their sizes. They will end the epoch and give the cause.
  if (balance != 0) return {};
  return route_options;
}

ConstBytes Gate::payload(int rank) const { return entry_from(rank)->payload; }

void Gate::confirm(Actions& actions) {
  confirming_ = true;
  tell_epoch({Kind::confirm, epoch_, finished_}, actions);
}

bool Gate::confirmed() const { return confirming_ && awaited().empty(); }

void Gate::finish(Actions& actions) {
  ++finished_;
  entry_.reset();
  confirming_ = false;
  apply_peer_ends(actions);
}

std::vector<int> Gate::awaited() const {
  const auto holds_up = [&](int rank) {
    const Other& each = other(rank);
    if (state_ == State::asking) return each.incarnation == 0 || (rank_ == 0 && !each.asked);
    return entry_ && (confirming_ ? each.confirmed != position() : entry_from(rank) == nullptr);
  };
  std::vector<int> ranks;
  for (int rank = 0; rank < size(); ++rank) {
    if (rank != rank_ && holds_up(rank)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace manyworld::detail
