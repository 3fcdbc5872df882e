// Fuzzes the notes about collectives: their decoder, and a gate that is fed whatever decodes.
//
// An input is the gate's rank, and then a script of the member's own calls and its peers' notes.
#include "collective/gate.hpp"
#include "harness.hpp"

namespace manyworld::detail::fuzz {
namespace {

constexpr int world_size = 3;
using Kind = GateNote::Kind;

enum class Step : std::uint8_t { note, join_or_part, begin, regroup, stop, enter, finish, count };

std::uint64_t incarnation_of(int rank) { return 10U + static_cast<unsigned>(rank); }

Buffer encoded(const GateNote& note) {
  ByteWriter out;
  encode_gate_note(out, note);
  return copy_of(out.bytes());
}

std::optional<GateNote> decode(ConstBytes bytes) {
  const AllocationBound bound(1024 + 32 * bytes.size());
  return decode_gate_note(bytes, world_size);
}

class Script {
 public:
  explicit Script(int rank) : rank_(rank), gate_(rank, world_size, incarnation_of(rank)) {}

  void play(Step step, ByteReader& in) {
    const auto choice = in.get<std::uint8_t>();
    const int peer = (rank_ + 1 + choice % (world_size - 1)) % world_size;
    if (step == Step::note) hear(peer, bytes_of(in.text()));
    if (step == Step::join_or_part) joined(peer) ? part(peer) : join(peer);
    if (step == Step::begin) gate_.begin(actions_);
    if (step == Step::regroup) gate_.regroup(actions_);
    if (step == Step::stop) gate_.stop({Errc::cancelled, rank_, "stopped"}, actions_);
    if (step == Step::enter) enter(choice);
    if (step == Step::finish) finish();
    check();
  }

  [[nodiscard]] std::uint64_t epoch() const { return gate_.epoch(); }
  /// What the gate last said, which a seed can echo.
  [[nodiscard]] const GateNote& last_said() const { return last_said_; }

 private:
  bool& joined(int rank) { return joined_.at(static_cast<std::size_t>(rank)); }

  void join(int peer) {
    joined(peer) = true;
    gate_.on_joined(peer, incarnation_of(peer), actions_);
  }

  void part(int peer) {
    joined(peer) = false;
    gate_.on_parted(peer, {Errc::peer_lost, peer, "lost"}, actions_);
  }

  void hear(int peer, ConstBytes bytes) {
    const std::optional<GateNote> note = decode(bytes);
    if (!note) return;
    require(harmless(note->cause.text), "a peer's text is made harmless");
    const Buffer once = encoded(*note);
    const std::optional<GateNote> again = decode(once);
    const bool clipped = note->cause.text.size() > 1024;
    require(again && (clipped || encoded(*again) == once), "a note round-trips");
    if (joined(peer) && !gate_.on_note(peer, *note, actions_)) part(peer);
  }

  void enter(std::uint8_t choice) {
    if (gate_.state() != Gate::State::open || std::exchange(entered_, true)) return;
    const std::array<Gate::Share, world_size> shares{};
    const Signature call{choice % 2 == 0 ? CollectiveKind::barrier : CollectiveKind::all_to_all};
    gate_.enter(call, {true, false}, shares, actions_);
  }

  void finish() {
    if (!gate_.passed()) return;
    for (int rank = 0; rank < world_size; ++rank) {
      require(rank == rank_ || gate_.payload(rank).size() <= max_gate_payload_bytes,
              "every rank's payload is there, and bounded");
    }
    entered_ = false;
    gate_.finish(actions_);
  }

  void check() {
    const bool open = gate_.state() == Gate::State::open;
    if (!open || std::exchange(epoch_seen_, gate_.epoch()) != gate_.epoch()) entered_ = false;
    require(!gate_.passed() || (open && gate_.awaited().empty()), "only an open gate is passed");
    require(harmless(gate_.cause().text), "a cause is harmless text");
    for (const Gate::Action& action : std::exchange(actions_, {})) {
      require(action.to_rank != rank_ && joined(action.to_rank), "notes go only to sessions");
      require(decode(encoded(action.note)).has_value(), "no peer makes us break the protocol");
      last_said_ = action.note;
    }
  }

  int rank_;
  Gate gate_;
  Gate::Actions actions_;
  std::array<bool, world_size> joined_{};
  bool entered_ = false;
  std::uint64_t epoch_seen_ = 0;
  GateNote last_said_;
};

/// Writes a script while it plays it, since notes must name the roster and the epoch.
class Recorder {
 public:
  explicit Recorder(std::uint8_t rank) : script(rank) { out.put(rank); }

  void add(Step step, std::uint8_t peer = 0, const std::optional<Buffer>& note = {}) {
    out.put(step);
    const std::size_t start = out.size();
    out.put(peer);
    if (note) out.put(text_of(*note));
    ByteReader in(out.bytes().subspan(start));
    script.play(step, in);
  }

  Script script;
  ByteWriter out;
};

}  // namespace

std::vector<Buffer> seeds() {
  Recorder member(1);
  for (const std::uint8_t peer : {0, 1}) member.add(Step::join_or_part, peer);
  member.add(Step::begin);
  const std::uint64_t roster = member.script.last_said().number;
  member.add(Step::note, 1, encoded({Kind::open, 7, 0}));
  member.add(Step::enter);
  const GateNote entry = member.script.last_said();
  for (const std::uint8_t peer : {0, 1}) member.add(Step::note, peer, encoded(entry));
  member.add(Step::finish);
  require(member.script.epoch() == 7 && entry.kind == Kind::enter, "the seed opens an epoch");
  member.add(Step::note, 0, encoded({Kind::end, 7, 1, {}, {Errc::timeout, 2, "late", 2}}));
  member.add(Step::regroup);

  Recorder host(0);
  for (const std::uint8_t peer : {0, 1}) host.add(Step::join_or_part, peer);
  host.add(Step::begin);
  host.add(Step::note, 0, encoded({Kind::ask, 0, roster}));
  host.add(Step::note, 1, encoded({Kind::ask, 0, roster}));
  require(host.script.epoch() != 0, "the host's seed opens an epoch");
  host.add(Step::note, 0, encoded({Kind::confirm, host.script.epoch(), 0}));
  host.add(Step::note, 1, encoded({Kind::group, host.script.epoch(), 0}));
  return {copy_of(member.out.bytes()), copy_of(host.out.bytes())};
}

void test_one(ConstBytes input) {
  ByteReader in(input);
  Script script(in.get<std::uint8_t>() % world_size);
  while (in.remaining() != 0) {
    script.play(static_cast<Step>(in.get<std::uint8_t>() % static_cast<int>(Step::count)), in);
  }
}

}  // namespace manyworld::detail::fuzz
