// Lets pooled memory know whether the program has had it, since only then can work that the library
// knows nothing of still use it when it is dropped.
#pragma once

#include <functional>

#include "manyworld/tensor.hpp"

namespace manyworld::detail {

/// The deleter of such memory.
struct EndOfLoan {
  std::function<void(bool handed_over)> run;
  /// It is set while only the library has the memory, and only read from then on.
  bool handed_over = false;

  void operator()(void* /*memory*/) const { run(handed_over); }
};

/// Call it before the program gets `tensor`. It does nothing for other memory, and never blocks.
void hand_over(const Tensor& tensor) noexcept;

}  // namespace manyworld::detail
