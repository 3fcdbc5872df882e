// CollectiveCall: the checked arguments of one collective, and which of them passes between which
// ranks.
#pragma once

#include <vector>

#include "collective/gate_note.hpp"
#include "gpu/memory.hpp"

namespace manyworld::detail {

/// The arguments as they were given. A tensor that is used in place is in both lists.
struct CollectiveRequest {
  CollectiveKind kind = CollectiveKind::barrier;
  std::span<const Tensor> inputs{};
  std::span<const Tensor> outputs{};
  int root = 0;
  ReduceOp op = ReduceOp::sum;
};

struct CollectiveCall {
  CollectiveCall() = default;
  /// Throws Exception, naming the argument that is wrong.
  CollectiveCall(const CollectiveRequest& request, int rank, int size);

  /// Whether every tensor that has elements is on `side`.
  [[nodiscard]] bool all_on(Device side) const;

  Signature signature;
  /// As in GroupCall's table.
  std::vector<Tensor> inputs;
  std::vector<Tensor> outputs;
  /// The tensors' sizes. Do not use its pointers: `Staged::memory` gives those that are safe.
  GroupCall sizes;
  /// The GPU that some of them have elements on, or null.
  const Gpu* gpu = nullptr;
};

/// Which input goes to `peer`, or which output takes what comes from it; -1 for none. For this
/// rank itself, they give its own contribution and where that belongs.
int input_for(const GroupCall& call, int peer) noexcept;
int output_for(const GroupCall& call, int peer) noexcept;
/// The memory of those, which is empty if there is none.
Bytes outgoing(const GroupCall& call, int peer) noexcept;
Bytes incoming(const GroupCall& call, int peer) noexcept;
/// The size in bytes of the largest input or output.
std::size_t largest_piece(const GroupCall& call) noexcept;

/// A call's tensors as contiguous memory on one side. Tensors that are elsewhere or strided are
/// copied, and so are inputs that an output would overwrite too early. It throws Exception, and
/// blocks if a GPU is involved.
class Staged {
 public:
  Staged(const CollectiveCall& call, int rank, Device side, const Memory& memory);

  [[nodiscard]] const GroupCall& memory() const noexcept { return copy_ ? *copy_ : call_.sizes; }
  /// Copies the outputs to where they were wanted.
  void write_back() const;

 private:
  GroupCall& editable();

  const CollectiveCall& call_;
  std::optional<GroupCall> copy_;
  std::vector<Tensor> inputs_;
  /// Each output's copy, and the output.
  std::vector<std::pair<Tensor, Tensor>> outputs_;
};

}  // namespace manyworld::detail
