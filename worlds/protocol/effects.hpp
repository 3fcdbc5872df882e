// Effects: what the protocol asks the runtime to do.
//
// The protocol calls nothing outside itself. Each input appends to one reused Effects, and the
// runtime carries that out after the input has returned. So no input runs inside another.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "link/frame.hpp"
#include "link/spec_list.hpp"
#include "manyworld/backend.hpp"
#include "protocol/requests.hpp"

namespace manyworld::detail {

/// Requests that have finished, oldest first.
class FinishedRequests {
 public:
  [[nodiscard]] bool empty() const noexcept { return first_ == nullptr; }
  [[nodiscard]] const Request* last() const noexcept { return empty() ? nullptr : last_; }

  void push(Request& request) noexcept {
    (first_ == nullptr ? first_ : last_->next_finished) = &request;
    last_ = &request;
  }
  /// Null if there is none.
  Request* pop() noexcept {
    return first_ == nullptr ? nullptr : std::exchange(first_, first_->next_finished);
  }

 private:
  Request* first_ = nullptr;
  Request* last_ = nullptr;
};

/// Memory that an incoming message needs, or a copy to where its receive wants it. The runtime
/// answers with `SessionCore::on_placed`.
struct PlacementJob {
  enum class Task {
    allocate,          ///< Make the tensors that the payload will arrive in.
    wait_for_buffers,  ///< It will arrive in `buffers`, once the GPU is done with them.
    copy,              ///< It has arrived in `landed`: copy it to `buffers`, or to new tensors.
  };

  /// The message. It may be gone by the time that the job is done.
  std::uint64_t sequence = 0;
  Task task = Task::allocate;
  /// False if it takes only host memory from the world's pool. It must then be done before the
  /// link is read again.
  bool may_block = true;
  /// Where the payload arrives: in host memory, or on the world's GPU.
  Device side{};
  /// With the devices where `recv` delivers them.
  SpecList specs{};
  std::vector<Tensor> landed{};
  std::shared_ptr<const Allocator> allocator{};
  /// Those of a `recv_into`.
  std::optional<std::vector<Tensor>> buffers{};
  /// Set if the job must first wait until the GPU is done with this receive's buffers.
  ReceiveRequest* busy_receive = nullptr;
};

/// An accepted offer whose payload a channel is to move. The runtime answers with
/// `SessionCore::on_channel_transfer_finished`.
struct ChannelTransfer {
  Route route;
  bool incoming;
  std::uint64_t offer;
  std::span<const Tensor> tensors;
};

/// A frame that is not about messages or collectives. Its body lasts until the link is read again.
struct RuntimeFrame {
  FrameType type{};
  ConstBytes body;
};

class Effects {
 public:
  /// All that is rarer than a finished request.
  enum class Signal : unsigned {
    placements = 1U << 0U,         ///< See the list of that name.
    sends_to_stage = 1U << 1U,     ///< The same.
    channel_transfers = 1U << 2U,  ///< The same.
    channels_to_open = 1U << 3U,   ///< The same.
    runtime_frame = 1U << 4U,      ///< See the field of that name.
    gate_notes_arrived = 1U << 5U,
    /// An incoming large payload has started or moved, so it has not stalled.
    transfer_moved = 1U << 6U,
    /// The goodbye is written: close the link for writing.
    goodbye_written = 1U << 7U,
    /// Abort the channels, `hold` for each that still uses memory, and then call `release_hold`
    /// once.
    session_ended = 1U << 8U,
    /// The session has ended and nothing uses its memory: close the link.
    session_released = 1U << 9U,
    /// What the session holds against the manager's budget has changed.
    prefetch_changed = 1U << 10U,
  };

  void raise(Signal signal) noexcept { signals_ |= static_cast<unsigned>(signal); }
  /// Whether `signal` was raised. It is lowered again.
  bool take(Signal signal) noexcept {
    const auto bit = static_cast<unsigned>(signal);
    return (std::exchange(signals_, signals_ & ~bit) & bit) != 0;
  }
  [[nodiscard]] bool has_signals() const noexcept { return signals_ != 0; }

  FinishedRequests finished;
  std::vector<PlacementJob> placements;
  /// Held sends, for `SessionCore::begin_staging` or `release_held`. Skip any that has finished.
  std::vector<SendRequest*> sends_to_stage;
  /// Skip these two if the session has ended.
  std::vector<ChannelTransfer> channel_transfers;
  std::vector<Route> channels_to_open;
  RuntimeFrame runtime_frame;

 private:
  unsigned signals_ = 0;
};

}  // namespace manyworld::detail
