// Pure core: the host's record of who holds which rank.
//
// It does not decide who is alive. A rank is freed only when the host's own session with its holder
// ends.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "worlds/membership/roster.hpp"

namespace manyworld::detail {

class Directory {
 public:
  struct Announcement {
    int to_rank;
    Roster roster;
  };
  using Actions = std::vector<Announcement>;

  Directory(int size, std::uint64_t host_incarnation);

  /// True if the rank is free, or if this same incarnation holds it and is reconnecting.
  [[nodiscard]] bool may_claim(int rank, std::uint64_t incarnation) const;
  void admit(const Roster::Entry& newcomer, Actions& actions);
  /// The holder of a rank is to be dialled at another address. The epoch stays.
  void move(int rank, const std::string& address, Actions& actions);
  void release(int rank, Actions& actions);

  [[nodiscard]] std::optional<Epoch> epoch() const;

 private:
  void announce(const Roster& roster, int except_rank, Actions& actions) const;

  std::uint64_t host_incarnation_;
  /// By rank; an incarnation of 0 means free. The host's own is unused.
  std::vector<Roster::Entry> holders_;
  std::size_t free_ranks_;
  std::uint64_t epochs_ = 0;
};

}  // namespace manyworld::detail
