// Fuzzes the notes of a shrink: their decoder, and a caller's Agreement that is given them.
#include "harness.hpp"
#include "worlds/shrink/agreement.hpp"

namespace manyworld::detail::fuzz {
namespace {

constexpr int world_size = 3;

/// Each rank's incarnation is one more than its number.
Agreement calling_member(int rank) {
  Agreement agreement(rank, world_size, rank + 1);
  RankSet all(world_size);
  for (int other = 0; other < world_size; ++other) {
    all.add(other);
    if (other != rank) agreement.on_met(other, other + 1);
  }
  agreement.call({RankSet(world_size), 2}, all, all);
  return agreement;
}

void open_any_candidate(Agreement& agreement) {
  if (const SharedLineup lineup = agreement.candidate()) agreement.on_formed(*lineup);
}

}  // namespace

/// What rank 1 is told in a shrink that succeeds: each note after its sender and its length.
std::vector<Buffer> seeds() {
  std::vector<Agreement> members{calling_member(0), calling_member(1), calling_member(2)};
  ByteWriter input;
  for (int turn = 0; turn < 8 * world_size; ++turn) {
    const int from = turn % world_size;
    open_any_candidate(members[from]);
    members[from].send_notes([&](int to, const SharedShrinkNote& note) {
      members[to].on_note(from, note);
      if (to != 1) return;
      ByteWriter encoded;
      encode_shrink_note(encoded, *note, world_size);
      input.put(from == 0, text_of(encoded.bytes()));
    });
  }
  require(members[1].outcome() == Agreement::Outcome::settled, "the seed settles");
  return {copy_of(input.bytes())};
}

void test_one(ConstBytes input) {
  Agreement agreement = calling_member(1);
  for (ByteReader in(input); in.remaining() != 0;) {
    const int from = in.get<bool>() ? 0 : 2;
    const SharedShrinkNote note = decode_shrink_note(bytes_of(in.text()), world_size);
    if (!note) continue;
    agreement.on_note(from, note);
    open_any_candidate(agreement);
    const SharedLineup& joined = agreement.joined();
    require(!joined || (joined->lists(1, 2) && joined->ranks.count() >= 2),
            "a member settles only on a majority that it is in");
  }
}

}  // namespace manyworld::detail::fuzz
