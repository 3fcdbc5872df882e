// The promises of `shrink`, checked against what the programs of a Cluster see.
#include "checks.hpp"

namespace manyworld::detail::sim {
namespace {

constexpr std::string_view one_group = "one group at a time";

}  // namespace

void Checks::watch(Cluster& cluster, bool majorities) {
  cluster_ = &cluster;
  majorities_ = majorities;
}

bool Checks::goes_on(const Lineup& lineup) const {
  return std::ranges::all_of(lineup.incarnations, [&](std::uint64_t incarnation) {
    if (incarnation == 0) return true;
    const Process& member = process_of(incarnation);
    return member.alive && member.joined != nullptr && *member.joined->lineup == lineup;
  });
}

bool Checks::is_open_everywhere(const Process& process) const {
  return std::ranges::count_if(cluster_->processes(), [&](const Process& each) {
           return each.alive && each.gate.state() == Gate::State::open &&
                  each.gate.epoch() == process.gate.epoch();
         }) == cluster_->size();
}

void Checks::check_groups() {
  if (!majorities_) return;
  const Lineup* shrunk = nullptr;
  bool whole = false;
  for (const Process& each : cluster_->processes()) {
    if (!each.alive) continue;
    whole = whole || (each.rank == 0 && is_open_everywhere(each));
    const Lineup* own = each.joined != nullptr ? each.joined->lineup.get() : nullptr;
    if (own == nullptr || (shrunk != nullptr && *own == *shrunk) || !goes_on(*own)) continue;
    require(shrunk == nullptr, one_group, "two shrunk worlds go on");
    shrunk = own;
  }
  require(!whole || shrunk == nullptr, one_group, "the original and a shrunk world both go on");
}

bool Checks::is_known_as_restarted(const Process& member) const {
  return std::ranges::any_of(member.elders, [&](const Process* elder) {
    // The member takes the word of whichever process it meets in that rank.
    const auto stands_in = [&](const Process& each) {
      return &each != elder && each.rank == elder->rank && (member.has_met & each.bit()) != 0;
    };
    return elder->alive && !elder->replaced &&
           std::ranges::none_of(cluster_->processes(), stands_in);
  });
}

void Checks::check_members(const Lineup& lineup) {
  bool restarted = false;
  for (const std::uint64_t incarnation : lineup.incarnations) {
    if (incarnation == 0) continue;
    const Process& member = process_of(incarnation);
    const bool known_as_restarted = is_known_as_restarted(member);
    // In a world of two, a restarted rank that meets nobody who calls can hear of nothing.
    require(
        !known_as_restarted || member.was_in_an_epoch || (!majorities_ && cluster_->size() == 2),
        "a restarted rank counts only after a regroup", "rank ", member.rank, " is in a world");
    restarted = restarted || known_as_restarted;
  }
  counts_.with_a_restarted_rank += restarted ? 1 : 0;
}

bool Checks::continues_last(const Lineup& lineup) const {
  bool last_is_gone = true;
  bool formed_anew = false;
  for (int rank = 0; rank < cluster_->size(); ++rank) {
    const std::uint64_t member = lineup.incarnations[static_cast<std::size_t>(rank)];
    const std::uint64_t before = last_->incarnations[static_cast<std::size_t>(rank)];
    if (last_->lists(rank, member)) return true;
    last_is_gone =
        last_is_gone && (before == 0 || !process_of(before).alive || process_of(before).replaced);
    formed_anew = formed_anew || (member > static_cast<std::uint64_t>(cluster_->size()) &&
                                  !process_of(member).was_in_an_epoch);
  }
  // Once nobody is left who knew the world without them, new processes are taken for its first.
  return last_is_gone && formed_anew;
}

void Checks::on_outcome(const Process& process) {
  counts_.left_out += process.outcome == Agreement::Outcome::left_out ? 1 : 0;
  counts_.mismatches += process.outcome == Agreement::Outcome::mismatch ? 1 : 0;
  if (process.outcome != Agreement::Outcome::settled) return;
  const SharedLineup& lineup = process.joined->lineup;
  require(!majorities_ || 2 * lineup->ranks.count() > cluster_->size(), one_group,
          "a minority has a world");
  if (!goes_on(*lineup)) return;
  check_members(*lineup);
  check_groups();
  // Two groups that share no process would be a fork, even if one has stopped by now.
  require(!last_ || !majorities_ || continues_last(*lineup), one_group,
          "a world shares no process with the one before");
  last_ = lineup;

  ++counts_.worlds;
  counts_.without_rank_0 += lineup->ranks.has(0) ? 0 : 1;
  counts_.shrunk_again += process.results.size() > 1 ? 1 : 0;
  const auto lingers = [](const Process& each) { return each.alive && each.replaced; };
  counts_.beside_a_replaced_process += std::ranges::any_of(cluster_->processes(), lingers) ? 1 : 0;
}

void Checks::on_epoch(const Process& process) {
  if (process.rank == 0) {
    ++counts_.epochs;
    last_ = process.agreement.latest();
    process_of(process.incarnation).was_in_an_epoch = true;
    for (const Pipe* pipe : process.original->incoming) {
      if (pipe != nullptr) pipe->from->process->was_in_an_epoch = true;
    }
  }
  check_groups();
}

void Checks::on_sum(const Member& member) {
  ++counts_.sums;
  for (const Lineup* share : member.shares) {
    require(share == nullptr || *share == *member.lineup, "no sum mixes two rosters", "rank ",
            member.process->rank, " has a share from a member of another");
  }
}

}  // namespace manyworld::detail::sim
