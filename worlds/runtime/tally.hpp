// Tally: one rank's counters and latencies, in a form that is cheap to update. Under the slot's
// lock.
#pragma once

#include <algorithm>
#include <array>

#include "core/time.hpp"
#include "manyworld/status.hpp"

namespace manyworld::detail {

/// Picks one in Latencies::sampling. It steps by the golden ratio, since a fixed period would
/// always pick the same message of a program's batch.
class Sampler {
 public:
  bool picks() noexcept { return (phase_ += 0x9e3779b9U) <= UINT32_MAX / Latencies::sampling; }

 private:
  std::uint32_t phase_ = 0;
};

/// Counts the time that has passed since `start`.
inline void record_since(TimePoint start, Histogram& histogram) noexcept {
  const Duration taken = Clock::now() - start;
  const auto& bounds = Histogram::bounds_us;
  const auto micros = std::chrono::ceil<std::chrono::microseconds>(taken).count();
  const auto bucket = std::ranges::lower_bound(bounds, micros) - bounds.begin();
  ++histogram.buckets[static_cast<std::size_t>(bucket)];
  histogram.sum += taken;
}

struct Tally {
  RouteBytes& on(Route route) noexcept { return bytes[static_cast<std::size_t>(route)]; }

  std::uint64_t messages_sent = 0;
  std::uint64_t messages_received = 0;
  Sampler small_sends;
  Sampler deliveries;
  std::array<RouteBytes, 8> bytes{};
  std::uint64_t sessions = 0;
  std::uint64_t losses = 0;
  std::uint64_t sends_refused = 0;
  std::uint64_t sends_lost = 0;
  Latencies latencies;
};

}  // namespace manyworld::detail
