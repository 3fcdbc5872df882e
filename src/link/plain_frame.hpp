// A small message of one tensor, whose frame is written or read in one piece, where it lies in the
// link.
#pragma once

#include "link/description.hpp"
#include "link/frame.hpp"

namespace manyworld::detail {

/// The same bytes as any other `message` frame.
class PlainFrame {
 public:
  static constexpr std::size_t max_bytes = 4096;

  /// Whether there is one tensor, and it is contiguous, on the CPU and small.
  static bool fits(std::string_view metadata, std::span<const Tensor> tensors) noexcept {
    if (tensors.size() != 1) return false;
    const Tensor& tensor = tensors[0];
    return tensor.defined() && tensor.is_contiguous() && on_cpu(tensor) &&
           PlainFrame(metadata, tensor).content_bytes() <= max_bytes;
  }
  /// The arguments must fit, and it refers to them.
  PlainFrame(std::string_view metadata, const Tensor& tensor) noexcept
      : metadata_(metadata),
        tensor_(&tensor),
        body_bytes_(description_bytes(metadata, {tensor_, 1})) {}

  [[nodiscard]] MessageSize size() const noexcept { return size_of(metadata_, {tensor_, 1}); }
  /// Those of the description and the payload.
  [[nodiscard]] std::size_t content_bytes() const noexcept {
    return body_bytes_ + tensor_->nbytes();
  }
  [[nodiscard]] std::size_t bytes() const noexcept { return sizeof(FrameHeader) + content_bytes(); }

  void write(std::byte* to, Tag tag) const noexcept {
    PlacedWriter out(to);
    describe(out, tag);
    if (tensor_->nbytes() != 0) out.put_raw(tensor_->data(), tensor_->nbytes());
  }

  /// Whether `stream` starts with all of a frame that describes exactly this tensor, and if so its
  /// tag. It compares bytes and decodes nothing, so malformed input just fails to match.
  [[nodiscard]] bool recognise(ConstBytes stream, Tag& tag) const noexcept {
    if (stream.size() < bytes()) return false;
    std::memcpy(&tag, stream.data() + sizeof(FrameHeader), sizeof tag);
    FieldComparer found(stream.data());
    describe(found, tag);
    return found.equal();
  }
  /// Copies the payload of a recognised frame to the tensor.
  void read(ConstBytes stream) const noexcept {
    const std::byte* from = stream.data() + sizeof(FrameHeader) + body_bytes_;
    if (tensor_->nbytes() != 0) std::memcpy(tensor_->data(), from, tensor_->nbytes());
  }

 private:
  template <class Sink>
  void describe(FieldWriter<Sink>& out, Tag tag) const noexcept {
    out.put(FrameType::message, static_cast<std::uint32_t>(body_bytes_),
            static_cast<std::uint32_t>(tensor_->nbytes()));
    encode_description(out, tag, metadata_, {tensor_, 1});
  }

  std::string_view metadata_;
  const Tensor* tensor_;
  std::size_t body_bytes_;
};

}  // namespace manyworld::detail
