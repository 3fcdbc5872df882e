// Pure core: the host's record of who holds which rank.
#include "worlds/membership/directory.hpp"

namespace manyworld::detail {

Directory::Directory(int size, std::uint64_t host_incarnation)
    : host_incarnation_(host_incarnation),
      holders_(static_cast<std::size_t>(size)),
      free_ranks_(holders_.size() - 1),
      epochs_(free_ranks_ == 0 ? 1 : 0) {}

bool Directory::may_claim(int rank, std::uint64_t incarnation) const {
  const std::uint64_t holder = holders_[static_cast<std::size_t>(rank)].incarnation;
  return holder == 0 || holder == incarnation;
}

void Directory::admit(const Roster::Entry& newcomer, Actions& actions) {
  Roster::Entry& holder = holders_[static_cast<std::size_t>(newcomer.rank)];
  if (holder.incarnation == 0) --free_ranks_;
  holder = newcomer;
  if (free_ranks_ == 0) ++epochs_;

  // The others hear first, so that they expect the newcomer by the time it dials them.
  announce({{newcomer}, epoch()}, newcomer.rank, actions);
  Roster everyone{{}, epoch()};
  for (const Roster::Entry& entry : holders_) {
    if (entry.incarnation != 0) everyone.entries.push_back(entry);
  }
  actions.push_back({newcomer.rank, std::move(everyone)});
}

void Directory::move(int rank, const std::string& address, Actions& actions) {
  Roster::Entry& holder = holders_[static_cast<std::size_t>(rank)];
  if (holder.incarnation == 0 || holder.address == address) return;
  holder.address = address;
  announce({{holder}, epoch()}, rank, actions);
}

void Directory::release(int rank, Actions& actions) {
  Roster::Entry& holder = holders_[static_cast<std::size_t>(rank)];
  if (holder.incarnation == 0) return;
  holder = {};
  if (free_ranks_++ == 0) announce({}, rank, actions);
}

std::optional<Epoch> Directory::epoch() const {
  if (free_ranks_ != 0) return {};
  return Epoch{host_incarnation_, epochs_};
}

void Directory::announce(const Roster& roster, int except_rank, Actions& actions) const {
  for (const Roster::Entry& entry : holders_) {
    if (entry.incarnation != 0 && entry.rank != except_rank)
      actions.push_back({entry.rank, roster});
  }
}

}  // namespace manyworld::detail
