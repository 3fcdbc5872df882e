// What a message says about itself: its tag, metadata, dtypes and shapes.
#include "link/description.hpp"

namespace manyworld::detail {

std::size_t max_description_bytes(const MessageSize& limits) {
  return least_description_bytes + limits.metadata_bytes +
         limits.tensors * (description_bytes_per_tensor + limits.dimensions * sizeof(std::int64_t));
}

Decoded decode_description(ByteReader& in, Description& description, const MessageSize& limits) {
  description.tag = in.get<Tag>();
  const std::string_view metadata = in.text();
  MessageSize size{.tensors = in.get<std::uint32_t>(), .metadata_bytes = metadata.size()};
  if (!size.within(limits) || size.tensors > in.remaining() / description_bytes_per_tensor) {
    return {false, size};
  }
  description.metadata.clear();
  if (!metadata.empty()) description.metadata = metadata;
  description.specs.clear();
  description.specs.reserve(size.tensors, in.remaining() / sizeof(std::int64_t));
  for (std::size_t i = 0; i < size.tensors; ++i) {
    const DType dtype{in.get<DTypeCode>(), in.get<std::uint8_t>(), in.get<std::uint16_t>()};
    const Device device = in.get<bool>() ? cuda() : Device{};
    const std::size_t dimensions = in.get<std::uint8_t>();
    size.dimensions = std::max(size.dimensions, dimensions);
    if (dimensions > limits.dimensions || dimensions > in.remaining() / 8) return {false, size};
    const std::span<std::int64_t> shape = description.specs.add(dimensions, dtype, device);
    for (std::int64_t& length : shape) length = in.get<std::int64_t>();
    const std::optional<Extent> extent = extent_of(shape, dtype);
    if (extent) size.bytes += extent->nbytes;
    if (!extent || size.bytes > limits.bytes) return {false, size};
  }
  description.payload_bytes = size.bytes;
  return {in.ok() && in.remaining() == 0, size};
}

}  // namespace manyworld::detail
