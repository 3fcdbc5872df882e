// What the fuzz targets share. Each defines `seeds` and `test_one`; scripts/fuzz builds them.
#pragma once

#include <cstddef>
#include <string_view>
#include <vector>

#include "link/wire.hpp"

namespace manyworld::detail::fuzz {

using Buffer = std::vector<std::byte>;

/// Valid inputs to start from. The real encoders make them, so they follow the wire format.
std::vector<Buffer> seeds();
void test_one(ConstBytes input);

/// Aborts, so that libFuzzer keeps the input, unless the invariant holds.
void require(bool holds, const char* invariant);

Buffer copy_of(ConstBytes bytes);
ConstBytes bytes_of(std::string_view text);
std::string_view text_of(ConstBytes bytes);
/// Whether `text` is one line of valid UTF-8 with no control character.
bool harmless(std::string_view text);

/// Requires that this scope allocates at most `bytes` in all. Scopes do not nest.
class AllocationBound {
 public:
  explicit AllocationBound(std::size_t bytes);
  AllocationBound(const AllocationBound&) = delete;
  AllocationBound& operator=(const AllocationBound&) = delete;
  ~AllocationBound();

 private:
  std::size_t bound_;
};

}  // namespace manyworld::detail::fuzz
