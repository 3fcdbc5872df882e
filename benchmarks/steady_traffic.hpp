// SteadyTraffic: a world in which a helper sends to this process as fast as it can.
#pragma once

#include <manyworld/manyworld.hpp>
#include <optional>

#include "case.hpp"
#include "helper_process.hpp"

namespace manyworld::bench {

/// Rank 0's end. A manager can have one at a time.
class SteadyTraffic {
 public:
  /// The helper's role, for which the case's `in_child` must call `run_sender`.
  static constexpr const char* role = "traffic_sender";
  /// Sends messages of the trial's size until it is killed.
  [[noreturn]] static void run_sender(const Trial& trial);

  /// Returns once the first messages have come through `inbox`, and have warmed the buffers up.
  SteadyTraffic(WorldManager& manager, const Inbox& inbox, const Trial& trial);
  SteadyTraffic(const SteadyTraffic&) = delete;
  SteadyTraffic& operator=(const SteadyTraffic&) = delete;
  ~SteadyTraffic();

  /// Throws unless this is the next message from the helper.
  void take(const Message& message);
  /// Counts anew, from now.
  void restart_count();
  [[nodiscard]] Tag counted() const { return next_ - first_counted_; }
  [[nodiscard]] Seconds counted_for() const { return Clock::now() - counting_since_; }

 private:
  World world_;
  std::optional<HelperProcess> sender_;
  std::size_t bytes_;
  Tag next_ = 0;
  Tag first_counted_ = 0;
  Clock::time_point counting_since_;
};

}  // namespace manyworld::bench
