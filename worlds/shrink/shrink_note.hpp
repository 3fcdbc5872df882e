// What the members of a world tell each other about shrinking it. All ranks are the original's.
#pragma once

#include <algorithm>
#include <memory>

#include "link/wire.hpp"
#include "worlds/shrink/rank_set.hpp"

namespace manyworld::detail {

/// The members that go on together: the whole world, or what a shrink left of it.
struct Lineup {
  /// Later lineups have higher rounds. 0 is the world as it first formed.
  std::uint64_t round = 0;
  bool shrunk = false;
  RankSet ranks{};
  /// By rank; 0 for one that is not in `ranks`.
  std::vector<std::uint64_t> incarnations{};

  [[nodiscard]] bool lists(int rank, std::uint64_t incarnation) const {
    return incarnations[static_cast<std::size_t>(rank)] == incarnation && incarnation != 0;
  }
  /// The same on every member, and as good as unique.
  [[nodiscard]] std::uint64_t digest() const;

  friend bool operator==(const Lineup&, const Lineup&) = default;
};
using SharedLineup = std::shared_ptr<const Lineup>;

/// What all callers must agree on.
struct ShrinkTerms {
  RankSet excluded{};
  std::int32_t min_size = 0;

  friend bool operator==(const ShrinkTerms&, const ShrinkTerms&) = default;
};

/// All of one member's state that the others need, so each note replaces those before it.
struct ShrinkNote {
  /// The numbers of both are on the wire.
  enum class Call : std::uint8_t {
    none,
    pending,
    refused,  ///< Its call in `round` failed, because two callers' terms differ.
  };
  /// How far the new world of `round` and `proposal` has got on this member.
  enum class Stage : std::uint8_t {
    none,
    agreed,
    open,    ///< It exists, and can be dialled.
    formed,  ///< It has a session with every other rank.
  };

  std::uint64_t incarnation = 0;
  /// Notes travel on several sessions, so one can overtake another.
  std::uint64_t version = 0;
  /// The newest lineup that it knows to have been settled; null if it knows of none.
  SharedLineup latest{};

  std::uint64_t round = 0;
  Call call = Call::none;
  Stage stage = Stage::none;
  ShrinkTerms terms{};
  /// The ranks with which it would go on. Within a round it only gets smaller.
  RankSet proposal{};

  [[nodiscard]] std::uint64_t highest_round() const {
    return std::max(round, latest ? latest->round : 0);
  }
};
using SharedShrinkNote = std::shared_ptr<const ShrinkNote>;

/// `size` is that of the original world.
void encode_shrink_note(ByteWriter& out, const ShrinkNote& note, int size);
/// Null if the bytes are malformed.
SharedShrinkNote decode_shrink_note(ConstBytes bytes, int size);

}  // namespace manyworld::detail
