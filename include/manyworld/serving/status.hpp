// What a pool and a replica report about themselves.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "manyworld/fwd.hpp"

namespace manyworld {

/// Counts whole numbers, such as microseconds, by their size.
struct Distribution {
  /// `counts[i]` has the values above 2^(i-1) and up to 2^i. The last has all larger ones too.
  std::array<std::uint64_t, 30> counts{};
  std::uint64_t sum = 0;
};

/// A replica as its leader sees it.
struct ReplicaStatus {
  /// ReplicaOptions::name, or else its host's name and its process id.
  std::string name{};
  int stage = 0;
  int pid = 0;
  /// The requests that it holds or that are on their way to it.
  std::size_t load = 0;
  /// The requests that it has finished without an error, replayed steps included.
  std::uint64_t served = 0;
  /// How many replicas of the next stage it is connected to.
  std::size_t links = 0;
  bool draining = false;
  /// The requests for which its handler threw, or returned something that could not be sent.
  std::uint64_t failed = 0;
  /// It threw Unhealthy, or kept failing while others succeeded. It gets only probes until one
  /// succeeds.
  bool out = false;
  std::string model{};
  std::string version{};
  /// The conversations of this leader whose state it holds.
  std::size_t conversations = 0;
};

/// Totals over all the replicas that one stage of a model has had.
struct HandlerTotals {
  std::uint64_t served = 0;
  std::uint64_t failed = 0;
  /// One value for each call of a handler. A generator counts once, with all its time.
  Distribution batch_size{};
  Distribution handler_microseconds{};
};

struct StageStatus {
  /// The replicas that take requests: those that are neither draining nor out.
  std::size_t replicas = 0;
  std::uint64_t replicas_lost = 0;
  HandlerTotals handlers{};
};

struct ModelStatus {
  /// Empty for replicas and requests that name no model. Requests for a model that no replica has
  /// ever had count under "(unknown)", so that callers cannot make this list grow.
  std::string name{};
  /// Why its requests cannot be served; empty if they can.
  std::string not_ready{};
  std::size_t queued = 0;
  std::size_t in_flight = 0;
  /// The requests that have ended: under "ok", or under the name of their error's code.
  std::map<std::string, std::uint64_t> requests{};
  std::uint64_t retries = 0;
  /// How often a conversation's state has been rebuilt.
  std::uint64_t replays = 0;
  /// From `submit` or `generate` until it first leaves the leader, and until its first output.
  Distribution queue_microseconds{};
  Distribution first_output_microseconds{};
  std::vector<StageStatus> stages{};
};

struct PoolStatus {
  /// By stage.
  std::vector<ReplicaStatus> replicas{};
  std::size_t queued = 0;
  std::size_t in_flight = 0;
  /// Totals since the start.
  std::uint64_t retries = 0;
  std::uint64_t replicas_lost = 0;
  /// ReplicaStatus::failed, over all replicas that there have been.
  std::uint64_t handler_failures = 0;
  /// The requests that failed, and whose Work was dropped or detached with the error unread.
  std::uint64_t unread_errors = 0;
  std::uint64_t replays = 0;
  /// The open conversations.
  std::size_t conversations = 0;
  /// Why the pool should get no new work: it drains, it is closed, or it can serve no model. Empty
  /// if it is ready.
  std::string not_ready{};
  /// By name.
  std::vector<ModelStatus> models{};
};

/// A replica as it sees itself.
struct ReplicaActivity {
  std::string model{};
  std::string version{};
  int stage = 0;
  /// Why it takes no new requests; empty if it does.
  std::string not_ready{};
  /// The leaders that it serves now.
  std::size_t leaders = 0;
  /// The requests that wait here, and those that have begun.
  std::size_t queued = 0;
  std::size_t running = 0;
  std::size_t conversations = 0;
  HandlerTotals handlers{};
  /// From a request's arrival until its handler begins.
  Distribution queue_microseconds{};
};

}  // namespace manyworld
