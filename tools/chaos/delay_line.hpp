// DelayLine: one direction of a slow link, as a function of the packets and the time.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <random>
#include <vector>

namespace manyworld::tools {

/// It holds for each direction by itself.
struct LinkShape {
  std::chrono::nanoseconds round_trip{};
  /// Of IP packets with their headers, so TCP carries about 96.5% of it.
  double megabits_per_second = 1000;
  /// A packet that would wait longer than this for its turn is dropped.
  std::chrono::nanoseconds queue = std::chrono::milliseconds(50);
  /// The share of packets that are lost at random: 0 to 1.
  double loss = 0;
  std::uint64_t seed = 0;
};

struct Packet {
  std::vector<std::byte> bytes{};
  /// What counts against the rate. It is more than `bytes` if those stand for several packets.
  std::size_t wire_bytes = 0;
};

struct PacketCounts {
  std::uint64_t delivered = 0;
  /// Dropped at random.
  std::uint64_t lost = 0;
  /// Dropped because the queue was full.
  std::uint64_t overflowed = 0;
};

class DelayLine {
 public:
  using Time = std::chrono::steady_clock::time_point;

  /// Throws std::invalid_argument for a shape that is out of range.
  explicit DelayLine(const LinkShape& shape);

  void push(Packet packet, Time now);
  /// The next packet, if it has arrived by `now`.
  std::optional<Packet> pop(Time now);
  /// Time::max() if no packet is on its way.
  [[nodiscard]] Time next_arrival() const;
  [[nodiscard]] const PacketCounts& counts() const { return counts_; }

 private:
  struct Travelling {
    Time arrival;
    Packet packet;
  };

  LinkShape shape_;
  std::mt19937_64 random_;
  /// When the last bit of the last packet has been sent.
  Time busy_until_{};
  std::deque<Travelling> travelling_;
  PacketCounts counts_;
};

}  // namespace manyworld::tools
