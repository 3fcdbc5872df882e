// Pure core: one member's part in agreeing on who goes on after a shrink.
#include "worlds/shrink/agreement.hpp"

#include <utility>

namespace manyworld::detail {
namespace {

constexpr std::size_t predecessors_remembered = 16;

/// Within a round proposals only get smaller. A shrink that has the round of an epoch was called
/// after its member had asked for that epoch, and so has ended it.
bool is_newer(const Lineup& a, const Lineup& b) {
  if (a.round != b.round) return a.round > b.round;
  if (a.shrunk != b.shrunk) return a.shrunk;
  return a.ranks.count() < b.ranks.count();
}

}  // namespace

Agreement::Agreement(int rank, int size, std::uint64_t incarnation)
    : rank_(rank),
      size_(size),
      others_(static_cast<std::size_t>(size)),
      own_{.incarnation = incarnation, .version = 1} {
  other(rank).incarnation = incarnation;
  step();
}

void Agreement::on_met(int rank, std::uint64_t incarnation) {
  Other& met = other(rank);
  met.untold = true;
  const std::uint64_t before = std::exchange(met.incarnation, incarnation);
  if (before != incarnation && before != 0) {
    met.note.reset();
    met.told = 0;
    if (met.replaced.size() == predecessors_remembered) met.replaced.erase(met.replaced.begin());
    met.replaced.push_back(before);
  }
  step();
}

void Agreement::on_note(int rank, SharedShrinkNote note) {
  Other& sender = other(rank);
  if (note->incarnation != sender.incarnation) return;
  if (sender.note && sender.note->version >= note->version) return;
  sender.note = std::move(note);
  step();
}

void Agreement::on_epoch() {
  for (Other& each : others_) std::erase(each.replaced, each.incarnation);
  if (rank_ != 0) return;
  // Each member has told the host of its rounds before it asked.
  set_latest(make_lineup(highest_round() + 1, nullptr));
  announce();
}

void Agreement::call(ShrinkTerms terms, RankSet world, RankSet reachable) {
  calling_ = true;
  outcome_ = Outcome::pending;
  terms_ = std::move(terms);
  world_ = std::move(world);
  reachable_ = std::move(reachable);
  step();
}

void Agreement::on_reachable(int rank, bool reachable) {
  if (!calling_) return;
  reachable ? reachable_.add(rank) : reachable_.remove(rank);
  sessions_changed_ = true;
  regained_ = regained_ || survives(rank);
  step();
}

void Agreement::give_up() {
  if (calling_) end_call(Outcome::pending);
  step();
}

void Agreement::withdraw() {
  candidate_.reset();
  if (std::exchange(own_.stage, Stage::none) != Stage::none) announce();
  give_up();
}

void Agreement::regroup() {
  joined_.reset();
  withdraw();
}

bool Agreement::survives(int rank) const {
  const Other& each = other(rank);
  if (!own_.latest || !own_.latest->lists(rank, each.incarnation)) return false;
  if (!reachable_.has(rank) || terms_.excluded.has(rank)) return false;
  if (std::ranges::find(each.replaced, each.incarnation) != each.replaced.end()) return false;
  // This member met it first, but it has heard from another that it came as a replacement.
  return own_.latest->round != 0 || !each.note || !each.note->latest ||
         each.note->latest->lists(rank, each.incarnation);
}

RankSet Agreement::survivors() const {
  RankSet ranks(size_);
  for (int rank = 0; rank < size_; ++rank) {
    if (survives(rank)) ranks.add(rank);
  }
  return ranks;
}

const ShrinkNote* Agreement::note_in_round(int rank) const {
  const ShrinkNote* note = other(rank).note.get();
  return note != nullptr && note->round == own_.round ? note : nullptr;
}

bool Agreement::agrees(int rank, Stage stage) const {
  const ShrinkNote* note = note_in_round(rank);
  if (note == nullptr || note->stage < stage || note->proposal != own_.proposal) return false;
  return note->call == Call::pending || note->stage == Stage::formed;
}

bool Agreement::all_agree(Stage stage) const {
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_ && own_.proposal.has(rank) && !agrees(rank, stage)) return false;
  }
  return true;
}

bool Agreement::short_of_ranks() const {
  return own_.call != Call::pending || own_.proposal.count() < terms_.min_size;
}

bool Agreement::all_have_called() const {
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_ || !own_.proposal.has(rank)) continue;
    const ShrinkNote* note = note_in_round(rank);
    if (note == nullptr || note->call != Call::pending) return false;
  }
  return true;
}

RankSet Agreement::awaited() const {
  const bool all_called = all_have_called();
  const Stage next = own_.stage == Stage::none ? Stage::none : Stage::formed;
  RankSet ranks(size_);
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_ || !own_.proposal.has(rank)) continue;
    const ShrinkNote* note = note_in_round(rank);
    const bool called = note != nullptr && note->call == Call::pending;
    if (all_called ? !agrees(rank, next) : !called) ranks.add(rank);
  }
  if (ranks.count() == 0) ranks.add(own_.proposal.lowest());
  return ranks;
}

// A world that nobody shrinks pays one small note for each session, and one for each epoch. In a
// world of two a majority is everybody, so it can spare the first.
bool Agreement::needs_note(int rank) const {
  const Other& each = other(rank);
  if (rank == rank_ || each.incarnation == 0) return false;
  const bool asks = each.note && each.note->call == Call::pending;
  if (each.untold && (size_ > 2 || own_.highest_round() != 0 || asks)) return true;
  if (each.told == own_.version) return false;
  const std::uint64_t known_there = each.note ? each.note->highest_round() : 0;
  return announce_ || asks || (rank == 0 && own_.highest_round() > known_there);
}

std::uint64_t Agreement::highest_round() const {
  std::uint64_t highest = own_.highest_round();
  for (const Other& each : others_) {
    if (each.note) highest = std::max(highest, each.note->highest_round());
  }
  return highest;
}

SharedLineup Agreement::make_lineup(std::uint64_t round, const RankSet* shrunk_to) const {
  Lineup lineup{round, shrunk_to != nullptr, RankSet(size_)};
  lineup.incarnations.reserve(others_.size());
  for (int rank = 0; rank < size_; ++rank) {
    const bool listed = shrunk_to == nullptr || shrunk_to->has(rank);
    lineup.incarnations.push_back(listed ? other(rank).incarnation : 0);
    if (listed) lineup.ranks.add(rank);
  }
  return std::make_shared<const Lineup>(std::move(lineup));
}

void Agreement::step() {
  for (;;) {
    learn();
    if (!calling_ || !own_.latest) return;
    if (is_left_out()) {
      end_call(Outcome::left_out);
    } else if (can_settle_late()) {
      settle();
    } else if (needs_new_round()) {
      start_round();
    } else if (narrow()) {
      // A proposal that has become too small may call for a new round.
      if (!needs_new_round()) return advance();
    }
  }
}

void Agreement::learn() {
  int heard = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const Other& each = other(rank);
    heard += each.note || (each.incarnation != 0 && (rank == rank_ || size_ == 2)) ? 1 : 0;
    if (each.note && each.note->latest && believes(rank, *each.note->latest)) {
      set_latest(each.note->latest);
    }
  }
  // Every rank has met this member, and none knew the world without it.
  if (!own_.latest && heard == size_) set_latest(make_lineup(0, nullptr));
}

bool Agreement::believes(int rank, const Lineup& lineup) const {
  const Lineup* latest = own_.latest.get();
  if (&lineup == latest) return false;
  // The sender may never have met this member's predecessor, so its word cannot make it count.
  if (lineup.round == 0) {
    return !lists_self(lineup) &&
           (latest == nullptr || (latest->round == 0 && lists_self(*latest)));
  }
  if (latest == nullptr) return true;
  if (!is_newer(lineup, *latest)) return false;
  // With a low `min_size`, both sides of a partition go on, and neither ends the other.
  if (!lineup.ranks.overlaps(latest->ranks) && lists_self(*latest)) return false;
  // The others may have agreed to go on without the sender, and so without what it settled on.
  const bool dropped = own_.call == Call::pending && !own_.proposal.has(rank);
  return !(dropped && lineup.shrunk && lists_self(lineup));
}

void Agreement::set_latest(SharedLineup lineup) {
  own_.latest = std::move(lineup);
  ++own_.version;
  if (is_left_out()) joined_.reset();
  // An epoch that this member had missed can bring ranks that its proposal lacks.
  regained_ = regained_ || !own_.latest->shrunk;
  if (candidate_ && is_newer(*own_.latest, *candidate_)) {
    candidate_.reset();
    own_.stage = Stage::none;
  }
}

bool Agreement::needs_new_round() const {
  if (own_.call != Call::pending || own_.latest->round >= own_.round) return true;
  if (regained_ && own_.stage == Stage::none) return true;
  if (sessions_changed_ && short_of_ranks()) return true;
  for (int rank = 0; rank < size_; ++rank) {
    const ShrinkNote* note = other(rank).note.get();
    if (note != nullptr && note->round > own_.round && note->call == Call::pending &&
        survives(rank)) {
      return true;
    }
  }
  return false;
}

void Agreement::start_round() {
  own_.round = std::max(own_.highest_round() + 1, highest_round());
  own_.call = Call::pending;
  own_.terms = terms_;
  regained_ = sessions_changed_ = false;
  propose(survivors());
}

bool Agreement::narrow() {
  RankSet proposal = survivors();
  proposal.keep(own_.proposal);
  for (int rank = 0; rank < size_; ++rank) {
    const ShrinkNote* note = proposal.has(rank) ? note_in_round(rank) : nullptr;
    if (note == nullptr || note->call == Call::none) continue;
    if (note->call == Call::refused ||
        (note->terms != terms_ && !note->terms.excluded.has(rank_))) {
      dissenter_ = rank;
      dissenting_terms_ = note->terms;
      end_call(Outcome::mismatch);
      return false;
    }
    // If its proposal lacks this member, the others choose between the two. To drop it in turn
    // could cost them both.
    if (note->proposal.count() < note->terms.min_size) {
      proposal.remove(rank);
    } else if (note->proposal.has(rank_)) {
      proposal.keep(note->proposal);
    }
  }
  if (proposal != own_.proposal) propose(std::move(proposal));
  return true;
}

void Agreement::propose(RankSet proposal) {
  own_.proposal = std::move(proposal);
  own_.stage = Stage::none;
  if (!candidate_formed_) candidate_.reset();
  announce();
}

void Agreement::advance() {
  if (short_of_ranks()) return;
  if (own_.stage == Stage::none) {
    const int host = own_.proposal.lowest();
    if (host == rank_ ? !all_agree(Stage::none) : !agrees(host, Stage::open)) return;
    candidate_ = make_lineup(own_.round, &own_.proposal);
    candidate_formed_ = false;
    own_.stage = Stage::agreed;
    ++own_.version;
  }
  if (own_.stage == Stage::formed && all_agree(Stage::formed)) settle();
}

void Agreement::reach(const Lineup& lineup, Stage stage) {
  if (&lineup != candidate_.get() || own_.stage == Stage::none || own_.stage >= stage) return;
  own_.stage = stage;
  candidate_formed_ = stage == Stage::formed;
  // Of the others, it only matters when they have formed.
  if (candidate_formed_ || own_.proposal.lowest() == rank_) announce();
  step();
}

bool Agreement::can_settle_late() const {
  if (!candidate_ || *candidate_ != *own_.latest) return false;
  const RankSet& ranks = candidate_->ranks;
  return ranks.within(world_) && !ranks.overlaps(terms_.excluded) &&
         ranks.count() >= terms_.min_size;
}

void Agreement::settle() {
  joined_ = own_.latest = std::exchange(candidate_, nullptr);
  end_call(Outcome::settled);
  announce();
}

void Agreement::end_call(Outcome outcome) {
  calling_ = false;
  outcome_ = outcome;
  if (!candidate_formed_) {
    candidate_.reset();
    own_.stage = Stage::none;
  }
  if (own_.call != Call::pending) return;
  own_.call = outcome == Outcome::mismatch ? Call::refused : Call::none;
  announce();
}

void Agreement::announce() {
  ++own_.version;
  announce_ = true;
}

}  // namespace manyworld::detail
