// A small message whose frame is written or read in one piece, where it lies in the link.
#pragma once

#include <optional>

#include "link/description.hpp"
#include "link/frame.hpp"

namespace manyworld::detail {

/// The same bytes as any other `message` frame.
class PlainFrame {
 public:
  static constexpr std::size_t max_bytes = 4096;

  /// Empty unless the tensors are contiguous, on the CPU and small. It refers to its arguments.
  static std::optional<PlainFrame> of(std::string_view metadata,
                                      std::span<const Tensor> tensors) noexcept {
    const MessageSize size = size_of(metadata, tensors);
    const std::size_t body_bytes = description_bytes(metadata, tensors);
    if (size.bytes > max_bytes || size.bytes + body_bytes > max_bytes) return {};
    for (const Tensor& tensor : tensors) {
      if (!tensor.defined() || !tensor.is_contiguous() || !on_cpu(tensor)) return {};
    }
    return PlainFrame(metadata, tensors, size, body_bytes);
  }

  [[nodiscard]] const MessageSize& size() const noexcept { return size_; }
  /// Those of the description and the payload.
  [[nodiscard]] std::size_t content_bytes() const noexcept { return body_bytes_ + size_.bytes; }
  [[nodiscard]] std::size_t bytes() const noexcept { return sizeof(FrameHeader) + content_bytes(); }

  void write(std::byte* to, Tag tag) const noexcept {
    PlacedWriter out(to);
    describe(out, tag);
    for (const Tensor& tensor : tensors_) {
      if (tensor.nbytes() != 0) out.put_raw(tensor.data(), tensor.nbytes());
    }
  }

  /// The tag of the frame that `stream` starts with, if all of it is there and describes exactly
  /// these tensors. Nothing is decoded, so a peer's bytes can be no more than unequal.
  [[nodiscard]] std::optional<Tag> recognise(ConstBytes stream) const noexcept {
    if (stream.size() < bytes()) return {};
    const Tag tag = ByteReader(stream.subspan(sizeof(FrameHeader))).get<Tag>();
    FieldComparer found(stream.data());
    describe(found, tag);
    return found.equal() ? std::optional(tag) : std::nullopt;
  }
  /// Copies the payload of a recognised frame to the tensors.
  void read(ConstBytes stream) const noexcept {
    const std::byte* from = stream.data() + sizeof(FrameHeader) + body_bytes_;
    for (const Tensor& tensor : tensors_) {
      if (tensor.nbytes() != 0) std::memcpy(tensor.data(), from, tensor.nbytes());
      from += tensor.nbytes();
    }
  }

 private:
  PlainFrame(std::string_view metadata, std::span<const Tensor> tensors, const MessageSize& size,
             std::size_t body_bytes) noexcept
      : metadata_(metadata), tensors_(tensors), size_(size), body_bytes_(body_bytes) {}

  template <class Sink>
  void describe(FieldWriter<Sink>& out, Tag tag) const noexcept {
    out.put(FrameType::message, static_cast<std::uint32_t>(body_bytes_),
            static_cast<std::uint32_t>(size_.bytes));
    encode_description(out, tag, metadata_, tensors_);
  }

  std::string_view metadata_;
  std::span<const Tensor> tensors_;
  MessageSize size_;
  std::size_t body_bytes_;
};

}  // namespace manyworld::detail
