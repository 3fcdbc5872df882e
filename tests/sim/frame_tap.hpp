// Follows the frames in the bytes that a session reads, to tell the checks what has really arrived.
#pragma once

#include "link/frame.hpp"

namespace manyworld::detail::sim {

struct SessionRecord;

class FrameTap {
 public:
  void feed(ConstBytes bytes, SessionRecord& reader);

 private:
  void on_frame(SessionRecord& reader) const;

  FrameHeader header_;
  /// The start of the payload, which is the number of a message.
  int message_ = 0;
  /// In the current frame.
  std::size_t position_ = 0;
};

}  // namespace manyworld::detail::sim
