// The arithmetic of reductions in host memory.
//
// A block of each input is folded into an accumulator that stays in the first-level cache, in loops
// that the compiler vectorises.
#include "collective/reduction.hpp"

#include <array>
#include <bit>
#include <complex>

#include "core/text.hpp"

namespace manyworld::detail {
namespace {

/// How elements are stored, and the type in which they are combined.
template <class T>
struct Plain {
  using Stored = T;
  using Value = T;
  static Value widen(Stored stored) { return stored; }
  static Stored narrow(Value value) { return value; }
};

struct Boolean : Plain<std::uint8_t> {
  static Value widen(Stored stored) { return stored != 0 ? 1 : 0; }
};

std::uint32_t bits_of(float value) { return std::bit_cast<std::uint32_t>(value); }
float float_of(std::uint32_t bits) { return std::bit_cast<float>(bits); }

/// Without a branch, which would keep the loop from being vectorised.
std::uint32_t choose(bool condition, std::uint32_t yes, std::uint32_t no) {
  const std::uint32_t mask = 0U - static_cast<std::uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

constexpr std::uint32_t float_infinity = 0x7f800000U;

struct BFloat16 {
  using Stored = std::uint16_t;
  using Value = float;
  static Value widen(Stored stored) { return float_of(std::uint32_t{stored} << 16U); }
  static Stored narrow(Value value) {
    const std::uint32_t bits = bits_of(value);
    const std::uint32_t nearest_even = (bits + 0x7fffU + ((bits >> 16U) & 1U)) >> 16U;
    return static_cast<Stored>(choose((bits & 0x7fffffffU) > float_infinity, 0x7fc0, nearest_even));
  }
};

struct Float16 {
  using Stored = std::uint16_t;
  using Value = float;
  /// The difference of the two exponent biases, in float32's exponent field.
  static constexpr std::uint32_t rebias = (127U - 15U) << 23U;
  /// In 0.5 + x, the last bit of a float32 is worth the same as that of a subnormal float16.
  static constexpr float subnormal_anchor = 0.5F;

  static Value widen(Stored stored) {
    const std::uint32_t magnitude = stored & 0x7fffU;
    const std::uint32_t normal = (magnitude << 13U) + rebias;
    const std::uint32_t subnormal =
        bits_of(float_of(bits_of(subnormal_anchor) + magnitude) - subnormal_anchor);
    const std::uint32_t finite = choose(magnitude < 0x400U, subnormal, normal);
    return float_of(((stored & 0x8000U) << 16U) |
                    choose(magnitude >= 0x7c00U, normal | float_infinity, finite));
  }
  static Stored narrow(Value value) {
    const std::uint32_t magnitude = bits_of(value) & 0x7fffffffU;
    const std::uint32_t normal = (magnitude - rebias + 0xfffU + ((magnitude >> 13U) & 1U)) >> 13U;
    const std::uint32_t subnormal =
        bits_of(float_of(magnitude) + subnormal_anchor) - bits_of(subnormal_anchor);
    const std::uint32_t finite = choose(magnitude < bits_of(0x1p-14F), subnormal, normal);
    const std::uint32_t beyond = choose(magnitude > float_infinity, 0x7e00, 0x7c00);
    return static_cast<Stored>(((bits_of(value) >> 16U) & 0x8000U) |
                               choose(magnitude >= bits_of(65536.0F), beyond, finite));
  }
};

template <ReduceOp op, class T>
T apply(T a, T b) {
  if constexpr (op == ReduceOp::sum || op == ReduceOp::average) {
    return static_cast<T>(a + b);
  } else if constexpr (op == ReduceOp::product && std::is_integral_v<T>) {
    // Narrow integers would be promoted to int, which must not overflow.
    return static_cast<T>(1U * a * b);
  } else if constexpr (op == ReduceOp::product) {
    return a * b;
  } else if constexpr (op == ReduceOp::min) {
    // A NaN on either side wins.
    return (b < a) | (b != b) ? b : a;  // NOLINT(misc-redundant-expression)
  } else if constexpr (op == ReduceOp::max) {
    return (b > a) | (b != b) ? b : a;  // NOLINT(misc-redundant-expression)
  } else if constexpr (op == ReduceOp::bit_and) {
    return a & b;
  } else if constexpr (op == ReduceOp::bit_or) {
    return a | b;
  } else {
    return a ^ b;
  }
}

template <class Format, ReduceOp op>
void combine(std::byte* out, std::span<const std::byte* const> inputs, std::size_t count,
             int divisor) {
  using Stored = typename Format::Stored;
  using Value = typename Format::Value;
  const auto load = [](const std::byte* block, std::size_t i) {
    Stored stored;
    std::memcpy(&stored, block + i * sizeof stored, sizeof stored);
    return Format::widen(stored);
  };
  const auto store = [divisor](std::byte* block, std::size_t i, Value value) {
    if constexpr (op == ReduceOp::average) value /= static_cast<float>(divisor);
    const Stored stored = Format::narrow(value);
    std::memcpy(block + i * sizeof stored, &stored, sizeof stored);
  };

  std::array<Value, 2048 / sizeof(Value)> sums;
  for (std::size_t first = 0; first < count; first += sums.size()) {
    const std::size_t length = std::min(sums.size(), count - first);
    const std::size_t offset = first * sizeof(Stored);
    const std::byte* block = inputs.front() + offset;
    for (std::size_t i = 0; i < length; ++i) sums[i] = load(block, i);
    for (const std::byte* input : inputs.subspan(1)) {
      block = input + offset;
      for (std::size_t i = 0; i < length; ++i) sums[i] = apply<op>(sums[i], load(block, i));
    }
    for (std::size_t i = 0; i < length; ++i) store(out + offset, i, sums[i]);
  }
}

/// The reducer for `op` if that is one of `ops`, and otherwise an empty one.
template <class Format, ReduceOp... ops>
Reducer among(ReduceOp op) {
  Reducer found{nullptr, sizeof(typename Format::Stored)};
  ((found.combine = op == ops ? &combine<Format, ops> : found.combine), ...);
  return found;
}

using enum ReduceOp;

template <class Format>
Reducer real(ReduceOp op) {
  return among<Format, sum, product, min, max, average>(op);
}

/// Signed integers wrap as the unsigned ones do, and differ only in their order.
template <class Unsigned>
Reducer integer(bool is_signed, ReduceOp op) {
  if (is_signed && (op == min || op == max)) {
    return among<Plain<std::make_signed_t<Unsigned>>, min, max>(op);
  }
  return among<Plain<Unsigned>, sum, product, min, max, bit_and, bit_or, bit_xor>(op);
}

Reducer find(DType dtype, ReduceOp op) {
  if (dtype == float32) return real<Plain<float>>(op);
  if (dtype == float64) return real<Plain<double>>(op);
  if (dtype == float16) return real<Float16>(op);
  if (dtype == bfloat16) return real<BFloat16>(op);
  if (dtype == complex64) return among<Plain<std::complex<float>>, sum, product, average>(op);
  if (dtype == complex128) return among<Plain<std::complex<double>>, sum, product, average>(op);
  if (dtype == boolean) {
    if (op == sum || op == max) op = bit_or;
    if (op == product || op == min) op = bit_and;
    return among<Boolean, bit_and, bit_or, bit_xor>(op);
  }
  const bool is_signed = dtype.code == DTypeCode::signed_int;
  if (dtype.lanes != 1 || (!is_signed && dtype.code != DTypeCode::unsigned_int)) return {};
  if (dtype.bits == 8) return integer<std::uint8_t>(is_signed, op);
  if (dtype.bits == 16) return integer<std::uint16_t>(is_signed, op);
  if (dtype.bits == 32) return integer<std::uint32_t>(is_signed, op);
  if (dtype.bits == 64) return integer<std::uint64_t>(is_signed, op);
  return {};
}

}  // namespace

Reducer reducer_for(DType dtype, ReduceOp op) {
  if (op > bit_xor) {
    throw_error(Errc::invalid_argument, "operator ", static_cast<int>(op), " does not exist");
  }
  const Reducer reducer = find(dtype, op);
  if (reducer.combine == nullptr) {
    throw_error(Errc::invalid_argument, "the dtype ", to_string(dtype), " has no operator ",
                to_string(op));
  }
  return reducer;
}

}  // namespace manyworld::detail
