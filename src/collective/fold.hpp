// Fold: combines another rank's values with this one's as they arrive, so that they need no buffer.
#pragma once

#include <algorithm>
#include <array>

#include "channel/group.hpp"

namespace manyworld::detail {

/// For a reduction over two ranks.
class Fold {
 public:
  Fold(const Reducer& reducer, int own_rank) noexcept
      : reducer_(reducer), own_first_(own_rank == 0) {}

  /// `next` are the other rank's bytes for the memory at `own`. They may start and end anywhere in
  /// an element, but each call goes on where the last one stopped.
  void take(std::byte* own, ConstBytes next) noexcept {
    const std::size_t element = reducer_.element_bytes;
    if (carried_ != 0) {
      const std::size_t count = std::min(element - carried_, next.size());
      carry(next.first(count));
      if (carried_ < element) return;
      own += count;
      next = next.subspan(count);
      combine(own - element, carry_.data(), 1);
      carried_ = 0;
    }
    const std::size_t count = next.size() / element;
    combine(own, next.data(), count);
    carry(next.subspan(count * element));
  }

 private:
  void carry(ConstBytes bytes) noexcept {
    std::ranges::copy(bytes, carry_.data() + carried_);
    carried_ += bytes.size();
  }
  void combine(std::byte* own, const std::byte* other, std::size_t count) const noexcept {
    const std::array<const std::byte*, 2> by_rank{own_first_ ? own : other,
                                                  own_first_ ? other : own};
    reducer_.combine(own, by_rank, count, 2);
  }

  Reducer reducer_;
  bool own_first_;
  /// The start of an element. The largest is a complex128.
  std::array<std::byte, 16> carry_{};
  std::size_t carried_ = 0;
};

}  // namespace manyworld::detail
