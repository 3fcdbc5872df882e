// CollectiveStream: a session's traffic for collectives.
#include "protocol/collective_stream.hpp"

#include <algorithm>

namespace manyworld::detail {
namespace {

constexpr std::size_t room_for_stream_headers = 64;
constexpr std::size_t waste_bytes = std::size_t{16} << 10U;
/// Far more than a peer that keeps to the protocol can send before the notes are taken.
constexpr std::size_t max_gate_note_backlog = std::size_t{8} << 20U;

}  // namespace

void CollectiveStream::cut_off(StreamTransfer& transfer) {
  state_.fail(transfer,
              {.code = Errc::peer_lost, .cause = "a transfer of the collective was cut off"});
}

void CollectiveStream::finish_first(std::vector<StreamTransfer*>& transfers) {
  state_.succeed(*transfers.front());
  transfers.erase(transfers.begin());
}

void CollectiveStream::send(std::uint64_t epoch, StreamTransfer& transfer) {
  if (!carries(epoch)) return cut_off(transfer);
  sends_.push_back(&transfer);
}

void CollectiveStream::receive(std::uint64_t epoch, StreamTransfer& transfer) {
  if (!carries(epoch)) return cut_off(transfer);
  receives_.push_back(&transfer);
  announced_ += transfer.rest.size();
  state_.frames.queue(FrameType::room, epoch, std::uint64_t{transfer.rest.size()});
}

void CollectiveStream::close() noexcept {
  epoch_ = 0;
  announced_ = 0;
  stale_ = true;
  has_abandoned_ = true;
}

void CollectiveStream::fail_those_not_in_use(bool reading, bool writing) {
  if (!reading) {
    for (StreamTransfer* transfer : std::exchange(receives_, {})) cut_off(*transfer);
  }
  if (!writing || !in_batch_) {
    // The frame must be finished even so, and a frozen peer must not keep the memory in use.
    if (std::exchange(in_batch_, false) && state_.phase == SessionState::Phase::live) {
      state_.frames.copy_batch();
    }
    for (StreamTransfer* transfer : std::exchange(sends_, {})) cut_off(*transfer);
  }
  has_abandoned_ = !sends_.empty() || !receives_.empty();
}

bool CollectiveStream::load_batch(std::size_t step) {
  if (sends_.empty() || room_ == 0 || room_epoch_ != epoch_) return false;
  Bytes& rest = sends_.front()->rest;
  const std::size_t bytes = std::min({rest.size(), step - room_for_stream_headers, room_});
  FrameWriter& frames = state_.frames;
  frames.begin(FrameType::stream, bytes).put(epoch_);
  frames.end();
  frames.load();
  frames.add_payload(rest.first(bytes));
  rest = rest.subspan(bytes);
  room_ -= bytes;
  in_batch_ = true;
  return true;
}

void CollectiveStream::on_batch_written() {
  if (std::exchange(in_batch_, false) && sends_.front()->rest.empty()) finish_first(sends_);
}

bool CollectiveStream::on_frame(const FrameHeader& header, ByteReader& body) {
  if (header.type == FrameType::gate) {
    const ConstBytes note = body.rest();
    if (gate_notes_.size() + note.size() > max_gate_note_backlog) return false;
    gate_notes_.put(static_cast<std::uint32_t>(note.size()));
    gate_notes_.put_raw(note.data(), note.size());
    state_.effects.raise(Effects::Signal::gate_notes_arrived);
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

Bytes CollectiveStream::payload_space() {
  if (stale_) waste_.resize(waste_bytes);
  const Bytes space = stale_ ? Bytes(waste_) : receives_.front()->rest;
  return space.first(std::min(space.size(), payload_left_));
}

void CollectiveStream::on_payload(std::size_t bytes) {
  payload_left_ -= bytes;
  if (stale_) return;
  Bytes& rest = receives_.front()->rest;
  rest = rest.subspan(bytes);
  if (rest.empty()) finish_first(receives_);
}

}  // namespace manyworld::detail
