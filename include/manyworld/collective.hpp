// The operators and options of a world's collectives.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include "manyworld/dtype.hpp"
#include "manyworld/fwd.hpp"

namespace manyworld {

/// What each dtype has:
/// - integers of 8 to 64 bits: all but `average`; they wrap on overflow;
/// - float16, bfloat16, float32, float64: all but the `bit_` ones;
/// - complex64, complex128: `sum`, `product` and `average`;
/// - bool: all but `average`, where `sum` and `max` are "or", and `product` and `min` are "and".
///
/// New operators are only ever added at the end.
enum class ReduceOp : std::uint8_t { sum, product, min, max, average, bit_and, bit_or, bit_xor };

/// The enumerator's name, such as "sum".
MANYWORLD_API std::string_view to_string(ReduceOp op) noexcept;

struct CollectiveOptions {
  /// Acts as `cancel()` after this long, with `Errc::timeout`. Unset means no limit.
  std::optional<Duration> timeout{};
  /// GPU tensors are used once the work that is now in this stream has finished. The call itself
  /// does not wait for that. The results of a finished collective can be used on any stream.
  Stream stream{};
};

}  // namespace manyworld
