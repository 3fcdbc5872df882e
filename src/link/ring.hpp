// A byte stream from one process to another through a ring in shared memory, with no lock.
//
// The ring holds records, each on a cache line of its own: a 64-bit length and then the bytes. The
// writer clears the next record's length and then publishes this one's, so if it dies at any point
// the reader sees only whole records. Neither side trusts what the other wrote.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <utility>

#include "link/ring_copy.hpp"
#include "link/wire.hpp"

namespace manyworld::detail {

/// Shared. All zero is the initial state.
struct RingControl {
  /// How far the reader has read, now and then. Positions only grow.
  alignas(128) std::atomic<std::uint64_t> consumed;
  /// Set by a side that wants the doorbell rung, and cleared by the side that rings.
  alignas(128) std::atomic<std::uint32_t> reader_waits;
  alignas(128) std::atomic<std::uint32_t> writer_waits;
  /// The writer's heartbeat: its monotonic clock, in nanoseconds.
  alignas(128) std::atomic<std::int64_t> pulse;
};

/// One process's view of a ring. `data.size()` is a power of two, and at least 1 KiB.
struct Ring {
  RingControl* control = nullptr;
  Bytes data;

  static constexpr std::size_t line = 64;
  static constexpr std::size_t length_bytes = 8;

  [[nodiscard]] std::size_t offset(std::uint64_t position) const noexcept {
    return position & (data.size() - 1);
  }
  [[nodiscard]] std::atomic_ref<std::uint64_t> length_at(std::uint64_t position) const noexcept {
    return std::atomic_ref(*reinterpret_cast<std::uint64_t*>(data.data() + offset(position)));
  }
  static constexpr std::size_t footprint(std::size_t length) noexcept {
    return (length_bytes + length + line - 1) & ~(line - 1);
  }
  /// Whether the other side waits. If so, the caller must ring its doorbell.
  static bool take(std::atomic<std::uint32_t>& waits) noexcept {
    return waits.load() != 0 && waits.exchange(0) != 0;
  }
};

class RingWriter {
 public:
  explicit RingWriter(Ring ring) : ring_(ring) {}

  /// Publishes one record with the bytes of `parts` from `skip` on, of which there are `size`.
  /// Returns how many it took, which is 0 if the ring is full.
  std::size_t write(std::span<const ConstBytes> parts, std::size_t skip, std::size_t size) noexcept;
  /// The memory of a record of `size` bytes, which `commit` publishes. Null if there is no room for
  /// it in one piece.
  std::byte* reserve(std::size_t size) noexcept {
    return room(size) == size ? open(size) : nullptr;
  }
  void commit(std::size_t size) noexcept;
  /// The memory that has been written and read since the last call. Until the next write, neither
  /// side looks at it, so it may be zeroed. It overlaps the last call's by up to `overlap` bytes.
  std::array<Bytes, 2> take_spent(std::size_t overlap) noexcept;
  [[nodiscard]] bool writable() noexcept { return room(1) != 0; }
  [[nodiscard]] RingControl& control() const noexcept { return *ring_.control; }

 private:
  void learn_consumed() noexcept;
  std::size_t room(std::size_t wanted) noexcept;
  std::byte* open(std::size_t size) noexcept;

  Ring ring_;
  std::uint64_t position_ = 0;
  std::uint64_t known_consumed_ = 0;
  std::uint64_t spent_taken_ = 0;
  StoreChoice stores_;
};

class RingReader {
 public:
  explicit RingReader(Ring ring) : ring_(ring) {}

  /// Reads from one record at most.
  std::size_t read(Bytes into) noexcept;
  /// What is left of the current record, or else the next one.
  ConstBytes peek() noexcept;
  void skip(std::size_t count) noexcept;
  /// Tells the writer just how far it has read, unless it is in the middle of a record.
  void publish_position() const noexcept {
    if (record_.empty()) ring_.control->consumed.store(position_, std::memory_order_release);
  }
  /// True, once, after `read` or `skip` has told the writer of more room.
  bool take_made_room() noexcept { return made_room_ && std::exchange(made_room_, false); }
  [[nodiscard]] bool readable() const noexcept {
    return !record_.empty() || ring_.length_at(position_).load() != 0;
  }
  [[nodiscard]] bool corrupt() const noexcept { return corrupt_; }
  [[nodiscard]] RingControl& control() const noexcept { return *ring_.control; }

 private:
  Ring ring_;
  /// Where the next record starts.
  std::uint64_t position_ = 0;
  std::uint64_t published_ = 0;
  ConstBytes record_;
  bool made_room_ = false;
  bool corrupt_ = false;
};

}  // namespace manyworld::detail
