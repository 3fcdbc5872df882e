// What a message says about itself: its tag, metadata, dtypes and shapes.
#include "link/description.hpp"

#include "core/layout.hpp"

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

bool decode_description(ByteReader& in, Description& description) {
  description.tag = in.get<Tag>();
  const std::string_view metadata = in.text();
  const std::size_t count = in.get<std::uint32_t>();
  if (metadata.size() > max_metadata_bytes || count > max_tensors ||
      count > in.remaining() / fixed_bytes_per_tensor) {
    return false;
  }
  description.metadata.clear();
  if (!metadata.empty()) description.metadata = metadata;
  description.specs.resize(count);
  description.payload_bytes = 0;
  for (TensorSpec& spec : description.specs) {
    spec.dtype = {in.get<DTypeCode>(), in.get<std::uint8_t>(), in.get<std::uint16_t>()};
    spec.device = in.get<bool>() ? cuda() : Device{};
    const std::size_t dimensions = in.get<std::uint8_t>();
    if (dimensions > max_dimensions || dimensions > in.remaining() / 8) return false;
    spec.shape.resize(dimensions);
    for (std::int64_t& size : spec.shape) size = in.get<std::int64_t>();
    const std::optional<Extent> extent = extent_of(spec.shape, spec.dtype);
    if (!extent) return false;
    description.payload_bytes += extent->nbytes;
    if (description.payload_bytes > (std::size_t{1} << 60U)) return false;
  }
  return in.ok() && in.remaining() == 0;
}

}  // namespace manyworld::detail
