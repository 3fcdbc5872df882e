// LinkDriver: moves bytes between a session's link and its SessionCore.
#include "worlds/runtime/link_driver.hpp"

#include <array>

#include "worlds/runtime/operations.hpp"

namespace manyworld::detail {
namespace {

/// Copies above this size run outside the lock.
constexpr std::size_t bulk_bytes = std::size_t{16} << 10U;

std::size_t fold_from(Link& link, Fold& fold, Bytes own) {
  const ConstBytes next = link.peek();
  const std::size_t bytes = std::min({next.size(), own.size(), bulk_bytes});
  if (bytes == 0) return 0;
  fold.take(own.data(), next.first(bytes));
  link.skip(bytes);
  return bytes;
}

}  // namespace

void LinkDriver::start(std::unique_ptr<Link> link, const MessageSize& limits, ControlLoop& loop,
                       Job on_ready) {
  reader_ = FrameReader(max_description_bytes(limits));
  link_ = std::move(link);
  link_->start(loop, std::move(on_ready));
}

void LinkDriver::close() noexcept {
  link_.reset();
  reader_ = FrameReader();
}

std::size_t LinkDriver::read_step(BareLock& lock) {
  if (const Bytes space = core_.payload_space(); !space.empty()) return read_payload(lock, space);
  const FrameReader::Step step = reader_.read_from(*link_);
  if (step == FrameReader::Step::dry) return 0;
  if (step == FrameReader::Step::partial) return bulk_bytes;
  const FrameHeader& header = reader_.header();
  if (step == FrameReader::Step::malformed) {
    core_.on_malformed_frame(header.type);
    return 1;
  }
  if (header.type != FrameType::heartbeat) ++traffic_;
  core_.on_frame(header, reader_.body(),
                 starts_message(header.type) ? latencies_.start_delivery() : never);
  return 1;
}

std::size_t LinkDriver::read_payload(BareLock& lock, Bytes space) {
  auto* stream_op = static_cast<StreamOp*>(core_.filling_transfer());
  std::size_t bytes = 0;
  if (stream_op != nullptr && stream_op->fold) {
    bytes = fold_from(*link_, *stream_op->fold, space);
  } else if (core_.payload_left() > std::max(space.size(), bulk_bytes) &&
             space.size() < Link::max_step) {
    std::array<Bytes, Link::max_runs> room;
    const std::span<const Bytes> runs = core_.payload_runs(Link::max_step, room);
    bytes = lock.unlocked([&] { return link_->read_scattered(runs); });
  } else if (space.size() > bulk_bytes) {
    bytes = lock.unlocked([&] { return link_->read(space); });
  } else {
    bytes = link_->read(space);
  }
  if (bytes == 0 || !core_.live()) return 0;
  ++traffic_;
  core_.on_payload(bytes);
  return bytes;
}

void LinkDriver::check_for_end() {
  if (!core_.live()) return;
  if (const std::optional<std::string> reason = link_->end_reason()) core_.lose(*reason);
}

void LinkDriver::write(BareLock& lock, bool waiting) {
  if (!core_.begin_writing()) return;
  // Each write to a socket has a high price, but other worlds wait for the control thread.
  const bool long_steps = waiting && link_->route() == Route::tcp;
  const std::size_t chunk = link_->chunk_limit();
  const SessionCore::Steps steps{
      std::min(chunk, long_steps ? Link::max_socket_write : Link::max_step),
      std::min(chunk, Link::max_step)};
  try {
    for (std::size_t spent = 0; core_.live();) {
      if (core_.batch_bytes() == 0 && !core_.load_batch(steps)) break;
      if (spent >= Link::max_step) break;
      const auto copy = [this, batch = core_.batch()] { return link_->write(batch); };
      const std::size_t bytes = core_.batch_bytes() > bulk_bytes ? lock.unlocked(copy) : copy();
      if (bytes == 0) break;
      if (core_.batch_has_messages()) ++traffic_;
      spent += std::max(bytes, least_step_cost);
      core_.on_written(bytes);
    }
  } catch (...) {
    core_.end_writing();
    throw;
  }
  core_.end_writing();
}

}  // namespace manyworld::detail
