// CollectiveStream: a session's traffic for collectives, apart from its messages.
//
// It carries gate notes, and a stream of bytes each way. Those bytes move only into memory that the
// receiver has announced with a `room` frame, so they need no window and are never buffered.
#pragma once

#include <vector>

#include "protocol/session_state.hpp"

namespace manyworld::detail {

class CollectiveStream {
 public:
  explicit CollectiveStream(SessionState& state) : state_(state) {}

  /// Swaps the gate notes that have come, each after its length, with the empty `notes`.
  void take_gate_notes(ByteWriter& notes) noexcept { std::swap(notes, gate_notes_); }

  /// From now on it carries this epoch's bytes.
  void open(std::uint64_t epoch) noexcept { epoch_ = epoch; }
  /// These fail unless it is open for `epoch`.
  void send(std::uint64_t epoch, StreamTransfer& transfer);
  void receive(std::uint64_t epoch, StreamTransfer& transfer);
  /// Gives up every transfer. Each fails in `fail_abandoned`.
  void close() noexcept;
  /// Fails the transfers of a closed stream, except those that a thread is copying just now.
  void fail_abandoned(bool reading, bool writing) {
    if (has_abandoned_) fail_those_not_in_use(reading, writing);
  }

  /// As those of Sender and Receiver.
  bool load_batch(std::size_t step);
  void on_batch_written();
  bool on_frame(const FrameHeader& header, ByteReader& body);
  Bytes payload_space();
  void on_payload(std::size_t bytes);
  /// The transfer that `payload_space` belongs to. Null if those bytes are to be thrown away.
  [[nodiscard]] StreamTransfer* filling() const noexcept {
    return payload_left_ == 0 || stale_ ? nullptr : receives_.front();
  }

  /// It has nothing to write and nothing to fail.
  [[nodiscard]] bool idle() const noexcept { return sends_.empty() && !has_abandoned_; }
  [[nodiscard]] bool in_payload() const noexcept { return payload_left_ != 0; }

 private:
  [[nodiscard]] bool carries(std::uint64_t epoch) const noexcept {
    return epoch == epoch_ && state_.phase == SessionState::Phase::live;
  }
  void cut_off(StreamTransfer& transfer);
  void finish_first(std::vector<StreamTransfer*>& transfers);
  void fail_those_not_in_use(bool reading, bool writing);

  SessionState& state_;
  ByteWriter gate_notes_;

  /// 0 while it is closed.
  std::uint64_t epoch_ = 0;
  bool has_abandoned_ = false;

  std::vector<StreamTransfer*> sends_;
  /// The room that the peer has announced, and for which epoch.
  std::uint64_t room_ = 0;
  std::uint64_t room_epoch_ = 0;
  /// The first send has bytes in the batch.
  bool in_batch_ = false;

  std::vector<StreamTransfer*> receives_;
  /// The room that this side has announced, less what has come.
  std::uint64_t announced_ = 0;
  std::size_t payload_left_ = 0;
  /// The payload that is coming belongs to an epoch that has ended here, and goes into `waste_`.
  bool stale_ = false;
  std::vector<std::byte> waste_;
};

}  // namespace manyworld::detail
