// Converts runs of float16 and bfloat16 to float32 and back, rounding to the nearest even.
#pragma once

#include <cstddef>
#include <span>

namespace manyworld::detail {

/// The 16-bit side need not be aligned.
void widen_float16(std::span<float> to, const std::byte* from);
void widen_bfloat16(std::span<float> to, const std::byte* from);
void narrow_to_float16(std::byte* to, std::span<const float> from);
void narrow_to_bfloat16(std::byte* to, std::span<const float> from);

}  // namespace manyworld::detail
