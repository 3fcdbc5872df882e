// IncomingMessage: one message from its header until it is delivered, and the memory it arrives in.
#pragma once

#include <string>
#include <vector>

#include "link/description.hpp"
#include "manyworld/backend.hpp"
#include "protocol/requests.hpp"

namespace manyworld::detail {

struct IncomingMessage : Arrival {
  /// An inlined or pushed message starts at `moving`. Being matched is no stage: it can come at
  /// any.
  enum class Stage {
    offered,
    allocating,  ///< A PlacementJob gets its memory ready. Then the offer is accepted.
    moving,      ///< Its payload is on the way.
    landed,      ///< Its payload is here, but maybe not where its receive wants it.
    copying,     ///< A PlacementJob copies it to there.
    ready,       ///< Matched, and waits only for earlier messages of its tag.
  };

  /// The receive that it is matched with, or null.
  [[nodiscard]] ReceiveRequest* request() const noexcept {
    return static_cast<ReceiveRequest*>(receive);
  }
  /// The same, but only if that is a `recv_into`.
  [[nodiscard]] ReceiveRequest* into_request() const noexcept {
    return receive != nullptr && request()->into ? request() : nullptr;
  }
  /// Where the payload goes.
  [[nodiscard]] std::span<const Tensor> destination() const noexcept {
    return in_place ? request()->message.tensors : tensors;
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
  /// Makes `tensors` on the heap, for a small payload. Throws Exception.
  void allocate_on_heap();
  /// Moves the contents out.
  void move_to(Message& message, Provenance& provenance);
  /// The inverse of `move_to`.
  void restore(Message&& message, const Provenance& provenance);
  /// For reuse. The description keeps its memory.
  void reset() noexcept;

  Description description;
  Stage stage = Stage::offered;
  /// 0 if the payload is inlined.
  std::uint64_t offer = 0;
  Route route = Route::tcp;
  std::vector<Tensor> tensors;
  /// As in Provenance.
  const Allocator* made_by = nullptr;
  TimePoint timed_from = never;
  /// The payload is, or will be, in the buffers of its `recv_into`.
  bool in_place = false;
  /// It came unasked, and its `cost` includes its payload. It gets its memory at its first chunk.
  bool pushed = false;
  /// It counts against the limit on fetching ahead.
  bool prefetched = false;
  /// Nobody wants it, but its payload is still on the way.
  bool discarded = false;
  /// The sender asked to withdraw it after it was matched. That counts if there is no memory for
  /// it.
  bool withdraw_asked = false;
  PayloadCursor cursor;
};

}  // namespace manyworld::detail
