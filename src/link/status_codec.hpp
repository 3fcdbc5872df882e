// A ManagerStatus as bytes, for the status query.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "manyworld/status.hpp"

namespace manyworld::detail {

inline constexpr std::size_t max_status_bytes = std::size_t{64} << 20U;

std::string encode_status(ManagerStatus status);
/// Empty if the bytes are malformed. All text but world names is made printable.
std::optional<ManagerStatus> decode_status(std::string_view bytes);

}  // namespace manyworld::detail
