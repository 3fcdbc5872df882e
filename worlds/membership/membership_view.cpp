// Pure core: one rank's view of its world. Whom to dial and when, and whether the world has formed.
#include "worlds/membership/membership_view.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace manyworld::detail {

using Kind = MembershipView::Action::Kind;

MembershipView::MembershipView(int rank, int size, std::string host_address)
    : rank_(rank), others_(static_cast<std::size_t>(size)), missing_(others_.size() - 1) {
  other(0).address = std::move(host_address);
  if (rank != 0) other(0).dial_at = TimePoint::min();
}

void MembershipView::tick(TimePoint now, Actions& actions) {
  for (int rank = 0; rank < rank_; ++rank) {
    Other& target = other(rank);
    if (target.dial_at > now) continue;
    target.dial_at = never;
    actions.push_back({Kind::dial, rank, target.listed, target.address});
  }
  const bool was_whole = std::exchange(whole_, missing_ == 0);
  if ((whole_ && !was_whole) || (!ever_formed_ && met_complete_roster())) {
    ever_formed_ = true;
    actions.push_back({Kind::formed});
  }
}

TimePoint MembershipView::next_tick() const {
  TimePoint next = never;
  for (const Other& target : others_) next = std::min(next, target.dial_at);
  return next;
}

// A quick member may do its work and leave before a slow one has met everybody. The world has
// formed all the same, and the slow one must not wait for it for ever.
bool MembershipView::met_complete_roster() const {
  for (std::size_t rank = 0; rank < others_.size(); ++rank) {
    const Other& target = others_[rank];
    const bool met = target.met != 0 && target.met == target.in_last_complete_roster;
    if (!met && static_cast<int>(rank) != rank_) return false;
  }
  return true;
}

void MembershipView::on_roster(const Roster& roster, Actions& actions) {
  for (const Roster::Entry& entry : roster.entries) {
    Other& target = other(entry.rank);
    if (entry.rank == rank_) continue;
    if (target.listed == entry.incarnation && target.address == entry.address) continue;
    target.listed = entry.incarnation;
    target.address = entry.address;
    target.backoff = {};
    if (target.connected && target.met != entry.incarnation) {
      actions.push_back({Kind::end_session, entry.rank});
    } else if (!target.connected && entry.rank < rank_) {
      target.dial_at = TimePoint::min();
    }
  }
  epoch_ = roster.epoch;
  if (!epoch_) return;
  for (Other& target : others_) target.in_last_complete_roster = target.listed;
  other(0).in_last_complete_roster = epoch_->host;
}

void MembershipView::on_connected(int rank, std::uint64_t incarnation, TimePoint now) {
  Other& target = other(rank);
  if (!std::exchange(target.connected, true)) --missing_;
  target.met = incarnation;
  target.connected_at = now;
  target.dial_at = never;
  target.dial_failure.clear();
  held_rank_ = held_rank_ || rank == 0;
}

void MembershipView::on_disconnected(int rank, bool said_goodbye, TimePoint now) {
  Other& target = other(rank);
  if (!std::exchange(target.connected, false)) return;
  ++missing_;
  whole_ = false;
  if (rank == 0) epoch_.reset();
  // A rank that said goodbye is not dialled again until the host lists its replacement. Rank 0 is
  // dialled anyway, since its replacement has the same address.
  const bool gone = said_goodbye && rank != 0 && target.met == target.listed;
  if (!said_goodbye && target.met != target.in_last_complete_roster) target.met = 0;
  if (rank > rank_ || gone) return;
  // Sessions that end as soon as they start keep their backoff, or the pair would spin.
  if (now - target.connected_at >= longest_backoff) target.backoff = {};
  dial_again(target, now);
}

void MembershipView::on_dial_failed(int rank, const Refusal& refusal, TimePoint now,
                                    Actions& actions) {
  Other& target = other(rank);
  const auto close = [&](Errc code, const std::string& cause) {
    actions.push_back({Kind::close, rank, 0, cause, code});
  };
  // A wrong wire version from a rank other than 0 may come from an unrelated process that has that
  // member's old port, so it is retried. `incompatible` always comes from the member itself.
  const bool incompatible = refusal.code == RefusalCode::incompatible ||
                            (rank == 0 && refusal.code == RefusalCode::wire_version);
  if (refusal.code == RefusalCode::evicted) {
    close(Errc::evicted, cat("this member was evicted by rank ", rank));
  } else if (incompatible) {
    close(Errc::incompatible,
          cat("refused by rank ", rank, " at ", printable(target.address), ": ", refusal.text));
  } else if (rank == 0 && refusal.code == RefusalCode::rank_taken && held_rank_) {
    close(Errc::replaced,
          cat("this member was replaced while it was out of touch: ", refusal.text));
  } else {
    target.dial_failure = cat("last dial to ", printable(target.address), ": ", refusal.text);
    dial_again(target, now,
               refusal.code == RefusalCode::busy ? longest_backoff_if_busy : longest_backoff);
  }
}

void MembershipView::dial_again(Other& target, TimePoint now, Duration longest) {
  target.dial_at = now + std::min(target.backoff, longest);
  target.backoff = std::clamp(2 * target.backoff, first_backoff, longest);
}

bool MembershipView::expects(int rank, std::uint64_t incarnation) const {
  return others_[static_cast<std::size_t>(rank)].listed == incarnation;
}

const std::string& MembershipView::dial_failure(int rank) const {
  return others_[static_cast<std::size_t>(rank)].dial_failure;
}

}  // namespace manyworld::detail
