// The names of the API's enumerations, and the text of its errors.
#include <array>

#include "core/memory_reserve.hpp"
#include "core/text.hpp"
#include "manyworld/backend.hpp"
#include "manyworld/event.hpp"

namespace manyworld {
namespace {

using detail::cat;
using namespace std::string_view_literals;

constexpr std::array backend_names{"auto"sv, "tcp"sv, "gloo"sv, "nccl"sv};

template <class Enum, std::size_t N>
std::string_view name_in(const std::array<std::string_view, N>& names, Enum value,
                         std::size_t first = 0) {
  const std::size_t index = static_cast<std::size_t>(value) - first;
  return index < N ? names[index] : "unknown";
}

}  // namespace

std::string_view to_string(Errc code) noexcept {
  constexpr std::array names{
      "invalid_argument"sv,  "timeout"sv,           "cancelled"sv,          "closed"sv,
      "peer_lost"sv,         "peer_left"sv,         "mismatch"sv,           "queue_full"sv,
      "evicted"sv,           "replaced"sv,          "incompatible"sv,       "address_in_use"sv,
      "name_in_use"sv,       "unavailable"sv,       "resource_exhausted"sv, "forked"sv,
      "internal"sv,          "unauthorized"sv,      "too_large"sv,          "handler_failed"sv,
      "too_many_attempts"sv, "conversation_lost"sv, "too_few_survivors"sv,  "left_out"sv};
  return name_in(names, code, 1);
}

std::string_view to_string(Backend backend) noexcept { return name_in(backend_names, backend); }

std::string_view to_string(Route route) noexcept {
  return name_in(std::array{"shm"sv, "tcp"sv, "gloo"sv, "nccl"sv, "cuda_ipc"sv}, route);
}

std::string_view to_string(EventKind kind) noexcept {
  return name_in(std::array{"formed"sv, "peer_joined"sv, "peer_lost"sv, "peer_left"sv, "closed"sv},
                 kind);
}

std::string_view to_string(ReduceOp op) noexcept {
  return name_in(std::array{"sum"sv, "product"sv, "min"sv, "max"sv, "average"sv, "bit_and"sv,
                            "bit_or"sv, "bit_xor"sv},
                 op);
}

Backend parse_backend(std::string_view name) {
  const std::string wanted = detail::lowercase(detail::trimmed(name));
  std::string choices;
  for (std::size_t i = 0; i < backend_names.size(); ++i) {
    if (backend_names[i] == wanted) return static_cast<Backend>(i);
    choices += cat(i == 0 ? "" : ", ", backend_names[i]);
  }
  detail::throw_error(Errc::invalid_argument, "unknown backend ", detail::quoted(name),
                      "; choose one of ", choices);
}

std::string to_string(DType dtype) {
  constexpr std::array families{"int"sv,    "uint"sv,    "float"sv, "handle"sv,
                                "bfloat"sv, "complex"sv, "bool"sv};
  constexpr std::array formats{"float8_e3m4"sv,     "float8_e4m3"sv,     "float8_e4m3b11fnuz"sv,
                               "float8_e4m3fn"sv,   "float8_e4m3fnuz"sv, "float8_e5m2"sv,
                               "float8_e5m2fnuz"sv, "float8_e8m0fnu"sv,  "float6_e2m3fn"sv,
                               "float6_e3m2fn"sv,   "float4_e2m1fn"sv};
  const auto code = static_cast<std::size_t>(dtype.code);
  const std::string lanes = dtype.lanes == 1 ? "" : cat("x", dtype.lanes);
  if (dtype.code == DTypeCode::boolean && dtype.bits == 8) return cat("bool", lanes);
  if (code < families.size()) return cat(families[code], dtype.bits, lanes);
  if (code - families.size() < formats.size()) return cat(formats[code - families.size()], lanes);
  return cat("code", code, "_", dtype.bits, lanes);
}

std::string to_string(Device device) {
  if (device.type == DeviceType::cpu) return "cpu";
  if (device.type == DeviceType::cuda) return cat("cuda:", device.index);
  return cat("device", static_cast<int>(device.type), ":", device.index);
}

std::string Error::message() const {
  return world.empty() ? cause : cat("world ", detail::quoted(world), ": ", cause);
}

// std::runtime_error copies its text inside the standard library, where `new` has no reserve.
Exception::Exception(Error error)
    : std::runtime_error(
          detail::retry_with_reserve([&] { return std::runtime_error(error.message()); })),
      error_(std::move(error)) {}

Error detail::result_taken_error() {
  return {.code = Errc::invalid_argument,
          .cause = "this Work is empty, or its result or its callback has already been taken"};
}

}  // namespace manyworld
