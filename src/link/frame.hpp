// The frames of a session, and how they are written to and read from a link.
#pragma once

#include <cstdint>
#include <vector>

#include "link/byte_stream.hpp"

namespace manyworld::detail {

/// Each is followed by the fields of its body.
enum class FrameType : std::uint32_t {
  message = 1,  ///< description; then the payload
  offer,        ///< offer id, route, description
  accept,       ///< offer id
  data,         ///< offer id; then the next part of the payload
  done,         ///< offer id: it has arrived whole, or the program discarded it
  withdraw,     ///< offer id: the sender wishes to cancel
  withdrawn,    ///< offer id: it was not matched, and is gone
  declined,     ///< offer id: the receiver is leaving
  credit,       ///< bytes
  want,         ///< want id, any tag?, tag
  unwant,       ///< want id
  wanted,       ///< want id: the next message or offer uses it
  heartbeat,
  channel,  ///< route, attempt, a ChannelNews and what follows it
  roster,   ///< from the host
  evicted,  ///< reason
  goodbye,
  gate,         ///< a note about collectives
  room,         ///< epoch, bytes: that much more of the collectives' stream may come
  stream,       ///< epoch; then the next part of the collectives' stream
  limits,       ///< bytes, tensors, dimensions, metadata bytes: the most that one message may have
  death_watch,  ///< a step of swapping beacons
  leaving,      ///< the sender takes no more messages, and says goodbye once its own are through
  distant,      ///< bytes: credit beyond this may be pushed, and the link's payloads get no `done`
  push,         ///< as an offer, but its payload follows unasked, against credit
  starved,      ///< a send waits for credit
  reclaim,      ///< bytes: give back the credit beyond this
  returned,     ///< bytes of credit
};

/// Whether such a frame starts a message, and so has a description.
constexpr bool starts_message(FrameType type) noexcept {
  return type == FrameType::message || type == FrameType::offer || type == FrameType::push;
}

struct FrameHeader {
  FrameType type{};
  std::uint32_t body_bytes = 0;
  std::uint32_t payload_bytes = 0;
};

/// A full roster fits. Only a description can be longer.
inline constexpr std::size_t max_body_bytes = std::size_t{2} << 20U;
inline constexpr std::size_t max_inline_bytes = std::size_t{16} << 20U;

/// Frames are queued under the session's lock, and written one batch at a time, so that none can
/// land inside another.
class FrameWriter {
 public:
  template <class... Fields>
  void queue(FrameType type, const Fields&... fields) {
    begin(type, 0).put(fields...);
    end();
  }

  /// For a body that is built in steps. A frame with a payload must be followed by `queue_payload`,
  /// or by `load` and `add_payload`.
  ByteWriter& begin(FrameType type, std::size_t payload_bytes) {
    open_at_ = queued_.size();
    queued_.put(type, std::uint32_t{0}, static_cast<std::uint32_t>(payload_bytes));
    return queued_;
  }
  void end() noexcept {
    queued_.overwrite(open_at_ + offsetof(FrameHeader, body_bytes),
                      static_cast<std::uint32_t>(queued_.size() - open_at_ - sizeof(FrameHeader)));
  }

  void queue_payload(ConstBytes part) { queued_.put_raw(part.data(), part.size()); }

  [[nodiscard]] std::size_t queued_bytes() const noexcept { return queued_.size(); }

  /// Starts a batch with all that is queued, once the last batch is written.
  void load();
  void add_payload(ConstBytes part);
  /// Copies what is left of the batch, so that its payload's memory is no longer read.
  void copy_batch() {
    ByteWriter copy;
    for (const ConstBytes part : batch()) {
      copy.put_raw(part.data(), part.size());
    }
    batch_ = std::move(copy);
    parts_.assign(1, batch_.bytes());
    first_part_ = 0;
  }
  /// Gives its memory back, if all has been written.
  void trim() noexcept {
    if (batch_bytes_ == 0 && queued_.size() == 0) *this = {};
  }
  /// Zero when the batch is written.
  [[nodiscard]] std::size_t batch_bytes() const noexcept { return batch_bytes_; }
  /// What is left of the batch. `queue` leaves it alone, so it can be written without the lock.
  [[nodiscard]] std::span<const ConstBytes> batch() const noexcept {
    return std::span(parts_).subspan(first_part_);
  }
  /// Counts that many bytes of the batch as written.
  void advance(std::size_t written) noexcept;

 private:
  ByteWriter queued_;
  std::size_t open_at_ = 0;
  ByteWriter batch_;
  std::vector<ConstBytes> parts_;
  std::size_t first_part_ = 0;
  std::size_t batch_bytes_ = 0;
};

/// Gathers a header and its body in private memory. The caller reads the payload from the link.
class FrameReader {
 public:
  enum class Step { dry, partial, complete, malformed };

  explicit FrameReader(std::size_t max_description_bytes = 0)
      : max_description_bytes_(max_description_bytes) {}

  Step read_from(ByteStream& link);
  [[nodiscard]] bool between_frames() const noexcept { return header_read_ == 0; }
  [[nodiscard]] std::size_t partial_frame_bytes() const noexcept {
    return header_read_ + body_read_;
  }
  void trim() noexcept {
    if (between_frames()) body_ = std::vector<std::byte>();
  }

  /// After `complete`, until the next `read_from`.
  [[nodiscard]] const FrameHeader& header() const noexcept { return header_; }
  [[nodiscard]] ConstBytes body() const noexcept { return {body_.data(), header_.body_bytes}; }

 private:
  std::size_t max_description_bytes_;
  FrameHeader header_;
  std::size_t header_read_ = 0;
  std::vector<std::byte> body_;
  std::size_t body_read_ = 0;
};

}  // namespace manyworld::detail
