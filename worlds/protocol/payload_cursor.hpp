// PayloadCursor: a walk over the memory of a payload.
#pragma once

#include <algorithm>
#include <span>

#include "core/layout.hpp"
#include "link/wire.hpp"
#include "manyworld/tensor.hpp"

namespace manyworld::detail {

/// A position in the packed bytes of some tensors, each of which is contiguous or blocks. It holds
/// no address, so copies of the tensors can take their place at any time.
class PayloadCursor {
 public:
  /// The next run of at most `limit` bytes; empty at the end.
  Bytes peek(std::span<const Tensor> tensors, std::size_t limit) noexcept {
    while (index_ < tensors.size() && offset_ >= tensors[index_].nbytes()) {
      offset_ -= tensors[index_++].nbytes();
    }
    if (index_ == tensors.size()) return {};
    const Tensor& tensor = tensors[index_];
    const Bytes run = tensor.is_blocks() ? run_at(tensor, offset_)
                                         : Bytes(static_cast<std::byte*>(tensor.data()) + offset_,
                                                 tensor.nbytes() - offset_);
    return run.first(std::min(limit, run.size()));
  }
  /// The runs of the next `limit` bytes, or as many of them as `runs` has room for.
  [[nodiscard]] std::span<Bytes> peek_many(std::span<const Tensor> tensors, std::size_t limit,
                                           std::span<Bytes> runs) const noexcept {
    PayloadCursor ahead = *this;
    std::size_t count = 0;
    for (; count < runs.size() && limit != 0; ++count) {
      runs[count] = ahead.peek(tensors, limit);
      if (runs[count].empty()) break;
      ahead.advance(runs[count].size());
      limit -= runs[count].size();
    }
    return runs.first(count);
  }
  /// It may pass several runs.
  void advance(std::size_t bytes) noexcept {
    offset_ += bytes;
    passed_ += bytes;
  }
  [[nodiscard]] std::size_t passed() const noexcept { return passed_; }

 private:
  std::size_t index_ = 0;
  /// From the start of that tensor.
  std::size_t offset_ = 0;
  std::size_t passed_ = 0;
};

}  // namespace manyworld::detail
