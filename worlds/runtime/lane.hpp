// Lane: a session's traffic for collectives, apart from its messages. Under the session's lock.
//
// It has notes, which the gate bounds, and a stream of bytes each way. Those move only into memory
// that the receiver has announced, so they need no window and are never buffered.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "collective/fold.hpp"
#include "collective/gate_note.hpp"
#include "core/operation.hpp"
#include "link/frame.hpp"

namespace manyworld::detail {

/// One run of bytes in a lane's stream.
class StreamOp : public OperationOf<void> {
 public:
  StreamOp(Bytes memory, const std::optional<Fold>& how) : rest(memory), fold(how) {}

  Bytes rest;
  /// Set for a receive whose bytes are combined with the memory.
  std::optional<Fold> fold;
};

class Lane {
 public:
  explicit Lane(Session& session) : session_(session) {}

  /// `on_notes` is called, with the lock held, when a note has come.
  void listen(std::function<void()> on_notes) { on_notes_ = std::move(on_notes); }
  void tell(const GateNote& note);
  /// It needs no lock.
  [[nodiscard]] bool has_notes() const noexcept { return has_notes_.load(); }
  /// Swaps the notes that have come, each after its length, with the empty `notes`.
  void take_notes(ByteWriter& notes) noexcept;

  /// From now on it carries this epoch's streams.
  void open(std::uint64_t epoch) noexcept { epoch_ = epoch; }
  /// These fail unless the lane is open for `epoch`.
  void send(std::uint64_t epoch, StreamOp& op);
  void receive(std::uint64_t epoch, StreamOp& op);
  /// Fails every transfer, each as soon as no thread is copying its memory.
  void close();

  /// As Outbound's and Inbound's.
  bool load(FrameWriter& writer);
  void on_written();
  bool on_frame(const FrameHeader& header, ByteReader& body);
  Bytes payload_space();
  void on_payload(std::size_t bytes);
  /// Null unless the next bytes for `payload_space` go through a fold.
  [[nodiscard]] Fold* fold() const noexcept {
    if (payload_left_ == 0 || stale_) return nullptr;
    std::optional<Fold>& fold = receives_.front()->fold;
    return fold ? &*fold : nullptr;
  }
  /// Ends the transfers of a closed lane whose memory is free by now.
  void let_go(bool reading, bool writing) {
    if (abandoned_) end_abandoned(reading, writing);
  }
  /// It has nothing to write and nothing to end.
  [[nodiscard]] bool settled() const noexcept { return sends_.empty() && !abandoned_; }
  [[nodiscard]] bool in_payload() const noexcept { return payload_left_ != 0; }

 private:
  static void cut_off(StreamOp& op);
  void end_abandoned(bool reading, bool writing);

  Session& session_;
  std::function<void()> on_notes_;
  ByteWriter notes_;
  std::atomic<bool> has_notes_{false};

  /// 0 while it is closed.
  std::uint64_t epoch_ = 0;
  bool abandoned_ = false;

  std::vector<Ref<StreamOp>> sends_;
  /// The room that the peer has announced, and for which epoch.
  std::uint64_t room_ = 0;
  std::uint64_t room_epoch_ = 0;
  /// The first send has bytes in the writer's batch.
  bool loaded_ = false;

  std::vector<Ref<StreamOp>> receives_;
  std::uint64_t announced_ = 0;
  std::size_t payload_left_ = 0;
  /// The payload that is coming belongs to an epoch that has ended here.
  bool stale_ = false;
  std::vector<std::byte> waste_;
};

}  // namespace manyworld::detail
