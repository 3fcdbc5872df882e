// Backend, which a world asks for, and Route, which its payloads then take.
#pragma once

#include <cstdint>
#include <string_view>

#include "manyworld/export.hpp"

namespace manyworld {

/// GPU tensors take CUDA IPC or else NCCL under `automatic`, and are staged through host memory
/// where neither applies, and under `tcp` and `gloo`.
enum class Backend : std::uint8_t {
  automatic,  ///< "auto": shared memory where it can be had, else TCP.
  tcp,        ///< Always TCP.
  gloo,       ///< Gloo for payloads above `inline_limit`; the rest as `automatic`.
  nccl,       ///< NCCL for GPU tensors; CPU tensors as `automatic`.
};

enum class Route : std::uint8_t { shm, tcp, gloo, nccl, cuda_ipc };

/// "auto", "tcp", "gloo" or "nccl".
MANYWORLD_API std::string_view to_string(Backend backend) noexcept;
/// "shm", "tcp", "gloo", "nccl" or "cuda_ipc".
MANYWORLD_API std::string_view to_string(Route route) noexcept;

/// The inverse of to_string, ignoring case. Throws Exception, which lists the choices.
MANYWORLD_API Backend parse_backend(std::string_view name);

}  // namespace manyworld
