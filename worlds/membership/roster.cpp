// Roster: what the host tells a member about who holds which rank.
#include "worlds/membership/roster.hpp"

namespace manyworld::detail {

void encode_roster(ByteWriter& out, const Roster& roster) {
  const Epoch epoch = roster.epoch.value_or(Epoch{});
  out.put(epoch.host, epoch.counter, static_cast<std::int32_t>(roster.entries.size()));
  for (const Roster::Entry& entry : roster.entries) {
    out.put(static_cast<std::int32_t>(entry.rank), entry.incarnation, entry.address);
  }
}

std::optional<Roster> decode_roster(ByteReader& in, int size) {
  Roster roster;
  const Epoch epoch{in.get<std::uint64_t>(), in.get<std::uint64_t>()};
  if (epoch.counter != 0) roster.epoch = epoch;
  const auto count = in.get<std::int32_t>();
  if (count >= size) return {};
  for (std::int32_t i = 0; i < count; ++i) {
    const Roster::Entry& entry = roster.entries.emplace_back(
        Roster::Entry{in.get<std::int32_t>(), in.get<std::uint64_t>(), std::string(in.text())});
    if (entry.rank < 1 || entry.rank >= size || entry.incarnation == 0) return {};
  }
  if (!in.ok()) return {};
  return roster;
}

}  // namespace manyworld::detail
