// Private copies of a message's tensors, so that the program may reuse its own.
#pragma once

#include <cstddef>
#include <span>

#include "common.hpp"
#include "manyworld/copier.hpp"
#include "manyworld/message.hpp"
#include "manyworld/options.hpp"

namespace manyworld::serving {

/// Up to this size, moving or copying a message takes too little time to be worth planning for.
inline constexpr std::size_t small_message_bytes = std::size_t{64} << 10U;

/// How often the owner of a TensorCopier trims it.
inline constexpr Duration trim_interval = std::chrono::seconds(1);

/// It stops growing at the largest number.
std::size_t total_bytes(std::span<const Tensor> tensors) noexcept;

/// What a message counts for while the leader keeps it: its data, and 256 bytes for itself and for
/// each tensor.
std::size_t kept_bytes(const Message& message) noexcept;

/// Replaces each tensor by a copy. It fails for tensors that a world with `max_message_bytes` would
/// refuse, and if memory is short.
Result<void> replace_by_copies(std::span<Tensor> tensors, Stream stream, const TensorCopier& copier,
                               std::size_t max_message_bytes) noexcept;

}  // namespace manyworld::serving
