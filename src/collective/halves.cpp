// Converts runs of float16 and bfloat16 to float32 and back.
#include "collective/halves.hpp"

#include <bit>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace manyworld::detail {
namespace {

std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }

/// Without a branch, which would keep the loop from being vectorised.
std::uint32_t choose(bool condition, std::uint32_t yes, std::uint32_t no) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

constexpr std::uint32_t float_infinity = 0x7f800000U;

struct BFloat16 {
  static float widen(std::uint16_t stored) { return float_of(std::uint32_t{stored} << 16U); }
  static std::uint16_t narrow(float value) {
    const std::uint32_t bits = bits_of(value);
    const std::uint32_t nearest_even = (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
    return static_cast<std::uint16_t>(
        choose((bits & 0x7fffffffU) > float_infinity, 0x7fc0, nearest_even));
  }
};

struct Float16 {
  /// The difference of the two exponent biases, in float32's exponent field.
  static constexpr std::uint32_t rebias = (127U - 15U) << 23U;
  /// In 0.5 + x, the last bit of a float32 is worth the same as that of a subnormal float16.
  static constexpr float subnormal_anchor = 0.5F;

  static float widen(std::uint16_t stored) {
    const std::uint32_t magnitude = stored & 0x7fffU;
    const std::uint32_t normal = (magnitude << 13U) + rebias;
    const std::uint32_t subnormal =
        bits_of(float_of(bits_of(subnormal_anchor) + magnitude) - subnormal_anchor);
    const std::uint32_t finite = choose(magnitude < 0x400U, subnormal, normal);
    return float_of(((stored & 0x8000U) << 16U) |
                    choose(magnitude >= 0x7c00U, normal | float_infinity, finite));
  }
  static std::uint16_t narrow(float value) {
    const std::uint32_t magnitude = bits_of(value) & 0x7fffffffU;
    const std::uint32_t normal = (magnitude - rebias + 0xfffU + ((magnitude >> 13U) & 1U)) >> 13U;
    const std::uint32_t subnormal =
        bits_of(float_of(magnitude) + subnormal_anchor) - bits_of(subnormal_anchor);
    const std::uint32_t finite = choose(magnitude < bits_of(0x1p-14F), subnormal, normal);
    const std::uint32_t beyond =
        choose(magnitude > float_infinity, 0x7e00U | ((magnitude >> 13U) & 0x3ffU), 0x7c00);
    return static_cast<std::uint16_t>(((bits_of(value) >> 16U) & 0x8000U) |
                                      choose(magnitude >= bits_of(65536.0F), beyond, finite));
  }
};

template <class Format>
void widen_from(std::size_t first, std::span<float> to, const std::byte* from) {
  for (std::size_t i = first; i < to.size(); ++i) {
    std::uint16_t half = 0;
    std::memcpy(&half, from + 2 * i, sizeof half);
    to[i] = Format::widen(half);
  }
}

template <class Format>
void narrow_from(std::size_t first, std::byte* to, std::span<const float> from) {
  for (std::size_t i = first; i < from.size(); ++i) {
    const std::uint16_t half = Format::narrow(from[i]);
    std::memcpy(to + 2 * i, &half, sizeof half);
  }
}

#if defined(__x86_64__)
// The processor's own conversions give the same bits. They do eight at a time, and return how many.

__attribute__((target("f16c"))) std::size_t widen_by_f16c(std::span<float> to,
                                                          const std::byte* from) {
  std::size_t i = 0;
  for (; i + 8 <= to.size(); i += 8) {
    const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + 2 * i));
    _mm256_storeu_ps(&to[i], _mm256_cvtph_ps(halves));
  }
  return i;
}

__attribute__((target("f16c"))) std::size_t narrow_by_f16c(std::byte* to,
                                                           std::span<const float> from) {
  std::size_t i = 0;
  for (; i + 8 <= from.size(); i += 8) {
    const __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(&from[i]), _MM_FROUND_TO_NEAREST_INT);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to + 2 * i), halves);
  }
  return i;
}

/// Every processor with AVX2 has F16C, which not every compiler can ask about.
bool has_f16c() { return __builtin_cpu_supports("avx2") != 0; }
#else
std::size_t widen_by_f16c(std::span<float> /*to*/, const std::byte* /*from*/) { return 0; }
std::size_t narrow_by_f16c(std::byte* /*to*/, std::span<const float> /*from*/) { return 0; }
bool has_f16c() { return false; }
#endif

}  // namespace

void widen_float16(std::span<float> to, const std::byte* from) {
  widen_from<Float16>(has_f16c() ? widen_by_f16c(to, from) : 0, to, from);
}

void widen_bfloat16(std::span<float> to, const std::byte* from) {
  widen_from<BFloat16>(0, to, from);
}

void narrow_to_float16(std::byte* to, std::span<const float> from) {
  narrow_from<Float16>(has_f16c() ? narrow_by_f16c(to, from) : 0, to, from);
}

void narrow_to_bfloat16(std::byte* to, std::span<const float> from) {
  narrow_from<BFloat16>(0, to, from);
}

}  // namespace manyworld::detail
