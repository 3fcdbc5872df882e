// The sends and receives of a session, and how the API's arguments become one.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/operation.hpp"
#include "core/recycled.hpp"
#include "gpu/gpu.hpp"
#include "link/message_size.hpp"
#include "link/wire.hpp"
#include "manyworld/message.hpp"
#include "manyworld/options.hpp"
#include "manyworld/status.hpp"
#include "worlds/protocol/matcher.hpp"

namespace manyworld::detail {

struct Context;
class Memory;

inline MessageSize limits_of(const WorldOptions& options) noexcept {
  return {options.max_message_bytes, options.max_tensors, options.max_dimensions,
          options.max_metadata_bytes};
}

/// Contiguous copies, each on its original's device. It blocks. Throws Exception.
std::vector<Tensor> copies_of(std::span<const Tensor> tensors, const Memory& memory);

/// A place in the packed bytes of some contiguous tensors.
class PayloadCursor {
 public:
  /// The next run of at most `limit` bytes; empty at the end.
  Bytes peek(std::span<const Tensor> tensors, std::size_t limit) noexcept {
    while (index_ < tensors.size() && offset_ == tensors[index_].nbytes()) {
      ++index_;
      offset_ = 0;
    }
    if (index_ == tensors.size()) return {};
    const Tensor& tensor = tensors[index_];
    return {static_cast<std::byte*>(tensor.data()) + offset_,
            std::min(limit, tensor.nbytes() - offset_)};
  }
  void advance(std::size_t bytes) noexcept {
    offset_ += bytes;
    passed_ += bytes;
  }
  [[nodiscard]] std::size_t passed() const noexcept { return passed_; }

 private:
  std::size_t index_ = 0;
  std::size_t offset_ = 0;
  std::size_t passed_ = 0;
};

/// What a session keeps about each of its operations, under its lock.
struct Pending {
  /// Set when the operation is posted, and fixed from then on.
  std::shared_ptr<Session> session;
  TimePoint deadline = never;
  /// Somebody sleeps on it or has a callback.
  bool attended = false;
  /// Nobody will take its result.
  bool abandoned = false;
  /// Its error tells the program of the session's end.
  bool reports_loss = false;
};

class SendOp final : public OperationOf<void>, public Send, public Pending {
 public:
  enum class Stage { queued, copying, writing, offered, accepted };

  /// Checks the arguments. If they are wrong, `refusal` is set.
  SendOp(const Context& context, int rank, std::span<const Tensor> given,
         const SendOptions& options);

  /// For a `strided` send, before it is posted: copies its CPU tensors together, unless the peer
  /// would not take them. If it does not, `refusal` is set.
  void pack(const Context& context, int rank, const MessageSize& peer_limits);
  /// Why the peer would not take it.
  [[nodiscard]] Error refusal_by_peer(const Context& context, int rank,
                                      const MessageSize& peer_limits) const;
  /// Settles whether it travels with its header, and so what it costs.
  void price(bool with_header);
  void replace_payload(std::vector<Tensor> copies);
  /// Copies `tensors`, once the GPU has written them. It blocks, and so is called without the lock.
  /// Throws Exception.
  [[nodiscard]] std::vector<Tensor> copy_tensors(const Memory& memory) const;
  /// Before it is posted: copies its tensors, and reads the copies. If it cannot, `refusal` is set.
  void keep_copies(const Context& context, int rank);
  /// Reads `copies` from now on, and leaves the caller's tensors in their place.
  void swap_tensors(std::vector<Tensor>& copies) noexcept;

  std::unique_ptr<Error> refusal;
  /// What the message is described by.
  std::span<const Tensor> tensors;
  /// What moves: `tensors`, or copies of them. Once it is not held they are contiguous and on one
  /// side.
  std::span<const Tensor> payload;
  /// When the GPU has finished writing `tensors`; null if it had at the start.
  std::shared_ptr<const GpuEvent> written;
  /// Whether it must copy `tensors` if its Work is dropped.
  bool copies_if_dropped = true;
  bool strided = false;
  bool on_gpu = false;
  bool inlined = false;
  std::string metadata;
  std::size_t payload_bytes = 0;
  MessageSize size;
  /// Where its latency goes; null if it is not timed.
  Histogram* timed_in = nullptr;
  TimePoint started = never;

  Stage stage = Stage::queued;
  std::uint64_t offer = 0;
  PayloadCursor cursor;
  /// Why it is to be given up as soon as that can be done.
  std::optional<Errc> withdrawing;
  /// An accepted offer ends once the receiver has all of it and the route has let go of it.
  bool acknowledged = false;
  bool moved = false;

 private:
  Poll poll() override;
  void mark_sleeping() override;
  void request_cancel() override;
  void abandon(bool detached) override;
  [[nodiscard]] SerialQueue* callback_queue() const override;

  [[nodiscard]] std::span<Tensor> own_tensors() noexcept {
    return several_.empty() ? std::span(&only_, tensors.size()) : std::span(several_);
  }

  Tensor only_;
  std::vector<Tensor> several_;
  std::vector<Tensor> copies_;
};

/// A send or collective that has failed before it reached a session. If its Work is dropped unread,
/// the log says so.
Work<void> refused_work(const Context& context, Error error);

/// Where a delivered message stood in its session's queue, in case it has to go back.
struct Provenance {
  std::uint64_t sequence = 0;
  std::size_t cost = 0;
  const Allocator* made_by = nullptr;
};

class RecvOp final : public OperationOf<Message>,
                     public Receive,
                     public Pending,
                     public Recycled<RecvOp> {
 public:
  /// With `buffers` it is a `recv_into`. If the arguments are wrong, `refusal` is set.
  RecvOp(const Context& context, int rank, std::optional<std::span<const Tensor>> buffers,
         const RecvOptions& options);

  std::unique_ptr<Error> refusal;
  /// The buffers are in `value.tensors`.
  bool into = false;
  /// When the GPU has finished with them; null if it had at the start.
  std::shared_ptr<const GpuEvent> buffers_free;
  std::shared_ptr<const Allocator> allocator;
  /// It was dropped, not detached, so its message must not be lost.
  bool returns_message = false;
  Provenance provenance;

 private:
  Poll poll() override;
  void mark_sleeping() override;
  void request_cancel() override;
  void abandon(bool detached) override;
  [[nodiscard]] SerialQueue* callback_queue() const override;
};

}  // namespace manyworld::detail
