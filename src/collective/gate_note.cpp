// What the gates of a world tell each other over their links.
#include "collective/gate_note.hpp"

#include <array>

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

using Kind = GateNote::Kind;

constexpr std::size_t max_cause_bytes = 2048;

bool read_entry(ByteReader& in, GateEntry& entry) {
  Signature& signature = entry.signature;
  signature = {in.get<CollectiveKind>(),
               {in.get<DTypeCode>(), in.get<std::uint8_t>(), in.get<std::uint16_t>()},
               in.get<ReduceOp>(),
               in.get<std::int32_t>(),
               in.get<std::uint64_t>()};
  entry.route_options = {in.get<bool>(), in.get<bool>()};
  if (signature.kind == CollectiveKind::all_to_all) {
    entry.sends = in.get<std::uint64_t>();
    entry.expects = in.get<std::uint64_t>();
    entry.balance = in.get<std::uint64_t>();
  }
  return signature.kind <= CollectiveKind::all_to_all;
}

bool read_cause(ByteReader& in, Cause& cause, int size) {
  cause.code = static_cast<Errc>(in.get<std::uint8_t>());
  cause.rank = in.get<std::int32_t>();
  cause.witness = in.get<std::int32_t>();
  cause.text = printable(in.text().substr(0, max_cause_bytes));
  // Other codes, such as `closed`, would mislead the program about its own process.
  constexpr std::array shared{Errc::timeout, Errc::cancelled, Errc::peer_left, Errc::mismatch};
  if (std::ranges::find(shared, cause.code) == shared.end()) cause.code = Errc::peer_lost;
  return cause.rank >= -1 && cause.rank < size && cause.witness >= 0 && cause.witness < size;
}

}  // namespace

std::string_view name_of(CollectiveKind kind) noexcept {
  constexpr std::array names{"barrier",    "broadcast", "reduce",         "all_reduce", "gather",
                             "all_gather", "scatter",   "reduce_scatter", "all_to_all"};
  return names[static_cast<std::size_t>(kind)];
}

std::string describe(const Signature& signature) {
  const CollectiveKind kind = signature.kind;
  std::string text = cat(name_of(kind), "(");
  if (kind != CollectiveKind::barrier) {
    if (kind != CollectiveKind::all_to_all) text += cat(signature.count, " x ");
    text += to_string(signature.dtype);
  }
  if (reduces(kind)) text += cat(", ", to_string(signature.op));
  if (has_root(kind)) text += cat(", root ", signature.root);
  return text + ")";
}

void encode_gate_note(ByteWriter& out, const GateNote& note) {
  out.put(note.kind, note.epoch, note.number);
  if (note.kind == Kind::enter) {
    const GateEntry& entry = note.entry;
    encode_call(out, entry.signature, entry.route_options);
    if (entry.signature.kind == CollectiveKind::all_to_all) {
      out.put(entry.sends, entry.expects, entry.balance);
    }
  } else if (note.kind == Kind::end) {
    const Cause& cause = note.cause;
    out.put(static_cast<std::uint8_t>(cause.code), cause.rank, cause.witness,
            std::string_view(cause.text).substr(0, max_cause_bytes));
  } else if (note.kind == Kind::group) {
    out.put(note.route);
  }
  out.put_raw(note.payload.data(), note.payload.size());
}

std::optional<GateNote> decode_gate_note(ConstBytes bytes, int size) {
  ByteReader in(bytes);
  GateNote note{in.get<Kind>(), in.get<std::uint64_t>(), in.get<std::uint64_t>()};
  bool valid = note.kind <= Kind::shrink;
  if (note.kind == Kind::enter) valid = read_entry(in, note.entry);
  if (note.kind == Kind::end) valid = read_cause(in, note.cause, size);
  if (note.kind == Kind::group) note.route = in.get<Route>();
  const bool has_payload = note.kind == Kind::enter || note.kind == Kind::group;
  // A shrink note grows with the world, and its own decoder checks its length.
  const bool fits =
      note.kind == Kind::shrink || in.remaining() <= (has_payload ? max_gate_payload_bytes : 0);
  if (!valid || !in.ok() || !fits) return {};
  note.payload = bytes.last(in.remaining());
  return note;
}

}  // namespace manyworld::detail
