// Parcel: one incoming message, from its header until it is delivered, and the memory it lands in.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/buffer_pool.hpp"
#include "link/description.hpp"
#include "worlds/operations.hpp"

namespace manyworld::detail {

struct Parcel : Arrival {
  enum class Stage {
    offered,
    allocating,  ///< A worker runs the allocator, after which the offer is accepted.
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
  /// Chooses the receive's own buffers if it can, and otherwise allocates. Throws Exception.
  void land(BufferPool& pool);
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
};

/// Runs the program's allocator, and checks what it returns. Throws Exception.
std::vector<Tensor> run_allocator(const Allocator& allocator, std::span<const TensorSpec> specs);

void copy_tensors(std::span<const Tensor> to, std::span<const Tensor> from) noexcept;

}  // namespace manyworld::detail
