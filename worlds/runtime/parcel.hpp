// Parcel: one incoming message, from its header until it is delivered, and the memory it lands in.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "gpu/memory.hpp"
#include "link/description.hpp"
#include "manyworld/backend.hpp"
#include "worlds/runtime/operations.hpp"

namespace manyworld::detail {

struct Parcel : Arrival {
  enum class Stage {
    offered,
    allocating,  ///< A worker gets its memory ready, after which the offer is accepted.
    moving,
    landed,
    converting,  ///< A worker copies it to where it is wanted.
    ready,       ///< Matched, and only waiting for its turn.
  };

  [[nodiscard]] RecvOp* op() const noexcept { return static_cast<RecvOp*>(receive); }
  /// Where the payload goes.
  [[nodiscard]] std::span<const Tensor> destination() const noexcept {
    return in_place ? op()->value.tensors : tensors;
  }

  /// Whether a `recv_into` with these buffers can take it.
  [[nodiscard]] bool fits(std::span<const Tensor> buffers) const noexcept;
  /// Both sides of a mismatch.
  [[nodiscard]] std::string describe_mismatch(std::span<const Tensor> buffers) const;
  /// Whether a payload that arrives on `side` can go straight into its `recv_into`'s buffers.
  [[nodiscard]] bool can_land_in_place(Device side) const noexcept;
  /// Whether all its tensors are wanted on `side`.
  [[nodiscard]] bool wanted_on(Device side) const noexcept;
  /// Whether `tensors` are on the devices where `recv` delivers them.
  [[nodiscard]] bool on_own_devices() const noexcept;
  /// For a payload that arrives in host memory: in place if it can. Throws Exception.
  void land_on_host(const Memory& memory);
  /// Moves the contents out.
  void fill(Message& message, Provenance& provenance);
  /// The inverse of `fill`.
  void refill(Message&& message, const Provenance& provenance);
  /// For reuse. The description keeps its memory.
  void reset() noexcept;

  Description description;
  Stage stage = Stage::offered;
  /// 0 if the payload came with the header.
  std::uint64_t offer = 0;
  Route route = Route::tcp;
  std::vector<Tensor> tensors;
  /// Which of the program's allocators made `tensors`, if one did. It is only compared.
  const Allocator* made_by = nullptr;
  /// The payload is, or will be, in the buffers of its `recv_into`.
  bool in_place = false;
  /// It counts against the limit on fetching ahead.
  bool prefetched = false;
  /// Nobody wants it, but its payload is still on the way.
  bool discarded = false;
  /// The sender asked too late, which counts after all if the match comes undone.
  bool withdraw_asked = false;
  PayloadCursor cursor;
  /// Set if its delivery is timed.
  TimePoint arrived = never;
};

}  // namespace manyworld::detail
