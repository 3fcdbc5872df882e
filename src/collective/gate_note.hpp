// What the gates of a world tell each other over their links.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "channel/group.hpp"
#include "manyworld/backend.hpp"
#include "manyworld/error.hpp"

namespace manyworld::detail {

/// What all ranks must agree on. Fields that a kind does not have keep their defaults.
struct Signature {
  CollectiveKind kind = CollectiveKind::barrier;
  DType dtype{};
  ReduceOp op = ReduceOp::sum;
  std::int32_t root = 0;
  /// The elements of each tensor, except in an all_to_all.
  std::uint64_t count = 0;

  friend bool operator==(const Signature&, const Signature&) = default;
};

/// Such as "all_reduce".
std::string_view name_of(CollectiveKind kind) noexcept;
/// Such as "reduce(4 x float32, sum, root 1)".
std::string describe(const Signature& signature);

constexpr bool reduces(CollectiveKind kind) noexcept {
  using enum CollectiveKind;
  return kind == reduce || kind == all_reduce || kind == reduce_scatter;
}
constexpr bool has_root(CollectiveKind kind) noexcept {
  using enum CollectiveKind;
  return kind == broadcast || kind == reduce || kind == gather || kind == scatter;
}

/// The routes that a rank can use for a collective, besides the default one. A collective takes one
/// only if every rank offers it.
struct RouteOptions {
  /// Its payload came with its entry.
  bool inlined = false;
  bool nccl = false;
};

/// A rank's entry into a collective, as one other rank gets it.
struct GateEntry {
  Signature signature{};
  RouteOptions route_options{};
  /// In an all_to_all: the elements that it sends to that rank, and expects from it.
  std::uint64_t sends = 0;
  std::uint64_t expects = 0;
  /// These add up to zero over all ranks if every pair agrees on its sizes.
  std::uint64_t balance = 0;
};

/// Why an epoch ended.
struct Cause {
  Errc code = Errc::internal;
  /// The rank that is to blame, or -1.
  std::int32_t rank = -1;
  std::string text{};
  /// The rank that saw it first.
  std::int32_t witness = -1;
};

struct GateNote {
  /// The numbers are on the wire.
  enum class Kind : std::uint8_t {
    ask,       ///< To the host. `epoch` is the last one that it opened, and `number` the roster.
    withdraw,  ///< To the host: the ask no longer stands. `number` counts the sender's losses.
    open,      ///< From the host. `number` is that of the last withdraw that it got.
    enter,     ///< Collective `number`, with `entry` and `payload`.
    confirm,   ///< The sender's group has run collective `number`.
    end,       ///< The sender will not finish collective `number`, for `cause`. Epoch 0 is none.
    group,     ///< `payload` is for the group on `route`.
    shrink,    ///< `payload` is for the agreement behind `shrink`.
  };

  Kind kind = Kind::ask;
  std::uint64_t epoch = 0;
  std::uint64_t number = 0;
  GateEntry entry{};
  Cause cause{};
  Route route = Route::tcp;
  /// It is not owned.
  ConstBytes payload{};
};

inline constexpr std::size_t max_gate_payload_bytes = std::size_t{32} << 10U;

/// The part of an `enter` note that every kind of collective has.
template <class Sink>
void encode_call(FieldWriter<Sink>& out, const Signature& call, RouteOptions route_options) {
  out.put(call.kind, call.dtype.code, call.dtype.bits, call.dtype.lanes, call.op, call.root,
          call.count, route_options.inlined, route_options.nccl);
}

void encode_gate_note(ByteWriter& out, const GateNote& note);
/// Empty if the bytes are malformed, or name a rank that a world of `size` lacks.
std::optional<GateNote> decode_gate_note(ConstBytes bytes, int size);

}  // namespace manyworld::detail
