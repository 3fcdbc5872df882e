// The frames of a session, and how they are written to and read from a link.
#include "link/frame.hpp"

#include <utility>

namespace manyworld::detail {

void FrameWriter::load() {
  batch_.clear();
  std::swap(batch_, queued_);
  parts_.clear();
  first_part_ = 0;
  add_payload(batch_.bytes());
}

void FrameWriter::add_payload(ConstBytes part) {
  if (part.empty()) return;
  parts_.push_back(part);
  batch_bytes_ += part.size();
}

void FrameWriter::advance(std::size_t written) noexcept {
  batch_bytes_ -= written;
  if (batch_bytes_ == 0) return;
  while (written >= parts_[first_part_].size()) written -= parts_[first_part_++].size();
  parts_[first_part_] = parts_[first_part_].subspan(written);
}

FrameReader::Step FrameReader::read_from(ByteStream& link) {
  constexpr std::size_t body_step = std::size_t{64} << 10U;
  std::size_t moved = 0;
  if (header_read_ < sizeof header_) {
    moved = link.read(std::as_writable_bytes(std::span(&header_, 1)).subspan(header_read_));
    header_read_ += moved;
    if (header_read_ < sizeof header_) return moved == 0 ? Step::dry : Step::partial;
    if (body_.size() > body_step) body_ = std::vector<std::byte>();
  }
  const std::size_t limit =
      max_body_bytes + (starts_message(header_.type) ? max_description_bytes_ : 0);
  if (header_.body_bytes > limit || header_.payload_bytes > max_inline_bytes) {
    return Step::malformed;
  }
  if (body_read_ < header_.body_bytes) {
    // The buffer grows with what has really come, not with what the header claims.
    const std::size_t wanted = std::min(header_.body_bytes - body_read_, body_step);
    if (body_.size() < body_read_ + wanted) body_.resize(body_read_ + wanted);
    const std::size_t got = link.read({body_.data() + body_read_, wanted});
    body_read_ += got;
    if (body_read_ < header_.body_bytes) return moved + got == 0 ? Step::dry : Step::partial;
  }
  header_read_ = 0;
  body_read_ = 0;
  return Step::complete;
}

}  // namespace manyworld::detail
