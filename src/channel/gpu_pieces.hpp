// Packs a transfer's pieces of GPU memory one after another, and unpacks them.
#pragma once

#include <cstddef>
#include <span>

#include "gpu/gpu.hpp"
#include "link/wire.hpp"

namespace manyworld::detail {

// All the memory is on `gpu`, or mapped for it. These block and throw as `Gpu::copy` does.

void pack_pieces(const Gpu& gpu, std::span<const Bytes> pieces, std::byte* packed);
void unpack_pieces(const Gpu& gpu, std::span<const Bytes> pieces, std::byte* packed);

}  // namespace manyworld::detail
