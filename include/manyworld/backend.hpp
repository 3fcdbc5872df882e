// Backend, which a world asks for, and Route, which its payloads then take.
#pragma once

#include <cstdint>
#include <string_view>

#include "manyworld/export.hpp"

namespace manyworld {

enum class Backend : std::uint8_t {
  automatic,  ///< "auto": shared memory where it can be had, else TCP.
  tcp,        ///< Always TCP.
  gloo,       ///< Gloo for payloads above `inline_limit`; the rest as `automatic`.
};

enum class Route : std::uint8_t { shm, tcp, gloo };

/// "auto", "tcp" or "gloo".
MANYWORLD_API std::string_view to_string(Backend backend) noexcept;
/// "shm", "tcp" or "gloo".
MANYWORLD_API std::string_view to_string(Route route) noexcept;

/// The inverse of to_string, ignoring case. Throws Exception, which lists the choices.
MANYWORLD_API Backend parse_backend(std::string_view name);

}  // namespace manyworld
