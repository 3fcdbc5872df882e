// Roster: what the host tells a member about who holds which rank.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "link/wire.hpp"
#include "manyworld/status.hpp"

namespace manyworld::detail {

/// It may list only the ranks that have changed, so a rank that it omits is not known to be free.
struct Roster {
  struct Entry {
    int rank = 0;
    std::uint64_t incarnation = 0;
    /// Where higher ranks dial it.
    std::string address{};
  };

  std::vector<Entry> entries{};
  /// Set if the host now has a holder for every rank.
  std::optional<Epoch> epoch{};
};

void encode_roster(ByteWriter& out, const Roster& roster);
/// Empty if the bytes are malformed or name a rank outside 1 to `size` - 1.
std::optional<Roster> decode_roster(ByteReader& in, int size);

}  // namespace manyworld::detail
