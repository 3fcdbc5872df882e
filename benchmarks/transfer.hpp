// What the cases that move data share: checked payloads, ping-pong and the timing of a loop.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "case.hpp"

namespace manyworld::bench {

/// A bound buffer that carries a message's number at both ends and a known pattern between them.
/// The numbers are cheap enough to check in a timed loop; the pattern is checked outside it.
class Payload {
 public:
  using Number = std::uint32_t;
  static constexpr std::size_t min_bytes = sizeof(Number);

  /// Holds the pattern, ready to be sent.
  Payload(Endpoint& endpoint, std::size_t bytes);

  void post_send(Number number) {
    std::memcpy(memory_.data(), &number, sizeof number);
    std::memcpy(memory_.data() + tail_, &number, sizeof number);
    buffer_->post_send();
  }
  void wait_send() { buffer_->wait_send(); }
  void post_recv() { buffer_->post_recv(); }

  /// Returns the message's number. Throws unless it is the same at both ends.
  Number wait_recv() {
    buffer_->wait_recv();
    Number number = 0;
    std::memcpy(&number, memory_.data(), sizeof number);
    if (std::memcmp(memory_.data() + tail_, &number, sizeof number) != 0) throw_corrupt();
    return number;
  }
  /// Throws unless the message that arrives is the one expected.
  void wait_recv(Number expected) {
    if (wait_recv() != expected) throw_corrupt();
  }

  /// Wipes the memory, so that only a whole receive can pass `check_pattern`.
  void clear();
  void check_pattern() const;

 private:
  [[noreturn]] static void throw_corrupt();

  std::vector<std::byte> storage_;
  std::span<std::byte> memory_;
  /// The offset of the second copy of the number; 0 if there is room for only one.
  std::size_t tail_;
  std::unique_ptr<Buffer> buffer_;
};

/// The two ends of `count + 1` round trips. The first only synchronises the ranks, and `ping`
/// returns how long the others took. Each rank posts its next receive before it sends, so no
/// message ever has to wait for its receive.
Seconds ping(Payload& out, Payload& in, std::uint32_t count);
Seconds pong(Payload& out, Payload& in, std::uint32_t count);

/// Returns rank 0's `count`, of at most 2^24, on every rank.
std::uint32_t agree(Endpoint& endpoint, std::uint32_t count);

/// Runs `count` steps on every rank. On rank 0 it returns how long they took.
using Loop = std::function<Seconds(std::uint32_t count)>;

/// Warms `loop` up, then runs it once for about `duration`. On rank 0 it returns the mean time of a
/// step in that run. The ranks agree on each count over the endpoint, or by `exchange` if it
/// is on a GPU.
Seconds time_per_step(Endpoint& endpoint, Seconds duration, const Loop& loop);

}  // namespace manyworld::bench
