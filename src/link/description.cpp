// What a message says about itself: its tag, metadata, dtypes and shapes.
#include "link/description.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t fixed_bytes = 16;
constexpr std::size_t fixed_bytes_per_tensor = 6;

}  // namespace

std::size_t description_bytes(std::string_view metadata, std::span<const Tensor> tensors) {
  std::size_t bytes = fixed_bytes + metadata.size();
  for (const Tensor& tensor : tensors)
    bytes += fixed_bytes_per_tensor + tensor.shape().size_bytes();
  return bytes;
}

void encode_description(ByteWriter& out, Tag tag, std::string_view metadata,
                        std::span<const Tensor> tensors) {
  out.put(tag, metadata, static_cast<std::uint32_t>(tensors.size()));
  for (const Tensor& tensor : tensors) {
    const DType dtype = tensor.dtype();
    out.put(dtype.code, dtype.bits, dtype.lanes, !on_cpu(tensor),
            static_cast<std::uint8_t>(tensor.shape().size()));
    for (const std::int64_t size : tensor.shape()) out.put(size);
  }
}

std::size_t max_description_bytes(const MessageSize& limits) {
  return fixed_bytes + limits.metadata_bytes +
         limits.tensors * (fixed_bytes_per_tensor + limits.dimensions * sizeof(std::int64_t));
}

Decoded decode_description(ByteReader& in, Description& description, const MessageSize& limits) {
  description.tag = in.get<Tag>();
  const std::string_view metadata = in.text();
  MessageSize size{.tensors = in.get<std::uint32_t>(), .metadata_bytes = metadata.size()};
  if (!size.within(limits) || size.tensors > in.remaining() / fixed_bytes_per_tensor) {
    return {false, size};
  }
  description.metadata.clear();
  if (!metadata.empty()) description.metadata = metadata;
  description.specs.resize(size.tensors);
  for (TensorSpec& spec : description.specs) {
    spec.dtype = {in.get<DTypeCode>(), in.get<std::uint8_t>(), in.get<std::uint16_t>()};
    spec.device = in.get<bool>() ? cuda() : Device{};
    const std::size_t dimensions = in.get<std::uint8_t>();
    size.dimensions = std::max(size.dimensions, dimensions);
    if (dimensions > limits.dimensions || dimensions > in.remaining() / 8) return {false, size};
    spec.shape.resize(dimensions);
    for (std::int64_t& length : spec.shape) length = in.get<std::int64_t>();
    const std::optional<Extent> extent = extent_of(spec.shape, spec.dtype);
    if (extent) size.bytes += extent->nbytes;
    if (!extent || size.bytes > limits.bytes) return {false, size};
  }
  description.payload_bytes = size.bytes;
  return {in.ok() && in.remaining() == 0, size};
}

}  // namespace manyworld::detail
