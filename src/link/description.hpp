// What a message says about itself: its tag, metadata, dtypes and shapes.
#pragma once

#include <string>
#include <vector>

#include "link/wire.hpp"
#include "manyworld/tensor.hpp"

namespace manyworld::detail {

inline constexpr std::size_t max_tensors = 65536;
inline constexpr std::size_t max_metadata_bytes = std::size_t{16} << 20U;

struct Description {
  Tag tag = 0;
  std::string metadata;
  /// The wire says only whether a tensor was sent from a GPU, which reads as cuda:0.
  std::vector<TensorSpec> specs;
  std::size_t payload_bytes = 0;
};

/// The bytes that `encode_description` writes.
std::size_t description_bytes(std::string_view metadata, std::span<const Tensor> tensors);
void encode_description(ByteWriter& out, Tag tag, std::string_view metadata,
                        std::span<const Tensor> tensors);
/// Reuses the memory of `description`. False if the bytes are malformed or beyond the limits.
bool decode_description(ByteReader& in, Description& description);

}  // namespace manyworld::detail
