// LatencyRecorder: times a sample of one rank's messages. Under the slot's lock.
#pragma once

#include <algorithm>

#include "core/time.hpp"
#include "manyworld/status.hpp"

namespace manyworld::detail {

class LatencyRecorder {
 public:
  /// The time now, if this small send or this delivery is one of the sample, and otherwise `never`.
  TimePoint start_small_send() noexcept { return picks(send_phase_) ? Clock::now() : never; }
  TimePoint start_delivery() noexcept { return picks(delivery_phase_) ? Clock::now() : never; }

  /// Counts the time since `start`, unless that is `never`.
  void record(Histogram Latencies::*kind, TimePoint start) noexcept {
    if (start != never) add(latencies_.*kind, Clock::now() - start);
  }
  [[nodiscard]] const Latencies& latencies() const noexcept { return latencies_; }

 private:
  /// Picks one in Latencies::sampling. It steps by the golden ratio, since a fixed period would
  /// always pick the same message of a program's batch.
  static bool picks(std::uint32_t& phase) noexcept {
    return (phase += 0x9e3779b9U) <= UINT32_MAX / Latencies::sampling;
  }

  [[gnu::noinline]] static void add(Histogram& histogram, Duration taken) noexcept {
    const auto& bounds = Histogram::bounds_us;
    const auto micros = std::chrono::ceil<std::chrono::microseconds>(taken).count();
    const auto bucket = std::ranges::lower_bound(bounds, micros) - bounds.begin();
    ++histogram.buckets[static_cast<std::size_t>(bucket)];
    histogram.sum += taken;
  }

  std::uint32_t send_phase_ = 0;
  std::uint32_t delivery_phase_ = 0;
  Latencies latencies_;
};

}  // namespace manyworld::detail
