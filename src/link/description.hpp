// What a message says about itself: its tag, metadata, dtypes and shapes.
#pragma once

#include <string>

#include "core/layout.hpp"
#include "link/message_size.hpp"
#include "link/spec_list.hpp"
#include "link/wire.hpp"
#include "manyworld/tensor.hpp"

namespace manyworld::detail {

inline constexpr std::size_t max_tensors = 65536;
inline constexpr std::size_t max_metadata_bytes = std::size_t{16} << 20U;
/// The most that any member's options can allow.
inline constexpr MessageSize wire_limits{std::size_t{1} << 60U, max_tensors, max_dimensions,
                                         max_metadata_bytes};

struct Description {
  Tag tag = 0;
  std::string metadata;
  /// The wire says only whether a tensor was sent from a GPU, which reads as cuda:0.
  SpecList specs;
  std::size_t payload_bytes = 0;
};

inline constexpr std::size_t least_description_bytes = 16;
inline constexpr std::size_t description_bytes_per_tensor = 6;

/// The bytes that `encode_description` writes.
inline std::size_t description_bytes(std::string_view metadata,
                                     std::span<const Tensor> tensors) noexcept {
  std::size_t bytes = least_description_bytes + metadata.size();
  for (const Tensor& tensor : tensors) {
    bytes += description_bytes_per_tensor + tensor.shape().size_bytes();
  }
  return bytes;
}

template <class Sink>
void encode_description(FieldWriter<Sink>& out, Tag tag, std::string_view metadata,
                        std::span<const Tensor> tensors) {
  out.put(tag, metadata, static_cast<std::uint32_t>(tensors.size()));
  for (const Tensor& tensor : tensors) {
    const DType dtype = tensor.dtype();
    const Dims shape = tensor.shape();
    out.put(dtype.code, dtype.bits, dtype.lanes, !on_cpu(tensor),
            static_cast<std::uint8_t>(shape.size()));
    for (const std::int64_t size : shape) out.put(size);
  }
}

/// The most bytes that it writes for a message within `limits`.
std::size_t max_description_bytes(const MessageSize& limits);

struct Decoded {
  /// False if the bytes are malformed or beyond the limits.
  bool ok = false;
  /// As far as it was read.
  MessageSize size{};
};

/// Reuses the memory of `description`, and checks each limit before it takes more.
Decoded decode_description(ByteReader& in, Description& description,
                           const MessageSize& limits = wire_limits);

}  // namespace manyworld::detail
