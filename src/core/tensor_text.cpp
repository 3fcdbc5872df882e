// Prints tensors and their specs.
#include <array>
#include <bit>
#include <charconv>
#include <cmath>
#include <cstring>
#include <limits>

#include "core/layout.hpp"
#include "core/text.hpp"
#include "manyworld/tensor.hpp"

namespace manyworld {
namespace {

using detail::cat;
using Printer = std::string (*)(const std::byte*);

template <class T>
T load(const std::byte* at) {
  T value{};
  std::memcpy(&value, at, sizeof value);
  return value;
}

std::string real_text(double value) {
  std::array<char, 32> text{};
  const bool whole = std::abs(value) < 1e15 && value == std::trunc(value);
  char* const last = text.data() + text.size();
  const auto end = whole ? std::to_chars(text.data(), last, value, std::chars_format::fixed, 0)
                         : std::to_chars(text.data(), last, value, std::chars_format::general, 6);
  return std::string(text.data(), end.ptr) + (whole ? "." : "");
}

double half_value(std::uint16_t bits) {
  const unsigned exponent = (bits >> 10U) & 31U;
  const unsigned fraction = bits & 1023U;
  double magnitude = std::ldexp(fraction, -24);
  if (exponent == 31) {
    magnitude = fraction == 0 ? std::numeric_limits<double>::infinity() : std::nan("");
  } else if (exponent != 0) {
    magnitude = std::ldexp(fraction + 1024, static_cast<int>(exponent) - 25);
  }
  return (bits >> 15U) != 0 ? -magnitude : magnitude;
}

template <class T>
std::string print(const std::byte* at) {
  if constexpr (std::is_integral_v<T>) {
    return cat(load<T>(at));
  } else {
    return real_text(load<T>(at));
  }
}

Printer printer_for(DType dtype) {
  const std::array<std::pair<DType, Printer>, 13> printers{{
      {float32, print<float>},
      {float64, print<double>},
      {int8, print<std::int8_t>},
      {int16, print<std::int16_t>},
      {int32, print<std::int32_t>},
      {int64, print<std::int64_t>},
      {uint8, print<std::uint8_t>},
      {uint16, print<std::uint16_t>},
      {uint32, print<std::uint32_t>},
      {uint64, print<std::uint64_t>},
      {boolean, [](const std::byte* at) { return cat(*at == std::byte{0} ? "False" : "True"); }},
      {float16, [](const std::byte* at) { return real_text(half_value(load<std::uint16_t>(at))); }},
      {bfloat16,
       [](const std::byte* at) {
         return real_text(std::bit_cast<float>(std::uint32_t{load<std::uint16_t>(at)} << 16U));
       }},
  }};
  for (const auto& [type, printer] : printers) {
    if (type == dtype) return printer;
  }
  return nullptr;
}

// NOLINTNEXTLINE(misc-no-recursion): one level per dimension, of which there are at most 64.
std::string values_text(const Tensor& tensor, Printer printer, std::size_t dimension,
                        const std::byte* at) {
  if (dimension == tensor.shape().size()) return printer(at);
  constexpr std::int64_t edge = 3;
  const std::int64_t size = tensor.shape()[dimension];
  const auto element = static_cast<std::int64_t>(detail::element_bytes(tensor.dtype()));
  std::string text = "[";
  for (std::int64_t i = 0; i < size; ++i) {
    if (i != 0) text += ", ";
    if (i == edge && size > 3 * edge + 1) {
      text += "..., ";
      i = size - edge;
    }
    text +=
        values_text(tensor, printer, dimension + 1, at + i * tensor.strides()[dimension] * element);
  }
  return text + "]";
}

}  // namespace

std::string to_string(const TensorSpec& spec) {
  const bool cpu = spec.device.type == DeviceType::cpu;
  return cat(to_string(spec.dtype), spec.shape, cpu ? "" : " on " + to_string(spec.device));
}

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "tensor(undefined)";
  if (tensor.is_blocks()) return cat("blocks(", to_string(tensor.spec()), ")");
  const Printer printer = printer_for(tensor.dtype());
  if (printer == nullptr || tensor.numel() == 0 || tensor.device().type != DeviceType::cpu) {
    return cat("tensor(", to_string(tensor.spec()), ")");
  }
  const bool implied =
      tensor.dtype() == float32 || tensor.dtype() == int64 || tensor.dtype() == boolean;
  return cat("tensor(", values_text(tensor, printer, 0, static_cast<std::byte*>(tensor.data())),
             implied ? "" : ", dtype=" + to_string(tensor.dtype()), ")");
}

}  // namespace manyworld
