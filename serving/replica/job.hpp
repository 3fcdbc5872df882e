// Job: an attempt that has reached this replica, until its final report.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "manyworld/promise.hpp"
#include "trailer.hpp"

namespace manyworld::serving {

/// Works that wait for one thing to happen to a job.
class JobWaits {
 public:
  Work<void> add() {
    const auto wait = waits_.emplace_back(std::make_shared<std::optional<Promise<void>>>());
    wait->emplace(PromiseOptions{.on_cancel = [weak = std::weak_ptr(wait)] {
      if (const auto self = weak.lock())
        (*self)->set(make_error(Errc::cancelled, "it was cancelled"));
    }});
    return (*wait)->work();
  }

  void succeed() noexcept {
    for (const auto& wait : std::exchange(waits_, {})) {
      if (*wait) (*wait)->set({});
    }
  }

  void fail(Errc code, std::string_view cause) noexcept {
    for (const auto& wait : std::exchange(waits_, {})) {
      if (*wait) (*wait)->set(make_error(code, cause));
    }
  }

 private:
  std::vector<std::shared_ptr<std::optional<Promise<void>>>> waits_;
};

/// The Server's mutex guards what changes.
struct Job {
  enum class Phase {
    queued,     ///< It waits for a turn, to begin or to advance its generator.
    running,    ///< The handler has it.
    held_back,  ///< It waits for an `allow`.
    ended,
  };

  /// The index of its LeaderSession, and the leader that it came from.
  std::size_t session = 0;
  Peer leader{};
  /// The `run` that brought it.
  Trailer trailer{};
  Message input{};
  /// This replica's own ids for it, and for its conversation's state.
  Id id = 0;
  Id state = 0;
  TimePoint arrived_at = Clock::now();
  /// The most that it can wait for a batch to fill, and still be answered in time.
  Duration patience = Duration::max();

  Phase phase = Phase::queued;
  bool has_generator = false;
  /// Its conversation's state is to be freed once it ends.
  bool frees_state = false;
  /// Its session with the leader has ended, so there is nobody to report to.
  bool orphaned = false;
  std::atomic<bool> cancelled{false};
  /// The outputs so far, `delivered` included.
  std::uint64_t outputs = 0;
  TimePoint running_since{};
  Duration handler_time{};
  JobWaits reader_waits{};
  JobWaits cancel_waits{};

  [[nodiscard]] TimePoint deadline() const { return after(arrived_at, trailer.run.time_left); }
  [[nodiscard]] Duration time_left() const {
    return deadline() == never ? Duration::max() : deadline() - Clock::now();
  }
  [[nodiscard]] bool has_reader_room() const noexcept { return outputs < trailer.run.allowed; }
};

using JobPtr = std::shared_ptr<Job>;

}  // namespace manyworld::serving
