// Placement: the part of a receive that can block, such as allocating, waiting for a stream or
// copying. It runs on a worker, with its own copy of all that it needs.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "gpu/memory.hpp"

namespace manyworld::detail {

/// Its calls throw Exception.
struct Placement {
  /// Makes the tensors for a payload that will arrive on `side`. They are the allocator's, if that
  /// is set, which it is only if they can be delivered as they are.
  [[nodiscard]] std::vector<Tensor> make_landing(Device side) const;
  /// Copies what has `landed` to where it is wanted, and returns those tensors.
  [[nodiscard]] std::vector<Tensor> finish() const;

  const Memory& memory;
  /// With the devices where `recv` delivers them.
  std::vector<TensorSpec> specs;
  std::vector<Tensor> landed{};
  std::shared_ptr<const Allocator> allocator{};
  /// Those of a `recv_into`, and when the GPU is done with them.
  std::optional<std::vector<Tensor>> buffers{};
  std::shared_ptr<const GpuEvent> buffers_free{};
};

}  // namespace manyworld::detail
