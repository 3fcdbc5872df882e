// The operations behind the Works of a session, and how the API's arguments become one.
//
// Each is two things. As an Operation it is what the program waits for. As a Request it is what the
// protocol works on, under the slot's lock. The Request finishes first, and the Operation ends when
// the slot's Outbox publishes it.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "collective/fold.hpp"
#include "core/operation.hpp"
#include "core/recycled.hpp"
#include "gpu/gpu.hpp"
#include "manyworld/options.hpp"
#include "manyworld/status.hpp"
#include "protocol/requests.hpp"

namespace manyworld::detail {

struct Context;
class Memory;

/// Contiguous copies, each on its original's device. It blocks.
Result<std::vector<Tensor>> copies_of(std::span<const Tensor> tensors, const Memory& memory);

/// What the runtime keeps about a send or a receive.
struct PostedOp {
  /// Set when the operation is posted, and fixed from then on.
  std::shared_ptr<Session> session;
  /// Set if its arguments are wrong. It then fails without reaching the protocol.
  std::unique_ptr<Error> refusal;

  // Under the slot's lock.

  /// A thread sleeps on it, or it has a callback. Either way nobody polls for it.
  bool has_sleeper = false;
  /// Its error counts as a report in the LossLedger.
  bool reports_loss = false;
};

class SendOp final : public OperationOf<void>, public SendRequest, public PostedOp {
 public:
  SendOp(const Context& context, int rank, std::span<const Tensor> given,
         const SendOptions& options);

  // These two are for before it is posted. They set `refusal` if they fail.

  /// Copies its strided CPU tensors together, unless the peer would not take them.
  void pack(const Context& context, int rank, const MessageSize& peer_limits);
  /// Copies all its tensors, and reads the copies from now on.
  void keep_copies(const Context& context, int rank);

  /// Copies `tensors`, once the GPU has written them. It blocks, so it is called without the lock.
  [[nodiscard]] Result<std::vector<Tensor>> copy_tensors(const Memory& memory) const;
  /// Reads `copies` from now on, and leaves the caller's tensors in their place.
  void swap_tensors(std::vector<Tensor>& copies) noexcept;
  void replace_payload(std::vector<Tensor> staged);

  /// When the GPU has finished writing `tensors`; null if it had at the start.
  std::shared_ptr<const GpuEvent> written;
  /// It has CPU tensors that cannot go as they lie.
  bool strided = false;
  /// It reads the caller's memory, and was not told to borrow it.
  bool copies_if_dropped = true;
  /// `never` unless it is being timed.
  TimePoint started = never;
  Histogram Latencies::*timed_as = &Latencies::large_send;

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
  std::vector<Tensor> staged_;
};

class RecvOp final : public OperationOf<Message>,
                     public ReceiveRequest,
                     public PostedOp,
                     public Recycled<RecvOp> {
 public:
  /// With `buffers` it is a `recv_into`.
  RecvOp(const Context& context, int rank, const std::optional<std::span<const Tensor>>& buffers,
         const RecvOptions& options);

  /// When the GPU has finished with the buffers; null if it had at the start.
  std::shared_ptr<const GpuEvent> buffers_free;

 private:
  Poll poll() override;
  void mark_sleeping() override;
  void request_cancel() override;
  void abandon(bool detached) override;
  [[nodiscard]] SerialQueue* callback_queue() const override;
};

/// One run of bytes on a session's collective stream.
class StreamOp : public OperationOf<void>, public StreamTransfer {
 public:
  StreamOp(Bytes memory, const std::optional<Fold>& how) : StreamTransfer(memory), fold(how) {}

  /// Set for a receive whose bytes are combined with the memory.
  std::optional<Fold> fold;
};

/// The Work of a send that took the short cut, and so has succeeded before its call returns.
Work<void> sent_work(const Context& context);

/// A send or collective that has failed before it reached a session. If its Work is dropped unread,
/// the log says so.
Work<void> refused_work(const Context& context, Error error);

}  // namespace manyworld::detail
