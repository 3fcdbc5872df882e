// A byte stream from one process to another through a ring in shared memory, with no lock.
#include "link/ring.hpp"

#include "core/time.hpp"

namespace manyworld::detail {
namespace {

/// Small enough that the reader copies one record out while the writer copies the next in.
constexpr std::size_t max_record_footprint = std::size_t{16} << 10U;

}  // namespace

void RingWriter::learn_consumed() noexcept {
  const std::uint64_t consumed = ring_.control->consumed.load() & ~(Ring::line - 1);
  if (consumed > known_consumed_ && consumed <= position_) known_consumed_ = consumed;
}

std::array<Bytes, 2> RingWriter::take_spent(std::size_t overlap) noexcept {
  learn_consumed();
  const std::size_t capacity = ring_.data.size();
  const auto minus = [](std::uint64_t from, std::uint64_t part) {
    return from - std::min(from, part);
  };
  // What is a whole lap old has been written again, or is the line of the next record's length.
  const std::uint64_t start =
      std::max(minus(spent_taken_, overlap), minus(position_ + Ring::line, capacity));
  if (std::exchange(spent_taken_, known_consumed_) == known_consumed_) return {};
  const std::size_t size = minus(known_consumed_, start);
  const std::size_t before_wrap = std::min(size, capacity - ring_.offset(start));
  return {ring_.data.subspan(ring_.offset(start), before_wrap),
          ring_.data.first(size - before_wrap)};
}

std::size_t RingWriter::room(std::size_t wanted) noexcept {
  const std::size_t capacity = ring_.data.size();
  const std::size_t needed =
      std::min({Ring::footprint(wanted), max_record_footprint, capacity - ring_.offset(position_)});
  // One line stays free for the next record's length.
  const auto free = [&] { return capacity - Ring::line - (position_ - known_consumed_); };
  if (free() < needed) learn_consumed();
  const std::size_t footprint = std::min(needed, free());
  return footprint == 0 ? 0 : std::min(wanted, footprint - Ring::length_bytes);
}

std::size_t RingWriter::write(std::span<const ConstBytes> parts, std::size_t skip,
                              std::size_t size) noexcept {
  const std::size_t length = room(size);
  if (length == 0) return 0;
  const bool full = Ring::footprint(length) == max_record_footprint;
  const StoreChoice::Pick pick = full ? stores_.next() : StoreChoice::Pick{Stores::cached, false};
  const TimePoint started = pick.timed ? Clock::now() : never;
  std::byte* out = open(length);
  std::size_t left = length;
  for (auto part = parts.begin(); left != 0; ++part) {
    const std::size_t skipped = std::min(skip, part->size());
    const std::size_t count = std::min(left, part->size() - skipped);
    copy_lines(out, part->data() + skipped, count, pick.stores);
    skip -= skipped;
    out += count;
    left -= count;
  }
  commit(length);
  if (pick.timed) stores_.took(Clock::now() - started);
  return length;
}

std::byte* RingWriter::open(std::size_t size) noexcept {
  ring_.length_at(position_ + Ring::footprint(size)).store(0, std::memory_order_relaxed);
  return ring_.data.data() + ring_.offset(position_) + Ring::length_bytes;
}

void RingWriter::commit(std::size_t size) noexcept {
  // Sequentially consistent, so that either the reader sees this or we see that it waits.
  ring_.length_at(position_).store(size);
  position_ += Ring::footprint(size);
}

std::size_t RingReader::read(Bytes into) noexcept {
  const std::size_t count = std::min(into.size(), peek().size());
  if (count == 0) return 0;
  copy_lines(into.data(), record_.data(), count, Stores::cached);
  skip(count);
  return count;
}

ConstBytes RingReader::peek() noexcept {
  if (record_.empty()) {
    const std::uint64_t length = ring_.length_at(position_).load(std::memory_order_acquire);
    if (length == 0 || corrupt_) return {};
    const ConstBytes rest = ring_.data.subspan(ring_.offset(position_) + Ring::length_bytes);
    corrupt_ = length > rest.size();
    if (corrupt_) return {};
    record_ = rest.first(length);
    position_ += Ring::footprint(length);
  }
  return record_;
}

void RingReader::skip(std::size_t count) noexcept {
  record_ = record_.subspan(count);
  // A writer waits only on a full ring, so it is enough to publish the position after each eighth
  // of the ring.
  if (record_.empty() && position_ - published_ >= ring_.data.size() / 8) {
    published_ = position_;
    ring_.control->consumed.store(position_);
    made_room_ = true;
  }
}

}  // namespace manyworld::detail
