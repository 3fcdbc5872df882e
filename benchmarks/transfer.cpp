// What the cases that move data share: checked payloads, ping-pong and the timing of a loop.
#include "transfer.hpp"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace manyworld::bench {
namespace {

constexpr std::size_t page_bytes = 4096;
constexpr double min_steps = 2;
constexpr double max_steps = 1 << 24;

std::span<std::byte> page_aligned(std::vector<std::byte>& storage, std::size_t bytes) {
  void* start = storage.data();
  std::size_t room = storage.size();
  return {static_cast<std::byte*>(std::align(page_bytes, bytes, start, room)), bytes};
}

/// Never zero, and with no short period, so that a missing or misplaced chunk shows.
std::byte pattern_at(std::size_t offset) {
  return static_cast<std::byte>((static_cast<std::uint32_t>(offset) * 2654435761U >> 24U) | 1U);
}

}  // namespace

// Small payloads are not padded to pages, where they would all compete for the same cache lines.
Payload::Payload(Endpoint& endpoint, std::size_t bytes)
    : storage_(bytes < page_bytes ? bytes : bytes + page_bytes),
      memory_(bytes < page_bytes ? std::span(storage_) : page_aligned(storage_, bytes)),
      tail_(bytes >= 2 * sizeof(Number) ? bytes - sizeof(Number) : 0),
      buffer_(endpoint.bind(memory_)) {
  const std::span<std::byte> memory = memory_;
  for (std::size_t i = 0; i < memory.size(); ++i) memory[i] = pattern_at(i);
}

void Payload::clear() { std::fill(memory_.begin(), memory_.end(), std::byte{0}); }

void Payload::check_pattern() const {
  std::byte difference{0};
  const std::size_t end = tail_ != 0 ? tail_ : memory_.size();
  for (std::size_t i = sizeof(Number); i < end; ++i) difference |= memory_[i] ^ pattern_at(i);
  if (difference != std::byte{0}) throw_corrupt();
}

void Payload::throw_corrupt() { throw std::runtime_error("a payload arrived wrong"); }

Seconds ping(Payload& out, Payload& in, std::uint32_t count) {
  Clock::time_point start;
  for (std::uint32_t i = 0; i <= count; ++i) {
    if (i == 1) start = Clock::now();
    in.post_recv();
    out.post_send(2 * i);
    out.wait_send();
    in.wait_recv(2 * i + 1);
  }
  return Clock::now() - start;
}

Seconds pong(Payload& out, Payload& in, std::uint32_t count) {
  in.post_recv();
  for (std::uint32_t i = 0; i <= count; ++i) {
    in.wait_recv(2 * i);
    if (i < count) in.post_recv();
    out.post_send(2 * i + 1);
    out.wait_send();
  }
  return {};
}

std::uint32_t agree(Endpoint& endpoint, std::uint32_t count) {
  if (endpoint.device().type != DeviceType::cpu) {
    const std::string other = exchange(std::to_string(count));
    return endpoint.rank() == 0 ? count : static_cast<std::uint32_t>(std::stoul(other));
  }
  if (endpoint.ranks() > 2) {
    float sum = endpoint.rank() == 0 ? static_cast<float>(count) : 0;
    endpoint.bind_sum({&sum, 1})();
    return static_cast<std::uint32_t>(sum);
  }
  const auto buffer = endpoint.bind(std::as_writable_bytes(std::span(&count, 1)));
  if (endpoint.rank() == 0) {
    buffer->post_send();
    buffer->wait_send();
  } else {
    buffer->post_recv();
    buffer->wait_recv();
  }
  return count;
}

Seconds time_per_step(Endpoint& endpoint, Seconds duration, const Loop& loop) {
  if (endpoint.rank() != 0) {
    while (const std::uint32_t count = agree(endpoint, 0)) loop(count);
    return {};
  }
  const auto run = [&](std::uint32_t count) { return loop(agree(endpoint, count)); };

  std::uint32_t count = 1;
  // NCCL connects at the first transfer, and that delay would end the warm-up too early.
  if (endpoint.device().type != DeviceType::cpu) run(count);
  Seconds took = run(count);
  while (took < duration / 5 && count < max_steps) took = run(count *= 2);

  count = static_cast<std::uint32_t>(std::clamp(count * (duration / took), min_steps, max_steps));
  took = run(count);
  agree(endpoint, 0);
  return took / count;
}

}  // namespace manyworld::bench
