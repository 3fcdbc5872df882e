// A quick look at a large GPU buffer that a transfer may be writing.
#pragma once

#include <cstdint>

#include "manyworld/tensor.hpp"

namespace manyworld::test {

/// The first four bytes of a contiguous tensor. Those of a `numbered` one are its number.
inline std::int32_t first_word(const Tensor& tensor) {
  const Tensor copy = Tensor::borrow(tensor.data(), {1}, int32, {}, tensor.device()).to({});
  return copy.values<std::int32_t>().front();
}

}  // namespace manyworld::test
