// A slow and simple model of tensors and reductions.
#include "collectives/reference.hpp"

#include <cmath>
#include <cstring>

namespace manyworld::test {
namespace {

using enum ReduceOp;

constexpr std::size_t period_elements = 251;

std::size_t width(DType dtype) { return dtype.bits / 8U; }
bool is_integer(DType dtype) { return dtype.code <= DTypeCode::unsigned_int; }
bool is_complex(DType dtype) { return dtype.code == DTypeCode::complex; }
bool is_real(DType dtype) { return dtype.code == DTypeCode::floating || dtype == bfloat16; }
DType part_of(DType dtype) {
  if (!is_complex(dtype)) return dtype;
  return dtype == complex64 ? float32 : float64;
}
int fraction_bits(DType dtype) { return dtype == float16 ? 10 : 7; }
int exponent_bias(DType dtype) { return dtype == float16 ? 15 : 127; }

template <class T>
T read(const std::byte* element, std::size_t bytes = sizeof(T)) {
  T value{};
  std::memcpy(&value, element, bytes);
  return value;
}

std::uint64_t combine_integers(std::uint64_t a, std::uint64_t b, DType dtype, ReduceOp op) {
  const std::uint64_t sign = dtype.code == DTypeCode::signed_int ? 1ULL << (dtype.bits - 1U) : 0;
  if (dtype == boolean && op == sum) return a | b;
  if (op == sum) return a + b;
  if (op == product) return a * b;
  if (op == min) return (a ^ sign) < (b ^ sign) ? a : b;
  if (op == max) return (a ^ sign) > (b ^ sign) ? a : b;
  if (op == bit_and) return a & b;
  return op == bit_or ? a | b : a ^ b;
}

std::complex<double> number_at(const std::byte* element, DType dtype) {
  const DType part = part_of(dtype);
  return {value_of(element, part), is_complex(dtype) ? value_of(element + width(part), part) : 0};
}

void put_number(std::byte* element, DType dtype, std::complex<double> number) {
  const DType part = part_of(dtype);
  round_into(element, part, number.real());
  if (is_complex(dtype)) round_into(element + width(part), part, number.imag());
}

Tensor on_host(const Tensor& tensor) {
  return tensor.is_contiguous() && tensor.device() == Device{} ? tensor : tensor.to({});
}

}  // namespace

std::vector<DType> usual_dtypes() {
  return {boolean, int8,    int16,    int32,   int64,   uint8,     uint16,     uint32,
          uint64,  float16, bfloat16, float32, float64, complex64, complex128, float8_e4m3fn};
}

std::vector<ReduceOp> operators_of(DType dtype) {
  if (is_integer(dtype) || dtype == boolean)
    return {sum, product, min, max, bit_and, bit_or, bit_xor};
  if (is_real(dtype)) return {sum, product, min, max, average};
  if (is_complex(dtype)) return {sum, product, average};
  return {};
}

double value_of(const std::byte* element, DType dtype) {
  if (dtype == float32) return read<float>(element);
  if (dtype == float64) return read<double>(element);
  const int bits = read<std::uint16_t>(element);
  const int one = 1 << fraction_bits(dtype);
  const int exponent = (bits & 0x7fff) / one;
  const int fraction = bits % one;
  const double sign = bits >= 0x8000 ? -1 : 1;
  if (exponent == 0x7fff / one) return fraction == 0 ? sign * HUGE_VAL : std::nan("");
  return sign * std::ldexp(fraction + (exponent == 0 ? 0 : one),
                           std::max(exponent, 1) - exponent_bias(dtype) - fraction_bits(dtype));
}

void round_into(std::byte* element, DType dtype, double value) {
  const auto single = static_cast<float>(value);
  if (dtype == float32) std::memcpy(element, &single, sizeof single);
  if (dtype == float64) std::memcpy(element, &value, sizeof value);
  if (width(dtype) != 2) return;
  const int one = 1 << fraction_bits(dtype);
  const int infinity = 0x7fff / one * one;
  int bits = std::isnan(value) ? infinity + 1 : infinity;
  if (std::isfinite(value)) {
    const int exponent = std::max(value == 0 ? -999 : std::ilogb(value), 1 - exponent_bias(dtype));
    const double units =
        std::nearbyint(std::ldexp(std::fabs(value), fraction_bits(dtype) - exponent));
    bits =
        std::min(infinity, (exponent + exponent_bias(dtype) - 1) * one + static_cast<int>(units));
  }
  const auto stored = static_cast<std::uint16_t>(bits + (std::signbit(value) ? 0x8000 : 0));
  std::memcpy(element, &stored, sizeof stored);
}

Period random_period(DType dtype, ReduceOp op, std::mt19937_64& random) {
  Period period(period_elements * width(dtype));
  const auto draw = [&] {
    const std::uint64_t choice = random();
    return static_cast<double>(1 + choice / 2 % (op == product ? 2 : 8)) *
           (choice % 2 == 0 ? 1 : -1);
  };
  for (std::size_t at = 0; at < period.size(); at += width(dtype)) {
    if (is_real(dtype) || is_complex(dtype)) {
      put_number(&period[at], dtype, {draw(), draw()});
    } else {
      const std::uint64_t bits = dtype == boolean ? random() % 2 : random();
      std::memcpy(&period[at], &bits, width(dtype));
    }
  }
  return period;
}

Period reduced(const std::vector<Period>& ranks, DType dtype, ReduceOp op) {
  Period result = ranks[0];
  for (std::size_t at = 0; at < result.size(); at += width(dtype)) {
    if (!is_real(dtype) && !is_complex(dtype)) {
      auto total = read<std::uint64_t>(&result[at], width(dtype));
      for (const Period& rank : std::span(ranks).subspan(1)) {
        total = combine_integers(total, read<std::uint64_t>(&rank[at], width(dtype)), dtype, op);
      }
      std::memcpy(&result[at], &total, width(dtype));
      continue;
    }
    std::complex<double> total = number_at(&result[at], dtype);
    for (const Period& rank : std::span(ranks).subspan(1)) {
      const std::complex<double> next = number_at(&rank[at], dtype);
      if (op == sum || op == average) total += next;
      if (op == product) total *= next;
      if (op == min) total = std::min(total.real(), next.real());
      if (op == max) total = std::max(total.real(), next.real());
    }
    put_number(&result[at], dtype,
               op == average ? total / static_cast<double>(ranks.size()) : total);
  }
  return result;
}

void fill_with(const Tensor& tensor, const Period& period) {
  const Tensor packed = on_host(tensor);
  const std::span<std::byte> bytes = packed.bytes();
  for (std::size_t at = 0; at < bytes.size(); at += period.size()) {
    std::memcpy(&bytes[at], period.data(), std::min(period.size(), bytes.size() - at));
  }
  if (packed.data() != tensor.data()) tensor.copy_from(packed);
}

std::string difference(const Tensor& tensor, const Period& period, bool average) {
  const Tensor packed = on_host(tensor);
  const std::span<std::byte> bytes = packed.bytes();
  const DType dtype = tensor.dtype();
  const bool numbers = is_real(dtype) || is_complex(dtype);
  const double tolerance = !average ? 0 : (width(dtype) == 2 ? 0.1 : 1e-5);
  // Once a period has been found right, those that equal it are right too.
  const std::byte* right = period.data();
  for (std::size_t start = 0; start < bytes.size(); start += period.size()) {
    const std::size_t length = std::min(period.size(), bytes.size() - start);
    if (std::memcmp(&bytes[start], right, length) == 0) continue;
    for (std::size_t at = 0; at < length; at += width(dtype)) {
      const std::byte* element = &bytes[start + at];
      if (numbers ? std::abs(number_at(element, dtype) - number_at(&period[at], dtype)) <= tolerance
                  : std::memcmp(element, &period[at], width(dtype)) == 0) {
        continue;
      }
      return "element " + std::to_string((start + at) / width(dtype)) + " is wrong";
    }
    right = &bytes[start];
  }
  return {};
}

}  // namespace manyworld::test
