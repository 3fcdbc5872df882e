// What the members of a world tell each other about shrinking it.
#include "worlds/shrink/shrink_note.hpp"

namespace manyworld::detail {
namespace {

/// Far from overflowing, and from anything that a program can reach.
constexpr std::uint64_t max_round = std::uint64_t{1} << 62U;

void put_ranks(ByteWriter& out, const RankSet& ranks, int size) {
  for (int rank = 0; rank < size; ++rank) out.put(ranks.has(rank));
}

RankSet get_ranks(ByteReader& in, int size) {
  RankSet ranks(size);
  for (int rank = 0; rank < size; ++rank) {
    if (in.get<bool>()) ranks.add(rank);
  }
  return ranks;
}

SharedLineup get_lineup(ByteReader& in, int size) {
  Lineup lineup{in.get<std::uint64_t>(), in.get<bool>(), RankSet(size)};
  for (int rank = 0; rank < size; ++rank) {
    if (lineup.incarnations.emplace_back(in.get<std::uint64_t>()) != 0) lineup.ranks.add(rank);
  }
  return std::make_shared<const Lineup>(std::move(lineup));
}

}  // namespace

std::uint64_t Lineup::digest() const {
  std::uint64_t digest = round;
  for (const std::uint64_t incarnation : incarnations) {
    digest = (digest ^ (digest >> 29U)) * 0x9e3779b97f4a7c15U + incarnation;
  }
  return digest;
}

void encode_shrink_note(ByteWriter& out, const ShrinkNote& note, int size) {
  out.put(note.incarnation, note.version, note.round, note.call, note.stage);
  out.put(note.latest != nullptr);
  if (note.latest) {
    out.put(note.latest->round, note.latest->shrunk);
    for (const std::uint64_t incarnation : note.latest->incarnations) out.put(incarnation);
  }
  if (note.round == 0) return;
  out.put(note.terms.min_size);
  put_ranks(out, note.terms.excluded, size);
  put_ranks(out, note.proposal, size);
}

SharedShrinkNote decode_shrink_note(ConstBytes bytes, int size) {
  ByteReader in(bytes);
  ShrinkNote note{in.get<std::uint64_t>(), in.get<std::uint64_t>()};
  note.round = in.get<std::uint64_t>();
  note.call = in.get<ShrinkNote::Call>();
  note.stage = in.get<ShrinkNote::Stage>();
  if (in.get<bool>()) note.latest = get_lineup(in, size);
  if (note.round != 0) {
    note.terms.min_size = in.get<std::int32_t>();
    note.terms.excluded = get_ranks(in, size);
    note.proposal = get_ranks(in, size);
  }
  const bool valid = note.call <= ShrinkNote::Call::refused &&
                     note.stage <= ShrinkNote::Stage::formed && note.highest_round() < max_round;
  if (!valid || !in.ok() || in.remaining() != 0) return nullptr;
  return std::make_shared<const ShrinkNote>(std::move(note));
}

}  // namespace manyworld::detail
