// PayloadCursor: a walk over the memory of a payload.
#pragma once

#include <algorithm>
#include <span>

#include "link/wire.hpp"
#include "manyworld/tensor.hpp"

namespace manyworld::detail {

/// A position in the packed bytes of some contiguous tensors.
class PayloadCursor {
 public:
  /// The next run of at most `limit` bytes; empty at the end.
  Bytes peek(std::span<const Tensor> tensors, std::size_t limit) noexcept {
    while (index_ < tensors.size() && offset_ == tensors[index_].nbytes()) {
      ++index_;
      offset_ = 0;
    }
    if (index_ == tensors.size()) return {};
    const Tensor& tensor = tensors[index_];
    return {static_cast<std::byte*>(tensor.data()) + offset_,
            std::min(limit, tensor.nbytes() - offset_)};
  }
  void advance(std::size_t bytes) noexcept {
    offset_ += bytes;
    passed_ += bytes;
  }
  [[nodiscard]] std::size_t passed() const noexcept { return passed_; }

 private:
  std::size_t index_ = 0;
  std::size_t offset_ = 0;
  std::size_t passed_ = 0;
};

}  // namespace manyworld::detail
