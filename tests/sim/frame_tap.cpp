// Follows the frames in the bytes that a session reads, to tell the checks what has really arrived.
#include "frame_tap.hpp"

#include <cstring>

#include "simulation.hpp"

namespace manyworld::detail::sim {

void FrameTap::feed(ConstBytes bytes, SessionRecord& reader) {
  // Moves on to `end` in the frame as far as the bytes allow, and copies them to a field that ends
  // there, if one is given.
  const auto read_up_to = [&](std::size_t end, Bytes field) {
    if (position_ >= end) return true;
    const std::size_t size = std::min(end - position_, bytes.size());
    if (!field.empty()) std::memcpy(field.last(end - position_).data(), bytes.data(), size);
    position_ += size;
    bytes = bytes.subspan(size);
    return position_ == end;
  };
  while (!bytes.empty()) {
    if (!read_up_to(sizeof header_, std::as_writable_bytes(std::span(&header_, 1)))) return;
    const std::size_t payload_at = sizeof header_ + header_.body_bytes;
    if (!read_up_to(payload_at, {})) return;
    if (header_.payload_bytes >= sizeof message_ &&
        !read_up_to(payload_at + sizeof message_,
                    std::as_writable_bytes(std::span(&message_, 1)))) {
      return;
    }
    if (!read_up_to(payload_at + header_.payload_bytes, {})) return;
    on_frame(reader);
    position_ = 0;
  }
}

void FrameTap::on_frame(SessionRecord& reader) const {
  count(Counter::withdrawn_offer, header_.type == FrameType::withdrawn);
  count(Counter::pushed_message, header_.type == FrameType::push);
  count(Counter::returned_credit, header_.type == FrameType::returned);
  if (header_.type == FrameType::wanted) {
    count(Counter::delivery_by_want);
    ++reader.owner->with(reader.peer().rank()).wanted_messages;
  }
  if (header_.type != FrameType::message || header_.payload_bytes == 0 || !reader.live()) return;
  std::deque<SendRecord>& sends = simulation().sends;
  require(message_ >= 1 && message_ <= std::ssize(sends), Promise::buffers_are_left_alone,
          reader.peer().who(), " has sent bytes that belong to no message");
  sends[static_cast<std::size_t>(message_ - 1)].arrived_whole = true;
}

}  // namespace manyworld::detail::sim
