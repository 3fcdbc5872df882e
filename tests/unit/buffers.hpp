// Bytes for the tests of links.
#pragma once

#include <random>
#include <vector>

#include "link/wire.hpp"

namespace manyworld::detail {

using Buffer = std::vector<std::byte>;

inline Buffer random_bytes(std::size_t size) {
  std::mt19937 random(1);
  Buffer bytes(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

inline Buffer copy_of(ConstBytes bytes) { return {bytes.begin(), bytes.end()}; }

}  // namespace manyworld::detail
