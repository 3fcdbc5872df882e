// Lane: a session's traffic for collectives, apart from its messages.
#include "worlds/runtime/lane.hpp"

#include "worlds/runtime/session.hpp"

namespace manyworld::detail {
namespace {

constexpr std::size_t stream_chunk_bytes = Link::max_step - 64;
constexpr std::size_t waste_bytes = std::size_t{16} << 10U;
/// Far more than a peer that keeps to the protocol gets in before the notes are taken.
constexpr std::size_t max_note_backlog = std::size_t{8} << 20U;

void finish_first(std::vector<Ref<StreamOp>>& ops) {
  ops.front()->succeed();
  ops.erase(ops.begin());
}

}  // namespace

void Lane::tell(const GateNote& note) {
  if (!session_.live()) return;
  encode_gate_note(session_.writer().begin(FrameType::gate, 0), note);
  session_.writer().end();
}

void Lane::take_notes(ByteWriter& notes) noexcept {
  std::swap(notes, notes_);
  has_notes_.store(false, std::memory_order_relaxed);
}

void Lane::cut_off(StreamOp& op) {
  op.fail({.code = Errc::peer_lost, .cause = "a transfer of the collective was cut off"});
}

void Lane::send(std::uint64_t epoch, StreamOp& op) {
  if (epoch != epoch_ || !session_.live()) return cut_off(op);
  sends_.emplace_back(op);
}

void Lane::receive(std::uint64_t epoch, StreamOp& op) {
  if (epoch != epoch_ || !session_.live()) return cut_off(op);
  receives_.emplace_back(op);
  announced_ += op.rest.size();
  session_.writer().queue(FrameType::room, epoch, std::uint64_t{op.rest.size()});
}

void Lane::close() {
  epoch_ = 0;
  announced_ = 0;
  stale_ = true;
  abandoned_ = true;
}

void Lane::end_abandoned(bool reading, bool writing) {
  if (!reading) {
    for (const Ref<StreamOp>& op : std::exchange(receives_, {})) cut_off(*op);
  }
  if (!writing || !loaded_) {
    // A peer may have read all of it, and left, before the writing thread had the lock again.
    if (loaded_ && session_.writer().batch_bytes() == 0) on_written();
    // The frame must be finished even so, and a frozen peer must not keep its memory in use.
    if (std::exchange(loaded_, false) && session_.live()) session_.writer().copy_batch();
    for (const Ref<StreamOp>& op : std::exchange(sends_, {})) cut_off(*op);
  }
  abandoned_ = !sends_.empty() || !receives_.empty();
}

bool Lane::load(FrameWriter& writer) {
  if (sends_.empty() || room_ == 0 || room_epoch_ != epoch_) return false;
  Bytes& rest = sends_.front()->rest;
  const std::size_t bytes = std::min({rest.size(), stream_chunk_bytes, room_});
  writer.begin(FrameType::stream, bytes).put(epoch_);
  writer.end();
  writer.load();
  writer.add_payload(rest.first(bytes));
  rest = rest.subspan(bytes);
  room_ -= bytes;
  return loaded_ = true;
}

void Lane::on_written() {
  if (std::exchange(loaded_, false) && sends_.front()->rest.empty()) finish_first(sends_);
}

bool Lane::on_frame(const FrameHeader& header, ByteReader& body) {
  if (header.type == FrameType::gate) {
    const ConstBytes note = body.rest();
    if (notes_.size() + note.size() > max_note_backlog) return false;
    notes_.put(static_cast<std::uint32_t>(note.size()));
    notes_.put_raw(note.data(), note.size());
    has_notes_ = true;
    if (on_notes_) on_notes_();
    return true;
  }
  const auto epoch = body.get<std::uint64_t>();
  if (epoch == 0) return false;
  if (header.type == FrameType::room) {
    if (std::exchange(room_epoch_, epoch) != epoch) room_ = 0;
    room_ += body.get<std::uint64_t>();
    return true;
  }
  stale_ = epoch != epoch_;
  if (!stale_ && header.payload_bytes > announced_) return false;
  payload_left_ = header.payload_bytes;
  if (!stale_) announced_ -= payload_left_;
  return true;
}

Bytes Lane::payload_space() {
  if (payload_left_ == 0) return {};
  if (stale_) waste_.resize(waste_bytes);
  const Bytes space = stale_ ? Bytes(waste_) : receives_.front()->rest;
  return space.first(std::min(space.size(), payload_left_));
}

void Lane::on_payload(std::size_t bytes) {
  payload_left_ -= bytes;
  if (stale_) return;
  Bytes& rest = receives_.front()->rest;
  rest = rest.subspan(bytes);
  if (rest.empty()) finish_first(receives_);
}

}  // namespace manyworld::detail
