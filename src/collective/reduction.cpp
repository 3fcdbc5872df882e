// The arithmetic of reductions in host memory.
//
// Two inputs are combined in one pass. With more, a block of each is folded into an accumulator
// that stays in the first-level cache. The compiler vectorises all the loops.
#include "collective/reduction.hpp"

#include <array>

#include <complex>

#include "collective/halves.hpp"
#include "core/text.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t block_bytes = 2048;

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
    return ((b < a) | (b != b)) ? b : a;  // NOLINT(misc-redundant-expression)
  } else if constexpr (op == ReduceOp::max) {
    return ((b > a) | (b != b)) ? b : a;  // NOLINT(misc-redundant-expression)
  } else if constexpr (op == ReduceOp::bit_and) {
    return a & b;
  } else if constexpr (op == ReduceOp::bit_or) {
    return a | b;
  } else {
    return a ^ b;
  }
}

template <class Stored, ReduceOp op>
void combine(std::byte* out, std::span<const std::byte* const> inputs, std::size_t count,
             int divisor) {
  // Any byte but zero is true.
  using Value = std::conditional_t<std::is_same_v<Stored, bool>, std::uint8_t, Stored>;
  const auto load = [](const std::byte* block, std::size_t i) {
    Value value;
    std::memcpy(&value, block + i * sizeof value, sizeof value);
    return static_cast<Value>(static_cast<Stored>(value));
  };
  const auto store = [=](std::byte* block, std::size_t i, Value value) {
    if constexpr (op == ReduceOp::average) value /= static_cast<float>(divisor);
    std::memcpy(block + i * sizeof value, &value, sizeof value);
  };

  if (inputs.size() == 2) {
    const std::byte* left = inputs[0];
    const std::byte* right = inputs[1];
    // `out` is apart from each input or equal to it, so no round depends on another.
#if !defined(__clang__)
#pragma GCC ivdep
#endif
    for (std::size_t i = 0; i < count; ++i) store(out, i, apply<op>(load(left, i), load(right, i)));
    return;
  }
  std::array<Value, block_bytes / sizeof(Value)> sums;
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

template <auto widen, auto narrow, ReduceOp op>
void combine_halves(std::byte* out, std::span<const std::byte* const> inputs, std::size_t count,
                    int divisor) {
  constexpr ReduceOp step = op == ReduceOp::average ? ReduceOp::sum : op;
  std::array<float, block_bytes / sizeof(float)> sums;
  std::array<float, block_bytes / sizeof(float)> next;
  auto* const total = reinterpret_cast<std::byte*>(sums.data());
  const std::array<const std::byte*, 2> both{total, reinterpret_cast<std::byte*>(next.data())};
  for (std::size_t first = 0; first < count; first += sums.size()) {
    const std::size_t length = std::min(sums.size(), count - first);
    widen({sums.data(), length}, inputs.front() + 2 * first);
    for (const std::byte* input : inputs.subspan(1)) {
      widen({next.data(), length}, input + 2 * first);
      combine<float, step>(total, both, length, 1);
    }
    if constexpr (op != step) combine<float, op>(total, {both.data(), 1}, length, divisor);
    narrow(out + 2 * first, {sums.data(), length});
  }
}

/// The reducer for `op` if that is one of `ops`, and otherwise an empty one.
template <class Stored, ReduceOp... ops>
Reducer among(ReduceOp op) {
  Reducer found{nullptr, sizeof(Stored)};
  ((found.combine = op == ops ? &combine<Stored, ops> : found.combine), ...);
  return found;
}

using enum ReduceOp;

template <auto widen, auto narrow>
Reducer halves(ReduceOp op) {
  constexpr std::array functions{
      &combine_halves<widen, narrow, sum>, &combine_halves<widen, narrow, product>,
      &combine_halves<widen, narrow, min>, &combine_halves<widen, narrow, max>,
      &combine_halves<widen, narrow, average>};
  return {op <= average ? functions[static_cast<std::size_t>(op)] : nullptr, 2};
}

/// Signed integers wrap as the unsigned ones do, and differ only in their order.
template <class Unsigned>
Reducer integer(bool is_signed, ReduceOp op) {
  if (is_signed && (op == min || op == max))
    return among<std::make_signed_t<Unsigned>, min, max>(op);
  return among<Unsigned, sum, product, min, max, bit_and, bit_or, bit_xor>(op);
}

Reducer find(DType dtype, ReduceOp op) {
  if (dtype == float32) return among<float, sum, product, min, max, average>(op);
  if (dtype == float64) return among<double, sum, product, min, max, average>(op);
  if (dtype == float16) return halves<widen_float16, narrow_to_float16>(op);
  if (dtype == bfloat16) return halves<widen_bfloat16, narrow_to_bfloat16>(op);
  if (dtype == complex64) return among<std::complex<float>, sum, product, average>(op);
  if (dtype == complex128) return among<std::complex<double>, sum, product, average>(op);
  if (dtype == boolean) {
    if (op == sum || op == max) op = bit_or;
    if (op == product || op == min) op = bit_and;
    return among<bool, bit_and, bit_or, bit_xor>(op);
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
