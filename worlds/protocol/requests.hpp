// What the protocol knows of a send, a receive and a transfer on the collective stream.
//
// The runtime's operations derive from these. The protocol never owns or frees one: it lists a
// request from its posting until it appends it to `Effects::finished`.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "core/time_point.hpp"
#include "link/message_size.hpp"
#include "link/wire.hpp"
#include "manyworld/error.hpp"
#include "manyworld/message.hpp"
#include "protocol/matcher.hpp"
#include "protocol/payload_cursor.hpp"
#include "protocol/send_queue.hpp"

namespace manyworld::detail {

struct Request {
  enum class Kind : std::uint8_t { send, receive, stream_transfer };

  explicit Request(Kind its_kind) noexcept : kind(its_kind) {}

  const Kind kind;
  /// The protocol is done with it, and touches neither it nor its memory again.
  bool finished = false;
  /// The program has dropped or detached its Work, and so will never see its result.
  bool dropped = false;
  /// Its error is the session's own end.
  bool failed_with_loss = false;
  TimePoint deadline = never;
  /// Set if it has finished with an error.
  std::unique_ptr<Error> error;
  Request* next_finished = nullptr;
};

struct SendRequest : Request, Send {
  enum class Stage : std::uint8_t {
    queued,
    staging,   ///< Still queued, while a worker copies its GPU tensors.
    in_batch,  ///< Its header and payload are being written together.
    offered,
    accepted,  ///< Or pushed. It can no longer be withdrawn.
  };

  SendRequest() noexcept : Request(Kind::send) {}

  // Set before it is posted. If it has GPU tensors, so is `held`.

  /// What the message's description is made from.
  std::span<const Tensor> tensors;
  /// What moves: `tensors`, or copies of them. Unless it is `held`, they are contiguous or, for the
  /// link, blocks; and all in host memory or all on the GPU.
  std::span<const Tensor> payload;
  std::string metadata;
  MessageSize size;

  // The Sender's.

  Stage stage = Stage::queued;
  bool on_gpu = false;
  /// Its payload travels with its header, and is not offered.
  bool inlined = false;
  /// An accepted offer finishes once the route has let go of it, and the receiver has confirmed it
  /// if it is going to.
  bool acknowledged = false;
  bool moved = false;
  /// It has timed out or was cancelled, and finishes with this as soon as it can.
  std::optional<Errc> withdrawing;
  std::uint64_t offer = 0;
  PayloadCursor cursor;
};

/// What is needed to return a delivered message to its place in the queue.
struct Provenance {
  std::uint64_t sequence = 0;
  std::size_t cost = 0;
  /// Which of the program's allocators made its tensors, if one did. It is only compared.
  const Allocator* made_by = nullptr;
  /// When its header came, if its delivery is being timed.
  TimePoint timed_from = never;
};

struct ReceiveRequest : Request, Receive {
  explicit ReceiveRequest(Message& result) noexcept : Request(Kind::receive), message(result) {}

  /// Where the result goes. A `recv_into` starts with its buffers in `message.tensors`.
  Message& message;
  bool into = false;
  /// The GPU was still using those buffers when it was posted.
  bool buffers_busy = false;
  /// Its Work was dropped after the match, so its message goes back to the queue.
  bool returns_message = false;
  std::shared_ptr<const Allocator> allocator;
  Provenance provenance;
};

/// One run of bytes on the collective stream, in either direction.
struct StreamTransfer : Request {
  explicit StreamTransfer(Bytes memory) noexcept : Request(Kind::stream_transfer), rest(memory) {}

  /// The part that has not moved yet.
  Bytes rest;
};

}  // namespace manyworld::detail
