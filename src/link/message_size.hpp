// The sizes of a message that have limits, and the error text for exceeding one.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "manyworld/tensor.hpp"

namespace manyworld::detail {

/// How large one message is, or may be.
struct MessageSize {
  std::size_t bytes = 0;
  std::size_t tensors = 0;
  /// Of the tensor that has the most.
  std::size_t dimensions = 0;
  std::size_t metadata_bytes = 0;

  [[nodiscard]] bool within(const MessageSize& limits) const noexcept {
    return bytes <= limits.bytes && tensors <= limits.tensors && dimensions <= limits.dimensions &&
           metadata_bytes <= limits.metadata_bytes;
  }
};

/// `bytes` saturates at SIZE_MAX. Views with a stride of 0 can reach that with very little memory.
inline MessageSize size_of(std::string_view metadata, std::span<const Tensor> tensors) noexcept {
  MessageSize size{.tensors = tensors.size(), .metadata_bytes = metadata.size()};
  for (const Tensor& tensor : tensors) {
    size.bytes += std::min(tensor.nbytes(), SIZE_MAX - size.bytes);
    size.dimensions = std::max(size.dimensions, tensor.shape().size());
  }
  return size;
}

/// Names the option that `size` goes beyond, as `whose` option; empty if there is none.
std::string describe_excess(const MessageSize& size, const MessageSize& limits,
                            std::string_view whose);

}  // namespace manyworld::detail
